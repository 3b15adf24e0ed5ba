import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxgrad as jg
from tests.workers import AXIS, Team, heavy_tailed, once


def coarse(seed, *shape):
    """Few enough digits that a key holds them all, with ties and zeros."""
    return np.round(8 * heavy_tailed(seed, *shape)) / 8


def reference(x, m, axis):
    """In float64, for groups that run along `axis`."""
    x = np.moveaxis(np.float64(x), axis, 0)
    kept = np.zeros_like(x)
    for start in range(0, len(x), m):
        group = x[start : start + m]
        best = np.abs(group).argmax(axis=0)[None]
        np.put_along_axis(kept[start : start + m], best, np.take_along_axis(group, best, 0), 0)
    levels = np.array([1] if 64 <= m <= 127 else [1, 2] if 32 <= m < 64 else [0.5, 1, 2, 4])
    levels = levels * np.abs(kept[kept != 0]).mean()
    nearest = levels[np.abs(np.abs(kept)[..., None] - levels).argmin(axis=-1)]
    return np.moveaxis(np.sign(kept) * nearest, 0, axis)


@pytest.mark.parametrize(
    ("shape", "m", "axis"),
    [
        ((512, 300), 64, 0),
        ((3, 490, 70), 50, 1),
        ((127, 9), 127, 0),
        ((256, 5), 128, 0),
        ((2100, 3), 700, 0),
        ((96, 3, 20), 16, 0),
        ((3, 3, 5, 64), 32, 3),
        ((1001,), 2, 0),
    ],
)
def test_against_numpy(shape, m, axis, platform):
    x = coarse(m, *shape)
    np.testing.assert_allclose(once(jg.best_of(m), x), reference(x, m, axis), rtol=1e-4)


@pytest.mark.parametrize("shape", [(3, 3, 3, 70), (70, 70), (5, 333), (4999,), (1, 1, 2000), (40, 40, 40)])
def test_any_shape_sends_about_one_entry_in_m_at_a_byte_each(shape):
    tx, x = jg.best_of(64), heavy_tailed(0, *shape)
    sent = np.count_nonzero(once(tx, x))
    assert x.size / 64 <= sent <= 1.125 * x.size / 64 + 1
    assert jg.payloads(tx, x).total.payload_bytes == sent + 4


@pytest.mark.parametrize(("m", "each"), [(127, 1), (128, 2), (32767, 2), (40_000, 4)])
def test_the_bytes_of_a_group(m, each):
    assert jg.payloads(jg.best_of(m), jnp.zeros((m, 10))).total.payload_bytes == 10 * each + 4


def half_bytes_reference(x, m, step):
    """In float64, for groups along the first axis."""
    groups = np.float64(x).reshape(-1, m, x.shape[-1])
    best = np.abs(groups).argmax(axis=1)[:, None]
    kept, out = np.take_along_axis(groups, best, 1), np.zeros_like(groups)
    scale = np.abs(kept[kept != 0]).mean()
    sits_out = (m == 8) & ((kept < 0) * m + best == step % 16)
    np.put_along_axis(out, best, np.sign(kept) * scale * ((np.abs(kept) >= scale / 2) & ~sits_out), 1)
    return out.reshape(x.shape)


@pytest.mark.parametrize("m", [2, 7, 8])
def test_half_bytes_against_numpy_after_the_wire(m):
    grads = coarse(m, 2, 3 * m, 40)
    grads[:, :m] *= np.arange(40) % 3 / 8  # Groups that are empty, and groups that are quiet.
    tx = jg.share(jg.best_of(m, half_bytes=True), axis_name=AXIS, method="all_gather")
    team = Team(tx, grads[0], 2, "vmap")
    for step in range(18):
        expected = sum(half_bytes_reference(g, m, step) for g in grads) / 2
        np.testing.assert_allclose(team(grads), [expected] * 2, rtol=1e-4, atol=1e-4)
    assert jg.payloads(tx, grads[0]).total.payload_bytes == 120 / 2 + 4


