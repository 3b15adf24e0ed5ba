import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxgrad as jg
from tests.workers import heavy_tailed, run_alone

GRADS = heavy_tailed(0, 30, 17)


def reference(grads, decay, eps=1e-8):
    """Centered, by the textbook's subtraction, in float64."""
    mean, square, out = 0, 0, []
    for g in np.float64(grads):
        mean, square = decay * mean + (1 - decay) * g, decay * square + (1 - decay) * g * g
        out.append(g / np.sqrt(square - mean * mean + eps))
    return np.array(out)


def train(tx, start, grads):
    def step(carry, g):
        updates, state = tx.update(g, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    return jax.lax.scan(step, (jnp.asarray(start), tx.init(start)), grads)[0][0]


@pytest.mark.parametrize(
    ("centered", "eps_in_sqrt", "bias_correction"), list(itertools.product([False, True], repeat=3))
)
@pytest.mark.parametrize(("momentum", "nesterov"), [(None, False), (0.9, False), (0.9, True)])
def test_matches_optax(centered, eps_in_sqrt, bias_correction, momentum, nesterov):
    args = (optax.linear_schedule(0.1, 0.01, 30), 0.8, 1e-3, 0.2, eps_in_sqrt, centered, momentum, nesterov)
    ours, theirs = (run_alone(make(*args, bias_correction), GRADS)[0] for make in (jg.rmsprop, optax.rmsprop))
    np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{}, {"centered": True}, {"centered": True, "momentum": 0.9, "weight_decay": 0.1}]
)
def test_matches_pytorch(options):
    torch = pytest.importorskip("torch")
    weights = torch.ones(17, requires_grad=True)
    optimizer = torch.optim.RMSprop([weights], lr=0.01, **options)
    for g in GRADS:
        weights.grad = torch.tensor(g)
        optimizer.step()
    ours = train(jg.rmsprop(0.01, decay=0.99, eps_in_sqrt=False, **options), np.ones(17, np.float32), GRADS)
    np.testing.assert_allclose(ours, weights.detach().numpy(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("decay", [0.0, 0.1, 0.9, 0.999])
def test_centered_matches_float64(decay):
    out, _ = run_alone(jg.scale_by_rmsprop(decay, centered=True), GRADS)
    np.testing.assert_allclose(out, reference(GRADS, decay), rtol=1e-3)


def test_centered_survives_a_constant_gradient():
    grads = np.full(2000, 3, np.float32)
    out, _ = run_alone(jg.scale_by_rmsprop(0.95, centered=True), grads)
    np.testing.assert_allclose(out, reference(grads, 0.95), rtol=5e-3)
    assert np.isfinite(
        run_alone(jg.scale_by_rmsprop(0.95, centered=True, bias_correction=True), grads)[0]
    ).all()


@pytest.mark.parametrize("eps_in_sqrt", [False, True])
def test_centered_and_corrected_the_first_steps_are_short_and_the_later_ones_are_optaxs(eps_in_sqrt):
    options = {"centered": True, "bias_correction": True, "eps_in_sqrt": eps_in_sqrt}
    ours, theirs = (run_alone(make(1.0, **options), GRADS)[0] for make in (jg.rmsprop, optax.rmsprop))
    assert np.abs(ours).max() < 8
    np.testing.assert_allclose(ours[10:], theirs[10:], rtol=1e-4, atol=1e-6)


def test_a_bfloat16_statistic_does_not_stall():
    _, state = run_alone(jg.scale_by_rmsprop(0.999), jnp.ones(5000, jnp.bfloat16))
    assert state.nu == pytest.approx(1 - 0.999**5000, abs=1e-4)


def test_a_float16_square_does_not_overflow():
    out, _ = run_alone(jg.rmsprop(0.1), np.float16([300]))
    assert out.dtype == np.float16
    assert out[0] == pytest.approx(-0.1 / np.sqrt(0.1), rel=1e-3)


def test_bfloat16_parameters_with_float32_gradients_under_scan():
    tx, start = jg.rmsprop(0.1, centered=True, momentum=0.9), jnp.ones(17, jnp.bfloat16)
    chex.assert_trees_all_equal_dtypes(tx.update(GRADS[0], tx.init(start))[1], tx.init(start))
    assert train(tx, start, GRADS).dtype == jnp.bfloat16


@pytest.mark.parametrize("centered", [False, True])
def test_complex_leaves_use_the_squared_magnitude(centered):
    grads = (GRADS + 1j * GRADS[::-1]).astype(np.complex64)
    theirs = optax.rmsprop(0.1, centered=centered, momentum=0.5)
    state, expected = theirs.init(grads[0]), []
    for g in grads:
        update, state = theirs.update(g, state)
        expected.append(update)
    np.testing.assert_allclose(
        run_alone(jg.rmsprop(0.1, centered=centered, momentum=0.5), grads)[0], expected, rtol=1e-4
    )


def test_decoupled_weight_decay_is_adamw_without_momentum():
    options = {"eps_in_sqrt": False, "bias_correction": True, "decoupled_weight_decay": True}
    ours, theirs = (
        train(tx, np.ones(17, np.float32), GRADS)
        for tx in (
            jg.rmsprop(0.01, decay=0.99, weight_decay=0.5, **options),
            optax.adamw(0.01, b1=0, b2=0.99, weight_decay=0.5),
        )
    )
    np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)


def test_weight_decay_without_parameters_is_an_error():
    tx = jg.rmsprop(0.1, weight_decay=0.1)
    with pytest.raises(ValueError, match="needs the parameters"):
        tx.update(GRADS, tx.init(GRADS))


def test_gradients_pass_through_the_optimizer_on_a_large_leaf():
    grads = jnp.asarray(heavy_tailed(1, 70_000))

    def slope(make):
        tx = make(0.1, initial_scale=1.0)
        return jax.grad(lambda g: jnp.sum(tx.update(g, tx.init(g))[0]))(grads)

    np.testing.assert_allclose(slope(jg.rmsprop), slope(optax.rmsprop), atol=1e-6)
