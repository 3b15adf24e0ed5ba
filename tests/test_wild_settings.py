"""Settings that the recipes accept give sane results: centering, no `eps`, frozen leaves, unused rows."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxgrad as jg
from tests.workers import AXIS, Team, heavy_tailed, row, run_alone


def descend(tx, params, gradient, steps):
    """Every step's parameters, on the first of two workers."""

    def step(carry, _):
        updates, state = tx.update(gradient(carry[0]), carry[1], carry[0])
        params = optax.apply_updates(carry[0], updates)
        return (params, state), params

    def worker(_):
        return jax.lax.scan(step, (params, tx.init(params)), length=steps)[1]

    return row(jax.jit(jax.vmap(worker, axis_name=AXIS))(jnp.zeros(2)))


@pytest.mark.parametrize("gradient", [lambda w: 2 * (w - 1), lambda w: -jnp.ones(1)], ids=["bowl", "slope"])
def test_centered_trains_as_uncentered_does_and_takes_no_huge_step(gradient):
    plain, centered = (
        descend(
            jg.shared_rmsprop(1e-2, axis_name=AXIS, iid=True, centered=each, weight_decay=0),
            jnp.zeros(1),
            gradient,
            600,
        )
        for each in (False, True)
    )
    assert np.abs(np.diff(centered[:, 0], prepend=0)).max() < 5.01e-2
    assert abs(gradient(centered[-1])) <= abs(gradient(plain[-1])) + 1e-5


def test_the_centered_recipe_against_numpy():
    grads = heavy_tailed(0, 10, 2, 12) + 1
    options = {"density": 1.0, "bits": None, "decay": 0.9, "centered": True, "weight_decay": 0}
    team, mean, square = (
        Team(jg.shared_rmsprop(0.5, axis_name=AXIS, iid=True, **options), grads[0, 0], 2),
        0,
        0,
    )
    for step, g in enumerate(np.float64(grads), 1):
        mean, square = 0.9 * mean + 0.1 * g, 0.9 * square + 0.1 * g**2
        first, second = mean / (1 - 0.9**step), square / (1 - 0.9**step)
        expected = -0.5 * g / np.sqrt(np.maximum(second - first**2, first**2 / 25))
        np.testing.assert_allclose(team(np.float32(g))[0], expected.mean(axis=0), atol=1e-4)


@pytest.mark.parametrize("eps_in_sqrt", [False, True])
@pytest.mark.parametrize("centered", [False, True])
def test_without_eps_a_zero_gradient_gives_zero_and_a_tiny_one_no_inf(eps_in_sqrt, centered):
    tx = jg.rmsprop(0.1, eps=0, eps_in_sqrt=eps_in_sqrt, centered=centered)
    ((zero, tiny, one),), _ = run_alone(tx, np.float32([[0, 1e-30, 1]]))
    assert zero == 0
    assert one <= tiny <= 0


def test_the_derivative_is_finite_at_a_zero_gradient():
    tx = jg.rmsprop(0.1, eps_in_sqrt=False)
    assert np.isfinite(jax.grad(lambda g: tx.update(g, tx.init(g))[0].sum())(jnp.array([0.0, 1.0]))).all()


DECAYING = {
    "shared_rmsprop": jg.shared_rmsprop,
    "shared_soap": jg.shared_soap,
    "shared_soap_in_windows": functools.partial(jg.shared_soap, fewer_bytes=126),
    "muloco": functools.partial(jg.muloco, every=4),
}


@pytest.mark.parametrize("name", DECAYING)
@pytest.mark.parametrize("form", ["prefix", "function"])
def test_a_masked_leaf_does_not_decay(name, form):
    params = {"frozen": [jnp.ones((4, 4)), jnp.ones(4)], "free": jnp.ones((4, 4))}
    prefix = {"frozen": False, "free": True}
    mask = prefix if form == "prefix" else lambda tree: jax.tree.broadcast(prefix, tree)
    end = row(
        descend(DECAYING[name](1e-2, axis_name=AXIS, mask=mask), params, optax.tree.zeros_like, 100), -1
    )
    assert all((x == 1).all() for x in end["frozen"])
    assert (end["free"] < 0.91).all()


@pytest.mark.parametrize("name", DECAYING)
def test_a_mask_may_be_an_equinox_module_and_a_wrong_one_is_named(name):
    model = eqx.nn.Linear(3, 3, key=jax.random.key(0))

    def trace(mask):
        tx = DECAYING[name](1e-2, axis_name=AXIS, mask=mask)
        return jax.eval_shape(lambda: descend(tx, model, lambda x: x, 1))

    assert trace(jax.tree.map(lambda x: x.ndim > 1, model)).weight.shape == (1, 3, 3)
    with pytest.raises(ValueError, match="mask must have the parameters' structure"):
        trace({"weight": True})


@pytest.mark.parametrize("name", DECAYING)
def test_unused_rows_of_an_embedding_stay_where_they_are(name):
    start, used = heavy_tailed(0, 64, 16), np.arange(64)[:, None] % 3 == 0
    tx = DECAYING[name](1e-2, axis_name=AXIS, weight_decay=0)
    end = descend(tx, {"embedding": start}, lambda p: {"embedding": p["embedding"] * used}, 64)["embedding"][
        -1
    ]
    assert not ((end - start) * ~used).any()
    assert np.sum(end**2) < np.sum(start**2) - 50


@pytest.mark.slow
@pytest.mark.parametrize("chosen", [False, True])
def test_muloco_gives_muon_the_matrices_and_adam_the_rest(chosen):
    shapes = {"layers": (3, 8, 6), "embedding": (20, 6), "gains": (3, 6)}
    grads = {name: heavy_tailed(0, 2, *shape) for name, shape in shapes.items()}
    matrices = {"layers": "", "embedding": "rc", "gains": "rc"} if chosen else "auto"
    tx = jg.muloco(0.1, axis_name=AXIS, iid=True, weight_decay=0, matrices=matrices)
    out = row(Team(tx, row(grads), 2)(grads))  # Within a window, that is the inner optimizer's.

    @functools.partial(jax.jit, static_argnums=0)
    def first_step(tx, g):
        return tx.update(g, tx.init(g), g)[0]

    muon = functools.partial(first_step, optax.contrib.muon(0.1, ns_steps=3, beta=0.9, consistent_rms=0.2))
    for name, g in row(grads).items():
        if (name == "layers") == chosen:
            expected = first_step(optax.adam(0.1, nesterov=True), g)
        else:
            expected = jax.vmap(muon)(g.reshape(-1, *g.shape[-2:])).reshape(g.shape)
        np.testing.assert_allclose(out[name], expected, atol=1e-5)