def test_half_bytes_for_the_sum_alone_against_numpy(platform):
    grads, compressor = coarse(3, 4, 32, 24), jg.best_of(16, sum_m=8, sum_gain=1.25, half_bytes=True)
    tx = jg.share(jg.error_feedback(compressor), axis_name=AXIS, method="all_to_all", reduce="sum")
    team, out = Team(tx, grads[0], 4), np.zeros((32, 24))
    for owner in range(4):
        own = np.flatnonzero(np.arange(24) // 3 % 4 == owner)
        sent = [g[:, own] if i == owner else reference(g[:, own], 16, 0) for i, g in enumerate(grads)]
        out[:, own] = 1.25 * half_bytes_reference(sum(sent), 8, 0)
    np.testing.assert_allclose(team(grads), [out] * 4, rtol=1e-4)
    np.testing.assert_allclose(team.state.residual.sum(axis=0) + out, grads.sum(axis=0), atol=1e-3)


def test_with_half_bytes_an_entry_sits_out_once_in_sixteen_steps_and_a_short_leaf_never():
    x = [np.hstack([np.eye(8), -np.eye(8)]).astype("f"), np.float32([1])]
    tx = jg.best_of(8, half_bytes=True)
    state, update, total = tx.init(x)._replace(count=jnp.int32(250)), jax.jit(tx.update), [0, 0]
    for _ in range(16):
        out, state = update(x, state)
        total = jax.tree.map(np.add, total, out)
    np.testing.assert_array_equal(total[0], 15 * x[0])
    assert total[1] == 16


def test_half_bytes_refuses_groups_that_do_not_fit():
    with pytest.raises(ValueError, match="half_bytes needs m or sum_m to be at most 8, got 64 and 9"):
        jg.best_of(64, sum_m=9, half_bytes=True)


@pytest.mark.parametrize("m", [2, 64, 127, 10**6])
def test_a_zero_never_becomes_a_value(m, platform):
    x = np.zeros((254, 4), np.float32)
    assert not once(jg.best_of(m), x).any()
    x[253, 3] = -3
    np.testing.assert_array_equal(once(jg.best_of(m), x), x)


def test_an_empty_group_with_the_widest_codes(platform):
    out = once(jg.best_of(32768), np.eye(1, 65536, dtype=np.float32)[0])
    assert out.nonzero()[0].tolist() == [0]


@pytest.mark.parametrize("scale", [2.0**-120, 2.0**118])
def test_any_scale_gives_the_same_result(scale):
    x = coarse(0, 64, 40)
    np.testing.assert_array_equal(once(jg.best_of(8), x * np.float32(scale)) / scale, once(jg.best_of(8), x))


def test_the_largest_floats_stay_finite():
    out = once(jg.best_of(64), np.full((64, 4), np.finfo(np.float32).max))
    assert np.isfinite(
        once(jg.best_of(2), np.finfo(np.float32).max * np.float32([1, 0, 1, 0, 0.01, 0]))
    ).all()
    assert np.isfinite(out).all()
    assert (out[0] > 3e38).all()


def test_float64_beyond_the_range_of_float32():
    x = 1e200 * np.float64(coarse(1, 64, 40))
    with jax.enable_x64():
        np.testing.assert_allclose(once(jg.best_of(16), x), reference(x, 16, 0), rtol=1e-4)


def test_the_leaves_of_a_pool_compete():
    leaves = [np.full(8, 0.5, np.float32), np.full((2, 4), -2, np.float32), np.full(16, 0.25, np.float32)]
    tx = jg.best_of(4, pool=16)
    quiet, loud, last = tx.update(leaves, tx.init(leaves))[0]
    np.testing.assert_array_equal(loud, leaves[1])
    assert not quiet.any()
    assert not last.any()


@pytest.mark.parametrize("columns", [24, 259], ids=["whole", "padded"])
def test_all_to_all_against_numpy(columns, platform):
    grads, n = coarse(2, 4, 32, columns), 4
    tx = jg.share(
        jg.error_feedback(jg.best_of(8, sum_m=4, sum_gain=1.5)),
        axis_name=AXIS,
        method="all_to_all",
        reduce="sum",
    )
    team = Team(tx, grads[0], n)
    out, residual, width = np.zeros((32, columns)), np.float64(grads), -(-columns // n)
    for owner in range(n):
        run = 3 if columns == 24 else width  # Two turns, or one.
        own = np.flatnonzero(np.arange(columns) // run % n == owner)
        sent = [g[:, own] if i == owner else reference(g[:, own], 8, 0) for i, g in enumerate(grads)]
        out[:, own] = 1.5 * reference(sum(sent), 4, 0)
        residual[:, :, own] -= sent
        residual[owner][:, own] = sum(sent) - out[:, own]
    np.testing.assert_allclose(team(grads), [out] * n, rtol=1e-4)
    np.testing.assert_allclose(team.state.residual, residual, atol=1e-3)


@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
@pytest.mark.parametrize("spec", [P("a"), P(None, "a")], ids=["rows", "columns"])
def test_a_sharded_leaf_gives_the_same_bits_and_stays_where_it_is(spec):
    tx, x = jg.error_feedback(jg.best_of(64)), heavy_tailed(3, 256, 512)
    sharded = jax.device_put(x, NamedSharding(jax.make_mesh((4,), ("a",), (AxisType.Auto,)), spec))
    step = jax.jit(lambda x: tx.update(x, tx.init(x)))
    (out, state), (whole, expected) = step(sharded), step(x)
    np.testing.assert_array_equal([out, state.residual], [whole, expected.residual])
    assert out.sharding.is_equivalent_to(sharded.sharding, 2)
    assert jg.traffic(step, sharded).bytes_per_worker < 100


def test_the_estimated_norm_of_a_large_update(platform):
    tx, x = jg.error_feedback(jg.best_of(64)), np.random.default_rng(0).normal(size=(3, 700, 300)).astype("f")
    figures = jg.health(tx.update(x, tx.init(x))[1])
    assert figures["update_norm"] == pytest.approx(np.linalg.norm(x), rel=0.03)
    assert figures["density"] == pytest.approx(11 / 700)
    x[0, 1, 1] = np.nan  # Not in the sample.
    assert jg.health(tx.update(x, tx.init(x))[1])["update_norm"] == 0


@pytest.mark.parametrize("m", [1, 0, -4, 2.5, 4.0, "4", None, True, [4], float("nan")])
def test_m_must_be_an_integer_of_at_least_two(m):
    with pytest.raises(ValueError, match="m must"):
        jg.best_of(m)
