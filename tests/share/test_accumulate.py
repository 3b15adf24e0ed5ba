import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxgrad as jg
from tests.train.test_silence import temporaries
from tests.workers import AXIS, MAPS, Team, heavy_tailed, run_alone


def calls(tx, *steps):
    """The outputs of calls given as (value, extras), and the last state."""
    state, outputs = tx.init(jnp.float32(0)), []
    for value, extra in steps:
        out, state = tx.update(jnp.float32(value), state, **extra)
        outputs.append(float(out))
    return outputs, state


def test_matches_multisteps_and_counts_inner_steps():
    grads, adam = heavy_tailed(0, 8, 5), optax.adam(optax.linear_schedule(0.1, 0.01, 4))
    out, state = run_alone(jg.accumulate(adam, 4), grads)
    np.testing.assert_allclose(out, run_alone(optax.MultiSteps(adam, 4), grads)[0], rtol=1e-5)
    assert state.inner[0].count == 2


def test_a_schedule_of_windows_matches_multisteps():
    grads, adam = heavy_tailed(0, 13, 5), optax.adam(0.1)
    every = lambda windows: jnp.minimum(windows + 1, 3)  # noqa: E731
    out, state = run_alone(jg.accumulate(adam, every), grads)
    np.testing.assert_allclose(out, run_alone(optax.MultiSteps(adam, every), grads)[0], rtol=1e-5)
    assert np.flatnonzero(out[:, 0]).tolist() == [0, 2, 5, 8, 11]
    assert jg.step_count(state) == 5


@pytest.mark.slow
def test_around_the_recipe_it_needs_its_total_and_one_temporary_model():
    assert temporaries(jg.accumulate(jg.shared_rmsprop(0.1, axis_name=AXIS, iid=True), 4)) < 1.1


def test_weights_and_an_ignored_nan():
    steps = (4, {"weight": 1}), (np.nan, {"weight": 0}), (0, {"weight": 3})
    assert calls(jg.accumulate(optax.identity(), 3), *steps)[0] == [0, 0, 1]


def test_flush_starts_a_new_window():
    steps = (2, {}), (4, {"flush": True}), *[(8, {})] * 4
    assert calls(jg.accumulate(optax.identity(), 4), *steps)[0] == [0, 3, 0, 0, 0, 8]


@pytest.mark.parametrize("every", [1, 4])
def test_flushing_an_empty_window_does_nothing(every):
    only_flush = (np.nan, {"weight": 0, "flush": True})
    outputs, state = calls(jg.accumulate(optax.adam(0.1), every), (2, {}), only_flush, only_flush)
    assert sum(outputs) == pytest.approx(-0.1, rel=1e-4)
    assert (state.inner[0].count, state.count) == (1, 0)


def test_a_flush_reaches_a_window_inside():
    tx = jg.accumulate(jg.accumulate(optax.identity(), 5), 2)
    assert calls(tx, (2, {}), (4, {}), (9, {"weight": 0, "flush": True}))[0] == [0, 0, 3]


def test_a_weight_is_handed_on_only_if_given():
    inner = optax.GradientTransformationExtraArgs(
        lambda params: (), lambda g, state, params=None, weight=-1.0, **_: (0 * g + weight, state)
    )
    assert calls(jg.accumulate(inner, 2), (1, {}), (1, {}))[0] == [0, -1]
    assert calls(jg.accumulate(inner, 2), (1, {"weight": 2}), (1, {"weight": 5}))[0] == [0, 7]


@pytest.mark.parametrize(("every", "buffers"), [(1, 0), (2, 1), (100, 1)])
def test_one_buffer_at_most(every, buffers):
    state = jg.accumulate(optax.identity(), every).init(jnp.zeros(10))
    assert sum(x.size == 10 for x in jax.tree.leaves(state)) == buffers


def test_complex_and_float64_are_not_rounded():
    grads = {"c": np.complex128([1 + 2j, 3 + 1e-12j]), "d": np.float64([1, 1 + 2e-12])}
    with jax.enable_x64():
        out, _ = run_alone(jg.accumulate(optax.identity(), 2), grads)
    assert (out["c"][1], out["d"][1]) == (grads["c"].mean(), grads["d"].mean())


def test_a_nan_stays_in_its_window():
    tx = jg.accumulate(jg.skip_nonfinite(jg.rmsprop(0.1), axis_name=None), 2)
    out, state = run_alone(tx, np.float32([np.nan, 1, 2, 4]))
    np.testing.assert_allclose(out, [0, 0, 0, -0.1 / np.sqrt(0.1)], rtol=1e-5)
    assert state.inner.skipped == 1


@pytest.mark.parametrize("how", MAPS)
def test_the_sum_over_workers(how):
    team = Team(jg.accumulate(jg.share(axis_name=AXIS, reduce="sum"), 4), np.float32(0), 4, how)
    assert [team(np.ones(4, np.float32))[0] for _ in range(4)] == [0, 0, 0, 4]


@pytest.mark.parametrize("how", MAPS)
def test_uneven_batches_give_the_gradient_of_one_batch(how):
    grads, weights = heavy_tailed(0, 2, 3, 5), np.float32([[3, 0, 1], [2, 0, 0]])
    tx = jg.accumulate(optax.chain(jg.share(axis_name=AXIS), optax.trace(0.5)), 2)
    team = Team(tx, grads[0, 0], 3, how)
    out = [team(g, weight=w) for g, w in zip(grads, weights, strict=True)][-1]
    expected = np.average(grads.reshape(6, 5), axis=0, weights=weights.ravel())
    np.testing.assert_allclose(out, [expected] * 3, atol=1e-6)


def test_one_exchange_in_eight_calls():
    exchanges = []

    def after_share(updates, params):
        jax.debug.callback(lambda received: exchanges.append(float(received)), updates)
        return updates

    inner = optax.chain(jg.share(axis_name=AXIS), optax.stateless(after_share))
    team = Team(jg.accumulate(inner, 8), np.float32(0), 2)
    for _ in range(24):
        team(np.float32([1, 3]))
    jax.effects_barrier()
    assert exchanges == [2.0] * (3 * 2)
    # A dense exchange of one float between two workers is 4 bytes.
    assert jg.traffic(team.step, np.float32([1, 3]), team.state, team.params, {}).bytes_per_worker == 4 / 8


def test_a_schedule_counts_as_an_exchange_on_every_call():
    team = Team(jg.accumulate(jg.share(axis_name=AXIS), lambda windows: 8), np.float32(0), 2)
    assert jg.traffic(team.step, np.float32([1, 3]), team.state, team.params, {}).bytes_per_worker == 4


def test_calls_outside_jit_are_traced_once():
    traces = []
    inner = optax.stateless(lambda updates, params: traces.append(updates) or updates)
    tx = jg.accumulate(inner, 2)
    calls(tx, (1, {}))
    first = len(traces)
    assert calls(tx, (1, {}), (3, {}), (5, {}))[0] == [0, 2, 0]
    assert len(traces) == first
