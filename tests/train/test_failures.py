"""A run that failed never looks like one that worked."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxgrad
from tests.train.problem import assert_close, dense, dense_sgd, fit, initial, loss_fn, make_batches, reference

GOOD = make_batches([8])[0]
BAD = {**GOOD, "x": np.where(np.arange(8)[:, None] == 5, np.nan, GOOD["x"])}


def skipping():
    return jaxgrad.skip_nonfinite(dense_sgd(), axis_name="workers")


@functools.cache
def skipper():
    return jaxgrad.data_parallel(loss_fn, skipping(), 4)


def test_one_nan_example_stops_an_endless_run_and_listeners_hear_that_it_failed():
    class Ending(jaxgrad.Listener):
        def on_end(self, report):
            self.interrupted = report.interrupted

    batches = itertools.chain([GOOD] * 20, [BAD], itertools.repeat(GOOD))
    with pytest.raises(FloatingPointError, match=r"params\['b'\] became NaN .* steps 16 and 32") as caught:
        fit(dense(), batches, listeners=[ending := Ending()])
    assert ending.interrupted and caught.value.state.step == 48


def test_a_nan_that_only_the_last_flush_applies():
    with pytest.raises(FloatingPointError, match="diverged"):
        fit(jaxgrad.data_parallel(loss_fn, jaxgrad.accumulate(dense_sgd(), 5), 2), [GOOD, BAD])


def test_an_inf_that_the_model_starts_with_is_no_failure_and_a_nan_statistic_is():
    def tracking(params, batch, *, model_state):
        return loss_fn(params, batch), {**model_state, "root": jnp.sqrt(batch["y"].min())}

    init, step = jaxgrad.data_parallel(tracking, dense_sgd(), 2)
    state = init(initial(), model_state={"mask": -jnp.inf, "root": 0.0})
    state = jaxgrad.fit(step, state, [{**GOOD, "y": abs(GOOD["y"])}], progress=False)
    with pytest.raises(FloatingPointError, match=r"model_state\['root'\]"):
        jaxgrad.fit(step, state, [GOOD], progress=False)


@pytest.mark.parametrize(
    "tx",
    [
        skipping(),
        jaxgrad.accumulate(skipping(), 3),
        optax.chain(jaxgrad.share(axis_name="workers"), optax.apply_if_finite(optax.sgd(0.1), 10**6)),
    ],
    ids=["every step", "in a window", "optax's"],
)
def test_a_finite_loss_whose_gradient_is_always_nan(tx):
    init, step = jaxgrad.data_parallel(lambda w, x: jnp.linalg.norm(w) + x.mean(), tx, 2)
    for steps, message in [(5, "Every update of these 5 steps"), (500, r"1\d\d updates in a row")]:
        with pytest.raises(FloatingPointError, match=message):
            jaxgrad.fit(step, init(jnp.zeros(3)), [np.ones(2)] * steps, progress=False)


def test_skipping_most_steps_fails_again_when_the_script_is_run_again(tmp_path):
    for _ in range(2):
        with pytest.raises(FloatingPointError, match="40 of 50 steps"):
            fit(skipper(), [GOOD, *[BAD] * 4] * 10, listeners=[jaxgrad.Checkpoint(tmp_path)])


def test_a_run_that_skips_cut_short_keeps_what_it_learned(tmp_path):
    with pytest.raises(FloatingPointError, match="in a row") as caught:
        fit(skipper(), [GOOD] * 10 + [BAD] * 200, listeners=[jaxgrad.Checkpoint(tmp_path)])
    for state in (caught.value.state, jaxgrad.restore(tmp_path, skipper().init(initial()))):
        assert_close(jaxgrad.unreplicate(state.params), reference([GOOD] * 10)[0])


def test_a_stretch_of_bad_batches_is_passed_over():
    state = fit(skipper(), [*[BAD] * 40, *[GOOD] * 45, BAD])
    assert_close(jaxgrad.unreplicate(state.params), reference([GOOD] * 45)[0])


def test_a_skipped_batch_leaves_no_nan_in_the_statistics():
    def summing(params, batch, *, model_state):
        return loss_fn(params, batch), model_state + batch["x"].sum()

    init, step = jaxgrad.data_parallel(summing, skipping(), 2)
    state = jaxgrad.fit(step, init(initial(), model_state=0.0), [BAD, GOOD], progress=False)
    np.testing.assert_allclose(state.model_state, [2 * GOOD["x"][:4].sum(), GOOD["x"][4:].sum()], rtol=1e-5)


def test_no_batches_is_an_error_unless_the_run_is_done():
    batches = iter([GOOD])
    state = fit(dense(), batches)
    for nothing in (batches, make_batches([0, 0])):
        with pytest.raises(ValueError, match="held no examples") as caught:
            jaxgrad.fit(dense().step, state, nothing, progress=False)
        state = caught.value.state
    state = jaxgrad.fit(dense().step, state, [], steps=1, progress=False)
    state = jaxgrad.fit(dense().step, state, lambda start: [GOOD][start:], progress=False)
    assert_close(jaxgrad.unreplicate(state.params), reference([GOOD])[0])


def test_no_weight_at_all_is_an_error():
    trainer = jaxgrad.data_parallel(loss_fn, dense_sgd(), 2, weight_fn=lambda batch: (batch["y"] != 0).sum())
    masked = jax.tree.map(np.zeros_like, GOOD)
    with pytest.raises(ValueError, match="weight_fn gave 0 for every batch"):
        fit(trainer, [masked] * 40)
    assert fit(trainer, [masked] * 20 + [GOOD] + [masked] * 20).step == 41
