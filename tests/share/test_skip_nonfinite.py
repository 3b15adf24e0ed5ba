import chex
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxgrad as jg
from tests.workers import AXIS, MAPS, Team, heavy_tailed


@pytest.mark.parametrize("how", MAPS)
def test_all_workers_skip_together(how):
    grads = heavy_tailed(0, 3, 10)
    team = Team(jg.skip_nonfinite(jg.shared_rmsprop(0.1, axis_name=AXIS), axis_name=AXIS), grads[0], 3, how)
    assert team(grads).any()
    # The second is finite, but too large to square.
    for skipped, fault in enumerate([np.nan, 1e30], 1):
        before, bad = team.state.inner, grads.copy()
        bad[1, 4] = fault
        assert not team(bad).any()
        chex.assert_trees_all_equal(team.state.inner, before)
        assert team.state.skipped.tolist() == [skipped] * 3


@pytest.mark.parametrize(
    ("inner", "skipped"),
    [
        (jg.rmsprop(0.1, decay=0.99999), 1),
        (jg.rmsprop(0.1, centered=True), 1),
        (jg.share_adam_momentum(jg.error_feedback(jg.quantize(1)), 4, axis_name=AXIS), 1),
        (jg.muloco(0.1, axis_name=AXIS), 1),
        (optax.chain(optax.clip(1.0), jg.rmsprop(0.1)), 0),
        (optax.sgd(0.1), 0),
    ],
)
def test_a_gradient_too_large_to_square_is_skipped_where_it_would_be_squared(inner, skipped):
    team = Team(jg.skip_nonfinite(inner, axis_name=AXIS), np.zeros(2, np.float32), 2, "vmap")
    team(np.float32([[1, 1], [1, 1e10]]))
    assert team.state.skipped.tolist() == [0, 0]
    team(np.float32([[1, 1], [1, 1e30]]))
    assert team.state.skipped.tolist() == [skipped] * 2


def test_a_nan_of_weight_zero_is_no_reason_to_skip():
    team = Team(jg.skip_nonfinite(jg.share(axis_name=AXIS), axis_name=AXIS), np.float32(0), 2)
    assert team(np.float32([3, np.nan]), weight=[1, 0]).tolist() == [3, 3]


def test_a_state_that_starts_at_inf_is_no_reason_to_skip():
    inner = optax.GradientTransformation(lambda _: jnp.float32(np.inf), lambda g, state, _: (g, state))
    tx = jg.skip_nonfinite(inner, axis_name=None)
    assert tx.update(jnp.float32(2), tx.init(0.0))[0] == 2


def test_skipping_alone_around_an_exchange_is_an_error():
    team = Team(jg.skip_nonfinite(jg.share(axis_name=AXIS), axis_name=None), np.float32(0), 2)
    with pytest.raises(ValueError, match="skip together"):
        team(np.float32([1, 2]))
