import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import jaxgrad as jg
from tests.workers import AXIS, MAPS, Team, heavy_tailed, mesh_of, once

share = functools.partial(jg.share, axis_name=AXIS)
feedback = jg.error_feedback
COMPRESSORS = {
    "best_of": jg.best_of(3),
    "top_k": jg.top_k(density=0.1, bits=1),
    "random_k": jg.random_k(density=0.25),
    "quantize": jg.quantize(5, block_size=16),
    "threshold": jg.threshold(1.0, max_density=0.2),
    "low_rank": jg.low_rank(2),
    "cast": jg.cast(jnp.float16),
}


@pytest.mark.parametrize("how", MAPS)
@pytest.mark.parametrize("name", ["dense", "top_k", "random_k"])
def test_the_mean_of_what_each_worker_would_decode(name, how):
    grads, compressor = heavy_tailed(0, 4, 9, 11), COMPRESSORS.get(name)
    out = Team(share(compressor), grads[0], 4, how)(grads)
    sent = grads if compressor is None else [once(compressor, g) for g in grads]
    np.testing.assert_allclose(out[0], np.mean(np.float64(sent), axis=0), atol=1e-6)
    assert (out == out[0]).all()


@pytest.mark.slow
@pytest.mark.parametrize("name", COMPRESSORS)
def test_all_gather_sums_any_payload_of_many_workers(name, platform):
    grads, compressor = heavy_tailed(1, 11, 9, 11), COMPRESSORS[name]
    out = Team(share(compressor, reduce="sum", method="all_gather"), grads[0], 11, "vmap")(grads)
    np.testing.assert_allclose(out[0], sum(np.float64(once(compressor, g)) for g in grads), atol=1e-4)


def conserved(team, grads, *, mean=True, weights=None):
    """Checks that the outputs and the residuals add up to the inputs."""
    outputs = [team(g) if weights is None else team(g, weight=weights) for g in grads]
    reduce = np.mean if mean else np.sum
    expected = np.average(np.float64(grads), axis=1, weights=weights).sum(axis=0) * (
        1 if mean else team.workers
    )
    total = np.float64(outputs)[:, 0].sum(axis=0)
    np.testing.assert_allclose(total + reduce(np.float64(team.state.residual), axis=0), expected, atol=2e-4)
    assert all((out == out[0]).all() for out in outputs)
    assert np.vdot(total, expected) > 0


@pytest.mark.parametrize("name", COMPRESSORS)
@pytest.mark.parametrize(("method", "dtype"), [("auto", jnp.bfloat16), ("all_to_all", jnp.float32)])
def test_feedback_loses_nothing_under_unequal_weights(name, method, dtype):
    grads = heavy_tailed(2, 6, 5, 9, 11).astype(dtype)
    team = Team(share(feedback(COMPRESSORS[name]), method=method), grads[0, 0], 5)
    conserved(team, grads, weights=np.float32([1, 0, 3, 2, 0.5]))


@pytest.mark.parametrize(
    ("workers", "size", "how"), [(1, 10, "shard_map"), (8, 3, "pmap"), (13, 100, "vmap")]
)
def test_all_to_all_with_any_number_of_workers(workers, size, how):
    grads = heavy_tailed(3, 4, workers, size).astype(jnp.bfloat16)
    tx = share(feedback(jg.top_k(4)), method="all_to_all", reduce="sum")
    conserved(Team(tx, grads[0, 0], workers, how), grads, mean=False)


@pytest.mark.parametrize("name", ["top_k", "threshold"])
def test_all_to_all_drains_its_residual(name):
    grads = np.round(heavy_tailed(4, 4, 200))
    team = Team(share(feedback(COMPRESSORS[name]), method="all_to_all"), grads[0], 4)
    total = team(grads)[0] + sum(team(0 * grads)[0] for _ in range(300))
    np.testing.assert_allclose(total, grads.mean(axis=0), atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["all_gather", "all_to_all", "psum"])
def test_large_leaves_that_share_code(method, platform):
    grads = [heavy_tailed(seed, 3, 250, 281) for seed in range(2)]
    compressor = COMPRESSORS["low_rank" if method == "psum" else "top_k"]
    team = Team(share(feedback(compressor), method=method), [g[0] for g in grads], 3)
    for g, out, residual in zip(grads, team(grads), team.state.residual, strict=True):
        np.testing.assert_allclose(out[0] + residual.mean(axis=0), g.mean(axis=0), atol=1e-4)
        assert np.linalg.norm(residual) < np.linalg.norm(g)


@pytest.mark.parametrize(
    "compressor", [None, jg.top_k(4), jg.quantize(8), jg.random_k(4), jg.cast(jnp.float16)]
)
def test_narrow_values_do_not_overflow_on_eight_workers(compressor):
    grads = np.full((8, 4), 40_000, np.float16)
    np.testing.assert_array_equal(Team(share(compressor), grads[0], 8)(grads), grads)


@pytest.mark.parametrize("compressor", [None, feedback(jg.top_k(1)), feedback(jg.random_k(1))])
def test_weights(compressor):
    team = Team(share(compressor), np.float32(0), 3)
    assert team(np.float32([4, 0, np.nan]), weight=[1, 3, 0]).tolist() == [1, 1, 1]
    before = jax.tree.leaves(team.state)
    assert team(np.float32([4, np.inf, np.nan]), weight=0).tolist() == [0, 0, 0]
    np.testing.assert_equal(jax.tree.leaves(team.state), before)


@pytest.mark.parametrize("method", ["all_gather", "all_to_all"])
def test_float64_travels_whole(method):
    grads = 1 + np.float64([[1e-12, 2e-12], [3e-12, 4e-12]])
    with jax.enable_x64():
        out = Team(share(feedback(jg.top_k(2)), method=method), grads[0], 2)(grads)
    np.testing.assert_allclose(out[0], grads.mean(axis=0), rtol=1e-15)


@pytest.mark.parametrize("name", ["dense", *COMPRESSORS])
@pytest.mark.parametrize("method", ["auto", "all_to_all"])
def test_the_result_may_leave_shard_map_as_replicated(name, method):
    tx = share(feedback(COMPRESSORS[name]) if name in COMPRESSORS else None, method=method)
    step = jax.shard_map(
        lambda g: tx.update(g, tx.init(g))[0], mesh=mesh_of(2), in_specs=P(AXIS), out_specs=P()
    )
    assert jax.eval_shape(step, jnp.ones((40, 30))).shape == (20, 30)


def test_workers_on_two_axes_at_once():
    mesh, both = Mesh(np.reshape(jax.devices()[:6], (2, 3)), ("a", "b")), ("a", "b")
    tx, grads = jg.share(feedback(jg.top_k(12)), axis_name=both, method="all_to_all"), heavy_tailed(0, 6, 12)
    step = jax.shard_map(lambda g: tx.update(g, tx.init(g))[0], mesh=mesh, in_specs=P(both), out_specs=P())
    np.testing.assert_allclose(jax.jit(step)(grads)[0], grads.mean(axis=0), atol=1e-6)
