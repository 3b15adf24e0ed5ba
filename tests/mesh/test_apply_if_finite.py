"""optax's wrappers that skip a step by each worker's own gradient: all skip together, or there is an error."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxgrad as jg
from tests.mesh.meshes import make_mesh
from tests.train.problem import assert_close, dense_sgd, fit, loss_fn, make_batches, reference
from tests.workers import AXIS, MAPS, on_workers, stacked

ON_AXIS, PARAMS = {"axis_name": AXIS}, jnp.ones((4, 4))
EXCHANGING = {
    "share": dense_sgd(),
    "a recipe": jg.shared_rmsprop(0.1, **ON_AXIS),
    "local_steps": jg.local_steps(optax.sgd(0.1), 1, **ON_AXIS),
    "skip_nonfinite": jg.skip_nonfinite(optax.sgd(0.1), **ON_AXIS),
}
SKIPPING = {
    "apply_if_finite": lambda tx: optax.apply_if_finite(tx, 3),
    "MultiSteps": lambda tx: optax.MultiSteps(tx, 1, should_skip_update_fn=optax.skip_not_finite),
}


def test_on_mesh_does_what_optax_does_with_the_mean_gradient():
    dense = optax.apply_if_finite(optax.adam(0.1), 1)
    tx = jg.on_mesh(
        optax.apply_if_finite(optax.chain(jg.share(**ON_AXIS), optax.adam(0.1)), 1),
        make_mesh(workers=2),
        **ON_AXIS,
    )
    ours, theirs = tx.init(jnp.ones(2)), dense.init(jnp.ones(2))
    for second in [2, np.nan, 3, np.inf, 4, np.nan, np.nan]:  # In the end it gives up.
        grads = np.float32([[1, 1], [second, second]])
        (actual, ours), (expected, theirs) = tx.update(grads, ours), dense.update(grads.mean(0), theirs)
        np.testing.assert_allclose(actual, expected, rtol=1e-5)
        assert ours.inner.total_notfinite.tolist() == [theirs.total_notfinite] * 2


@pytest.mark.parametrize("name", ["share", "local_steps"])
def test_data_parallel_passes_over_a_batch_that_is_bad_on_one_worker(name):
    batches = make_batches([8] * 3)
    batches[1]["x"][7] = np.nan
    state = fit(jg.data_parallel(loss_fn, optax.apply_if_finite(EXCHANGING[name], 3), 2), batches)
    assert_close(jg.unreplicate(state.params), reference(batches[::2])[0])


@pytest.mark.parametrize(
    "tx",
    [
        optax.chain(optax.scale(2.0), SKIPPING["apply_if_finite"](dense_sgd())),
        SKIPPING["MultiSteps"](dense_sgd()),
    ],
)
def test_a_decision_that_the_workers_cannot_share_is_refused(tx):
    init, step = jg.data_parallel(lambda w, x: jnp.sum(x @ w), tx, 2)
    with pytest.raises(ValueError, match=r"use jaxgrad\.skip_nonfinite"):
        step.trace(jax.eval_shape(init, PARAMS), PARAMS)


@pytest.mark.parametrize("how", MAPS)
@pytest.mark.parametrize("wrapper", SKIPPING)
@pytest.mark.parametrize("name", EXCHANGING)
def test_the_users_own_map_gets_an_error(name, wrapper, how):
    tx = SKIPPING[wrapper](EXCHANGING[name])
    with pytest.raises(ValueError, match=rf"optax\.{wrapper} .*use jaxgrad\.skip_nonfinite"):
        jax.eval_shape(on_workers(tx.update, 2, how), *stacked((PARAMS, tx.init(PARAMS), PARAMS), 2))


@pytest.mark.parametrize("wrapper", SKIPPING)
def test_after_the_exchange_they_need_no_help(wrapper):
    tx = optax.chain(jg.share(**ON_AXIS), SKIPPING[wrapper](optax.sgd(0.1)))
    updates, _ = on_workers(tx.update, 2, "pmap")(np.float32([1, np.nan]), stacked(tx.init(1.0), 2))
    chex.assert_trees_all_equal(np.asarray(updates), np.zeros(2, "f4"))
