import functools

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxgrad as jg
from tests.workers import AXIS, MAPS, Team, heavy_tailed

local_sgd = functools.partial(jg.local_steps, optax.sgd(0.1), axis_name=AXIS)
GRADS = np.float32([1, 2])
ONE = np.float32(1)


@pytest.mark.parametrize("how", MAPS)
@pytest.mark.parametrize(("outer", "end"), [(None, 0.7), (optax.sgd(0.5), 0.85)])
def test_workers_drift_and_meet(outer, end, how):
    team = Team(local_sgd(2, outer=outer), ONE, 2, how)
    np.testing.assert_allclose(team.train(GRADS), [0.9, 0.8], rtol=1e-6)
    np.testing.assert_allclose(team.train(GRADS), [end, end], rtol=1e-6)


def test_a_flush_takes_in_every_workers_last_steps_once():
    team = Team(local_sgd(10, outer=optax.sgd(1.0, momentum=0.9)), ONE, 2)
    team.train(GRADS, weight=1.0, flush=False)
    for _ in range(2):
        np.testing.assert_allclose(team.train(GRADS * np.nan, weight=0.0, flush=True), 0.85, rtol=1e-6)


def test_weights_and_a_worker_without_data():
    team = Team(jg.local_steps(optax.sgd(0.1, momentum=0.5), 2, axis_name=AXIS, iid=True), ONE, 3)
    team.train(np.float32([1, 2, np.nan]), weight=[1, 1, 0])
    end = team.train(np.float32([np.nan, 2, np.nan]), weight=[0, 2, 0])
    np.testing.assert_allclose(end, 1 - (1 * 0.1 + 3 * 0.5) / 4, rtol=1e-6)
    assert team.state.inner[0].trace.tolist() == [1, 3, 0]


@pytest.mark.parametrize(("average_state", "trace"), [(False, [1, 2]), (True, [1.5, 1.5])])
def test_average_state(average_state, trace):
    team = Team(
        jg.local_steps(optax.sgd(0.1, 0.5), 1, axis_name=AXIS, iid=True, average_state=average_state), ONE, 2
    )
    team.train(GRADS)
    assert team.state.inner[0].trace.tolist() == trace


def test_a_compressed_move_is_not_lost():
    grads = heavy_tailed(0, 6, 3, 20)
    team = Team(local_sgd(2, compressor=jg.error_feedback(jg.top_k(3))), np.ones(20, np.float32), 3)
    end = [team.train(g) for g in grads][-1]
    unsent = team.state.exchange.residual.mean(axis=0)
    assert unsent.any()
    np.testing.assert_allclose(end + unsent, [1 - 0.1 * grads.sum(axis=0).mean(axis=0)] * 3, atol=1e-5)


def test_the_anchor_keeps_moves_too_small_for_bfloat16():
    team = Team(local_sgd(1), jnp.bfloat16(1), 2)
    end = [team.train(np.float32([0.001, 0.003])) for _ in range(100)][-1]
    np.testing.assert_allclose(np.float32(end), 0.98, atol=2**-8)


def test_diloco_matches_the_papers_algorithm():
    grads = heavy_tailed(1, 3, 2, 4, 5)
    team = Team(jg.diloco(optax.sgd(0.1), 2, axis_name=AXIS, iid=True), np.ones(5, np.float32), 4)
    anchor, momentum = np.ones(5), 0
    for window in grads:
        outer_gradient = 0.1 * np.float64(window).sum(axis=0).mean(axis=0)
        momentum = 0.9 * momentum + outer_gradient
        anchor = anchor - 0.7 * (outer_gradient + 0.9 * momentum)
        np.testing.assert_allclose([team.train(g) for g in window][-1], [anchor] * 4, atol=1e-5)


@pytest.mark.parametrize("options", [{}, {"fragments": 2}, {"fragments": 2, "delay": 1}], ids=str)
def test_weights_loaded_after_init_are_no_move(options):
    team = Team(jg.diloco(optax.sgd(0.1), 2, axis_name=AXIS, iid=True, **options), np.zeros(4, np.float32), 2)
    team.params = team.params + 5
    assert all((team.train(np.zeros((2, 4), np.float32)) == 5).all() for _ in range(8))


def test_a_schedule_of_windows():
    team = Team(local_sgd(lambda windows: windows + 1), ONE, 2)
    ends = [team.train(GRADS) for _ in range(10)]
    assert [i for i, (a, b) in enumerate(ends, 1) if abs(a - b) < 1e-6] == [1, 3, 6, 10]
    np.testing.assert_allclose(ends[-1], 1 - 10 * 0.15, rtol=1e-6)
    with pytest.raises(ValueError, match="give every a whole number"):
        local_sgd(lambda windows: 4, fragments=2)


def test_it_needs_the_parameters():
    tx = local_sgd(2)
    with pytest.raises(ValueError, match="needs the parameters"):
        tx.update(ONE, tx.init(ONE))
