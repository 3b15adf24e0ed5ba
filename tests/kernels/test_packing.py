import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxgrad._kernels import bits, elias_fano, magnitudes, minifloat


@pytest.mark.parametrize("size", [1001, 5001, 1_000_001])
def test_set_positions_matches_nonzero(size, platform):
    positions, rng = jax.jit(lambda words: bits.set_positions(words, 100, -1)), np.random.default_rng(0)
    for count in (0, 20, 99, 100, 101, 500, size):
        for _ in range(4):
            check_positions(positions, rng.permutation(size) < count)
    check_positions(positions, np.arange(size) >= size - 3)


def check_positions(positions, mask):
    words = bits.pack(jnp.asarray(mask))
    assert np.asarray(words).tobytes().startswith(np.packbits(mask, bitorder="little").tobytes())
    expected = np.append(np.nonzero(mask)[0], [-1] * 100)[:100]
    np.testing.assert_array_equal(positions(words), expected)


@pytest.mark.parametrize(("k", "size"), [(1, 1), (3, 100), (64, 64), (150, 10_000), (100, 2**31 - 2**16)])
def test_elias_fano_round_trip(k, size, platform, monkeypatch):
    spread = np.sort(np.random.default_rng(k).choice(size, k, replace=False))
    round_trip = jax.jit(lambda i: elias_fano.decode(*elias_fano.encode(i, size), size))
    half_used = np.where(np.arange(k) < k // 2, spread, size)
    rows = np.array([spread, np.arange(k), np.full(k, size), half_used], np.int32)
    for indices in rows:
        np.testing.assert_array_equal(round_trip(indices), indices)

    stacked = rows.reshape(2, 2, k)
    codes = jax.vmap(jax.vmap(lambda i: elias_fano.encode(i, size)))(stacked)
    np.testing.assert_array_equal(elias_fano.decode(*codes, size), stacked)
    monkeypatch.setattr(elias_fano, "_MOST_BITS", 1)
    np.testing.assert_array_equal(elias_fano.decode(*codes, size), stacked)
    assert elias_fano.coded_bits(k, size) <= k * (2 + np.log2(size / k)) + 32


@pytest.mark.parametrize("name", ["bfloat16", "float16", "float8_e4m3fn", "float8_e5m2"])
def test_minifloat_matches_numpy_on_every_value_and_midpoint(name):
    dtype = jnp.dtype(name)
    codes = np.arange(2 ** (8 * dtype.itemsize)).astype(f"uint{8 * dtype.itemsize}")
    values = codes.view(dtype).astype(np.float32)
    codes, values = codes[np.isfinite(values)], values[np.isfinite(values)]
    np.testing.assert_array_equal(jax.jit(lambda c: minifloat.from_bits(c, dtype))(codes), values)

    rising = np.unique(values).astype(np.float64)
    middle = ((rising[1:] + rising[:-1]) / 2).astype(np.float32)
    x = np.concatenate([values, middle, np.nextafter(middle, np.inf), np.nextafter(middle, -np.inf)])
    found = jax.jit(lambda x: minifloat.to_bits(x, dtype))(x)
    np.testing.assert_array_equal(found, x.astype(dtype).view(codes.dtype))


@pytest.mark.parametrize("size", [3, 50_000])
def test_mean_magnitude_over_the_whole_range(size):
    info, mean = np.finfo(np.float32), jax.jit(lambda x: magnitudes.mean_magnitude(x, size))
    unit = np.random.default_rng(size).uniform(0.5, 1, size) * np.resize([1, -1], size)
    for x in (2 * info.tiny * unit, unit, info.max * unit, info.max * np.sign(unit)):
        np.testing.assert_allclose(mean(np.append(x, 0).astype(np.float32)), np.abs(x).mean(), rtol=1e-5)
    for fault in (np.nan, -np.inf):
        assert not np.isfinite(mean(np.append(unit, fault).astype(np.float32)))
