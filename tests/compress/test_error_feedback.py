import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxgrad as jg
from tests.workers import run_alone

SCHEMES = {
    "best_of": lambda scale: jg.best_of(3),
    "top_k": lambda scale: jg.top_k(density=0.2, bits=1),
    "random_k": lambda scale: jg.random_k(2),
    "quantize": lambda scale: jg.quantize(4, block_size=7, stochastic=True),
    "one_bit": lambda scale: jg.quantize(1),
    "threshold": lambda scale: jg.threshold(scale, density=0.1, max_density=0.3),
    "low_rank": lambda scale: jg.low_rank(1),
    "cast": lambda scale: jg.cast("float8_e5m2"),
}


def test_what_was_dropped_is_sent_next():
    out, _ = run_alone(jg.error_feedback(jg.top_k(1)), np.float32([[3, 2], [3, 2]]))
    assert out.tolist() == [[3, 0], [0, 4]]


def test_decay_fades_the_residual():
    out, _ = run_alone(jg.error_feedback(jg.top_k(1), decay=0.75), np.float32([[3, 2], [3, 2]]))
    assert out.tolist() == [[3, 0], [0, 3.5]]


@pytest.mark.slow
@pytest.mark.parametrize("name", SCHEMES)
@settings(max_examples=8)
@given(
    shape=st.lists(st.integers(1, 12), max_size=3),
    dtype=st.sampled_from(["bfloat16", "float64", "complex64", "float16", "float32"]),
    exponent=st.integers(-25, 30),
)
def test_nothing_is_lost(name, shape, dtype, exponent):
    scale = 10.0 ** (exponent // 10 if dtype == "float16" else exponent)
    draws = np.random.default_rng(exponent + 25).normal(size=(2, 6, *shape)) * scale
    given = (draws[0] + 1j * draws[1] if dtype == "complex64" else draws[0]).astype(jnp.dtype(dtype))
    with jax.enable_x64(dtype == "float64"):
        sent, state = run_alone(jg.error_feedback(SCHEMES[name](scale)), given)
    assert sent.dtype == given.dtype
    assert sent.any() or name == "threshold"
    total, expected = (x.astype(np.complex128).sum(axis=0) for x in (sent, given))
    tolerance = scale * (1e-13 if dtype == "float64" else 2e-5)
    np.testing.assert_allclose(total + state.residual, expected, rtol=0, atol=tolerance)


def test_a_saturated_output_leaves_the_rest_in_the_residual():
    sent, state = run_alone(jg.error_feedback(jg.top_k(1)), np.float16([[60_000, 48_000]] * 2))
    assert sent[1].tolist() == [0, 65_504]
    assert state.residual.tolist() == [60_000, 96_000 - 65_504]


@pytest.mark.parametrize("name", SCHEMES)
def test_a_fault_in_a_large_leaf_shows_and_is_not_kept(name):
    tx = jg.error_feedback(SCHEMES[name](1.0))
    x = np.random.default_rng(0).normal(size=(300, 301)).astype(np.float32)
    _, state = tx.update(x, tx.init(x))
    x[-1, -1] = np.inf
    out, after = tx.update(x, state)
    assert np.isnan(out).all()
    np.testing.assert_array_equal(after.residual, state.residual)


def test_a_state_with_a_worker_axis_is_explained():
    tx = jg.error_feedback(jg.top_k(1))
    with pytest.raises(ValueError, match="worker axis"):
        tx.update(jnp.ones(3), tx.init(jnp.ones((4, 3))))
