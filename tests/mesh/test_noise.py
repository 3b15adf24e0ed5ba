"""Every worker draws its own random numbers, or there is an error."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgrad as jg
from tests.mesh.meshes import make_mesh
from tests.train.problem import dense_sgd
from tests.train.test_data_parallel import LAYOUTS
from tests.workers import AXIS

RAW, TYPED, X = jax.random.PRNGKey(3), jax.random.key(3), np.ones(4, "f4")


def gradient(loss_fn, **options):
    return jg.value_and_grad(loss_fn, make_mesh(workers=2), axis_name=AXIS, **options)


def noise(key):
    """Within a loop and a function of its own, as in a model."""
    return jax.lax.map(jax.checkpoint(jax.random.normal), jax.random.split(key, 2)).sum()


def test_a_raw_key_is_folded_as_a_typed_one_is_and_other_integers_are_left_alone():
    grad_fn = gradient(lambda w, x, rngs, *, sizes: w * noise(rngs["drop"][0]) + sizes.sum())
    expected = [noise(jax.random.fold_in(TYPED, i)) for i in range(2)]
    for key in (RAW, TYPED):
        loss, grads = grad_fn(0.0, X, {"drop": key[None]}, sizes=np.uint32([5, 6]))
        np.testing.assert_allclose(grads, expected, rtol=1e-6)
        assert loss == 11


def test_a_raw_key_in_the_model_state_moves_on_only_if_the_loss_moves_it():
    def drawing(w, x, *, model_state):
        moved, used = jax.random.split(model_state["moved"])
        return w[0] * noise(used) + w[1] * noise(model_state["kept"]), {**model_state, "moved": moved}

    state, seen, grad_fn = jg.replicate({"moved": RAW, "kept": RAW}, 2), [], gradient(drawing)
    for _ in range(2):
        (_, state), grads = grad_fn(jnp.ones(2), X, model_state=state)
        seen.append(grads)
    assert [len(np.unique(each)) for each in np.moveaxis(seen, 2, 0)] == [4, 2]
    np.testing.assert_array_equal(state["kept"], [RAW, RAW])


@pytest.mark.parametrize(
    "step",
    [
        lambda key: gradient(lambda w, x: w * noise(key))(1.0, X),
        lambda key: gradient(lambda w, x: w * noise(RAW))(1.0, X),
        lambda key: gradient(lambda w, x, i: w * noise(jax.random.key(i)))(1.0, X, jnp.int32(7)),
        lambda key: gradient(lambda w, x, own: w * noise(own) * jax.random.gamma(key, 1.0))(1.0, X, RAW),
    ],
    ids=["the step's key", "a global key", "a seed", "beside a key of its own"],
)
def test_numbers_that_all_workers_would_share_are_refused(step):
    with pytest.raises(ValueError, match="all would draw the same"):
        jax.eval_shape(step, TYPED)


def test_a_seed_in_the_loss_a_key_for_each_example_and_the_users_own_folding_stay_as_written():
    def drawing(w, keys, raw):
        own = jax.random.fold_in(raw, jax.lax.axis_index(AXIS) + 10)
        return w @ jnp.stack([noise(jax.random.key(0)), noise(keys[0]), noise(own)])

    keys = jax.random.split(RAW)
    expected = [
        [noise(jax.random.key(0)), noise(keys[i]), noise(jax.random.fold_in(RAW, i + 10))] for i in (0, 1)
    ]
    np.testing.assert_allclose(gradient(drawing)(jnp.ones(3), np.asarray(keys), RAW)[1], expected, rtol=1e-6)


@pytest.mark.parametrize("layout", ["two levels", pytest.param("sharded", marks=pytest.mark.slow)])
def test_data_parallel_gives_each_device_its_own(layout):
    def drawing(w, batch, *, model_state):
        return w * batch["x"].mean(), model_state, jnp.stack([noise(batch["key"]), noise(model_state)])

    init, step = jg.data_parallel(drawing, dense_sgd(), has_aux=True, **LAYOUTS[layout]())
    state, metrics = step(init(1.0, model_state=RAW), {"x": X, "key": jax.random.key(4)})
    assert len(np.unique(metrics.aux)) == 8
    np.testing.assert_array_equal(state.model_state, [RAW, RAW])


@pytest.mark.parametrize("key", [lambda batch: TYPED, lambda batch: jax.random.key(batch["seed"])])
def test_data_parallel_refuses_a_closure_and_a_seed(key):
    init, step = jg.data_parallel(lambda w, batch: w * noise(key(batch)), dense_sgd(), 2)
    with pytest.raises(ValueError, match="all would draw the same"):
        step.trace(init(1.0), {"x": X} | ({} if key({"seed": 0}) is TYPED else {"seed": 1}))
