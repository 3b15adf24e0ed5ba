"""Parameters that are sharded over the Explicit axes that `jax.make_mesh` gives."""

import jax
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxgrad as jg
from tests.workers import AXIS, heavy_tailed

X = heavy_tailed(0, 2, 4, 6)
SPEC = P(AXIS, None, "model")


def on_mesh(axis_type):
    mesh = jax.make_mesh((2, 2), (AXIS, "model"), (axis_type,) * 2)
    return mesh, jax.device_put(X, NamedSharding(mesh, SPEC))


def two_updates(tx, x):
    return tx.update(x, tx.update(x, tx.init(x), x)[1], x)[0]


@pytest.mark.parametrize("mesh_is_set", [True, False])
def test_the_optimizer_and_its_wrappers_keep_the_sharding(mesh_is_set):
    tx = jg.accumulate(jg.skip_nonfinite(jg.rmsprop(0.1, centered=True, momentum=0.9), axis_name=None), 2)
    mesh, x = on_mesh(AxisType.Explicit)
    with jax.set_mesh(mesh if mesh_is_set else None):
        out = jax.jit(lambda x: two_updates(tx, x))(x)
    assert out.sharding.spec == SPEC
    reference = optax.rmsprop(0.1, centered=True, momentum=0.9)
    np.testing.assert_allclose(out, reference.update(X, reference.init(X))[0], rtol=1e-5)


def shared(compressor, mesh, axis_names):
    tx = jg.share(compressor, axis_name=AXIS)
    spec = SPEC if "model" in axis_names else P(AXIS)

    def on_worker(x):
        return two_updates(tx, x[0])[None]

    return jax.jit(jax.shard_map(on_worker, mesh=mesh, in_specs=spec, out_specs=spec, axis_names=axis_names))


def largest(x):
    magnitudes = np.abs(x)
    return np.where(magnitudes == magnitudes.max(axis=(1, 2), keepdims=True), x, 0)


def test_with_every_axis_mapped_each_shard_is_compressed():
    mesh, x = on_mesh(AxisType.Explicit)
    expected = np.concatenate([largest(shard) for shard in np.split(X, 2, axis=2)], axis=2).mean(axis=0)
    np.testing.assert_allclose(np.asarray(shared(jg.top_k(1), mesh, {AXIS, "model"})(x))[0], expected)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_with_only_the_workers_mapped_the_whole_leaf_is_compressed(axis_type):
    mesh, x = on_mesh(axis_type)
    np.testing.assert_allclose(np.asarray(shared(jg.top_k(1), mesh, {AXIS})(x))[0], largest(X).mean(axis=0))


@pytest.mark.slow
@pytest.mark.parametrize("mesh_is_set", [True, False])
@pytest.mark.parametrize("compressor", [jg.top_k(3), jg.best_of(2), jg.quantize(4), jg.low_rank(1)])
def test_a_compressor_takes_a_leaf_on_explicit_axes(compressor, mesh_is_set):
    tx, (mesh, x) = jg.error_feedback(compressor), on_mesh(AxisType.Explicit)
    with jax.set_mesh(mesh if mesh_is_set else None):
        out = two_updates(tx, x)
    assert out.sharding.spec == SPEC
    np.testing.assert_allclose(out, two_updates(tx, X), atol=1e-4)
