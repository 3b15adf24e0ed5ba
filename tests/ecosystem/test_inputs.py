"""What optax's optimizers take, ours take too."""

import functools

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxgrad as jg
from tests.ecosystem.flax_support import skip_if_nnx_lags_behind_jax
from tests.ecosystem.models import model
from tests.ecosystem.test_matrix import ON_AXIS, OURS
from tests.mesh.meshes import make_mesh
from tests.workers import AXIS, heavy_tailed, stacked


@pytest.mark.parametrize("name", OURS)
def test_init_takes_shapes(name):
    shapes = {"w": jax.ShapeDtypeStruct((6, 8), jnp.bfloat16), "n": jax.ShapeDtypeStruct((), jnp.int32)}
    chex.assert_trees_all_equal_shapes_and_dtypes(
        jax.eval_shape(lambda: OURS[name].init(shapes)), jax.eval_shape(OURS[name].init, shapes)
    )


@pytest.mark.parametrize("name", OURS)
def test_init_names_the_filter_for_a_whole_equinox_model(name):
    _, arrays, given = model("equinox")
    with pytest.raises(TypeError, match=r"params\.activation is a .*eqx\.filter"):
        OURS[name].init(given(arrays))


@pytest.mark.parametrize("decay", [0.0, 0.1])
def test_update_takes_a_whole_equinox_model_as_optax_does(decay):
    start, arrays, given = model("equinox")
    ours, theirs = (
        jg.rmsprop(0.1, weight_decay=decay),
        optax.chain(optax.add_decayed_weights(decay), optax.rmsprop(0.1)),
    )
    updates, state = ours.update(arrays, ours.init(start), given(arrays))
    chex.assert_trees_all_close(
        updates, theirs.update(arrays, theirs.init(arrays), given(arrays))[0], rtol=1e-5
    )
    assert optax.tree.get(state, "nu").calls.tolist() == [0, 0, 0]


def test_fragments_that_were_cut_for_leaves_without_a_gradient_are_named():
    params = {"frozen": jnp.ones(100), "w": jnp.ones(4)}
    tx = OURS["streaming"]
    with pytest.raises(ValueError, match="Give init only those that train"):
        tx.update({**params, "frozen": None}, tx.init(params), params)


def test_on_mesh_takes_a_whole_equinox_model():
    start, arrays, given = model("equinox")
    tx = jg.on_mesh(
        optax.chain(jg.share(**ON_AXIS), optax.add_decayed_weights(1.0)), make_mesh(**{AXIS: 2}), **ON_AXIS
    )
    updates, _ = eqx.filter_jit(tx.update)(stacked(arrays, 2), tx.init(start), given(arrays))
    chex.assert_trees_all_close(updates, optax.tree.scale(2, arrays))


@pytest.mark.parametrize(
    "make",
    [
        functools.partial(jg.quantize, 4),
        functools.partial(jg.threshold, 0.5),
        functools.partial(jg.error_feedback, jg.top_k(1)),
        jg.scale_by_soap,
        *(
            functools.partial(recipe, 0.1, **ON_AXIS)
            for recipe in (jg.shared_rmsprop, jg.shared_soap, jg.muloco)
        ),
    ],
    ids=["quantize", "threshold", "error_feedback", "soap", "shared_rmsprop", "shared_soap", "muloco"],
)
def test_defaults_need_no_static_args(make):
    tx, params = optax.inject_hyperparams(make)(), jnp.ones((4, 4))
    step = jax.vmap(lambda g, state: tx.update(g, state, params)[0], (0, None), axis_name=AXIS)
    assert jax.eval_shape(step, stacked(params, 2), tx.init(params)).shape == (2, 4, 4)


@pytest.fixture
def nnx():
    skip_if_nnx_lags_behind_jax()
    from flax import nnx

    return nnx


def by_hand(tx, params, grads, steps):
    state = tx.init(params)
    for _ in range(steps):
        updates, state = jax.jit(tx.update)(grads, state, params)
        params = optax.apply_updates(params, updates)
    return params


def by_rank(tree):
    return jax.tree.map(lambda x: x.ndim > 1, tree)


def test_a_state_has_the_paths_of_nnx_variables_for_its_checkpoints():
    params = model("nnx").params
    state = jg.threshold(0.5).init(params)
    paths = [
        [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(x)]
        for x in (params, state.codec)
    ]
    assert paths[1] == [f"{path}.tau" for path in paths[0]]


@pytest.mark.slow
def test_nnx_optimizer_keeps_states_that_are_no_single_array(nnx):
    parts = {
        True: optax.chain(jg.scale_by_soap(), jg.error_feedback(jg.low_rank(2))),
        False: jg.error_feedback(jg.quantize(4)),
    }
    tx = optax.chain(optax.partition(parts, by_rank), optax.sgd(0.1))
    layer = nnx.Linear(6, 8, rngs=nnx.Rngs(0))
    optimizer, grads = nnx.Optimizer(layer, tx, wrt=nnx.Param), nnx.state(nnx.clone(layer))
    expected = by_hand(tx, *[nnx.to_pure_dict(grads)] * 2, steps=3)
    step = nnx.jit(lambda layer, optimizer: optimizer.update(layer, grads))
    for _ in range(3):
        step(layer, optimizer)
    chex.assert_trees_all_close(nnx.to_pure_dict(nnx.state(layer)), expected, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_nnx_optimizer_with_sharding_annotations_on_a_mesh(nnx, kind):
    mesh = make_mesh(kind, **{AXIS: 2, "model": 2})
    tx = jg.on_mesh(optax.chain(jg.share(**ON_AXIS), optax.sgd(0.1, momentum=0.5)), mesh, **ON_AXIS)
    kernel_init = nnx.with_partitioning(nnx.initializers.ones, (None, "model"))
    x = heavy_tailed(0, 4, 6)
    with jax.set_mesh(mesh):
        layer = nnx.Linear(6, 8, kernel_init=kernel_init, use_bias=False, rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(layer, tx, wrt=nnx.Param)
        grad_fn = jg.value_and_grad(lambda layer, x: layer(x).mean(axis=0).sum(), mesh, **ON_AXIS)
        step = nnx.jit(lambda layer, optimizer, x: optimizer.update(layer, grad_fn(layer, x)[1]))
        for _ in range(2):
            step(layer, optimizer, jax.device_put(x, jax.P(AXIS)))
    np.testing.assert_allclose(layer.kernel[...], 1 - 0.25 * x.mean(axis=0)[:, None] * np.ones(8), atol=1e-5)
    (trace,) = (x for x in jax.tree.leaves(optimizer.opt_state) if x.ndim == 3)
    assert trace.sharding.shard_shape(trace.shape) == (1, 6, 4)
