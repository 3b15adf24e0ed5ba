import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgrad as jg
from tests.workers import heavy_tailed, once


def by_stable_sort(x, k):
    out = np.zeros_like(x)
    order = np.argsort(-np.abs(x.astype(np.float64)), kind="stable")[:k]
    out[order] = x[order]
    return out


@pytest.mark.parametrize(
    ("tx", "x", "expected"),
    [
        (jg.top_k(5), [1.0, -2.0, 3.0], [1, -2, 3]),
        (jg.top_k(density=0.001), np.arange(10.0), [0] * 9 + [9]),
        (jg.top_k(1), -2.5, -2.5),
        (jg.top_k(1), [], []),
        (jg.top_k(2), [1.0, -1.0, 1.0], [1, -1, 0]),
        (jg.top_k(2), [1, -5, 3], [0, -5, 3]),
        (jg.top_k(3, bits=1), [0.0, 0.0, 0.0, 6.0], [0, 0, 0, 6]),
        (jg.top_k(2, bits=1), [1.0, -2.0, 0.0, 4.0], [0, -3, 0, 3]),
        (jg.top_k(2, bits=1), [0.0, 0.0, 0.0], [0, 0, 0]),
        (jg.top_k(3, bits=3), [0.1, -1.2, 2.1, 3.0], [0, -1, 2, 3]),
        (jg.top_k(1, bits=1, block_size=2), [0.0, 0.0, 1.0, -2.0, 4.0], [0, 0, 0, -3, 3]),
        (jg.top_k(2), [1 + 5j, -4 + 0j], [5j, -4]),
    ],
)
def test_known_answers(tx, x, expected):
    np.testing.assert_allclose(once(tx, x), expected, rtol=1e-6)


def test_bfloat16_has_many_ties():
    x = heavy_tailed(0, 90_000).astype(jnp.bfloat16)
    np.testing.assert_array_equal(once(jg.top_k(density=0.01), x), by_stable_sort(x, 900))


@pytest.mark.parametrize(("size", "block"), [(1050, 100), (50, 100), (70_050, 100), (12_000, 5000)])
def test_blocks_select_separately(size, block):
    x = heavy_tailed(1, size)
    blocks = np.split(x, range(block, size, block))
    expected = np.concatenate([by_stable_sort(b, round(0.04 * b.size)) for b in blocks])
    np.testing.assert_array_equal(once(jg.top_k(density=0.04, block_size=block), x), expected)


@pytest.mark.parametrize("size", [60, 70_000])
def test_leaves_that_share_code_stay_apart(size, platform):
    leaves = [heavy_tailed(0, size), 9 * heavy_tailed(1, 2, size // 2), heavy_tailed(2, size // 2, 2)]
    tx = jg.error_feedback(jg.top_k(20))
    outputs, state = tx.update(leaves, tx.init(leaves))
    for x, out, residual in zip(leaves, outputs, state.residual, strict=True):
        np.testing.assert_array_equal(out, by_stable_sort(x.ravel(), 20).reshape(x.shape))
        np.testing.assert_array_equal(out + residual, x)


@pytest.mark.parametrize("size", [60, 40_000])
def test_small_leaves_of_one_dtype_compete_in_a_pool(size, platform):
    small = [heavy_tailed(0, size), 2 * heavy_tailed(1, 2, size // 2), heavy_tailed(2, 7), np.float32(99)]
    apart = [
        heavy_tailed(3, size + 1),
        heavy_tailed(4, 30).astype(jnp.bfloat16),
        np.zeros((0, 2), np.float32),
    ]
    leaves = [small[0], *apart, *small[1:]]
    tx = jg.error_feedback(jg.top_k(20, pool=size))
    outputs, state = jax.jit(tx.update)(leaves, tx.init(leaves))

    joined = np.concatenate([np.ravel(x) for x in (outputs[0], *outputs[4:])])
    np.testing.assert_array_equal(joined, by_stable_sort(np.concatenate([x.ravel() for x in small]), 20))
    for x, out in zip(apart[:2], outputs[1:3], strict=True):
        np.testing.assert_array_equal(out, by_stable_sort(x, 20))
    for x, out, residual in zip(leaves, outputs, state.residual, strict=True):
        assert (out.shape, out.dtype, residual.shape) == (x.shape, x.dtype, x.shape)
        np.testing.assert_array_equal(out + residual, x)


def test_a_nan_shows_in_its_whole_pool_and_is_not_kept():
    leaves = [np.array([1, np.nan], np.float32), np.ones(2, np.float32), np.ones(3, np.float32)]
    tx = jg.error_feedback(jg.top_k(1, pool=2))
    outputs, state = tx.update(leaves, tx.init(leaves))
    np.testing.assert_array_equal(np.concatenate(outputs), [np.nan] * 4 + [1, 0, 0])
    np.testing.assert_array_equal(np.concatenate(state.residual), [0] * 5 + [1, 1])


def test_the_codec_decodes_what_the_transformation_returns():
    tx, x = jg.top_k(4, bits=2), heavy_tailed(0, 5, 6)
    leaf = jg.Leaf(x.shape, x.dtype)
    payload, _ = tx.codec.encode(jnp.asarray(x), tx.codec.init(leaf), leaf)
    np.testing.assert_array_equal(tx.codec.decode(payload, leaf), once(tx, x))
