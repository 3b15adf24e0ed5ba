"""The code of `make bench ARGS=islands` runs, and its measures hide no pause."""

import jax
import numpy as np
import pytest

import jaxgrad as jg
from benchmarks.islands import faults, h100, race, site, steps, tables

RECORDS = [{"at": at, "loss": loss} for at, loss in zip([0, 1, 2, 7, 8], [5, 4, 3, 2, 1], strict=True)]


def test_a_pause_counts_in_the_mean_and_in_every_period_that_it_overlaps():
    assert steps.mean_ms(RECORDS) == 2000
    assert [faults.longest_step(RECORDS, *period) for period in [(0, 1.5), (3, 4), (7.5, 9)]] == [1, 5, 1]


def test_a_loss_is_reached_when_the_last_of_its_steps_ends():
    assert race.smoothed(RECORDS) == [(7, 3.5), (8, 2.5)]


def test_the_table_has_the_transformers_size():
    from examples import island

    assert sum(x.nbytes for x in jax.tree.leaves(island.init())) == tables.TRANSFORMER_BYTES


@pytest.mark.slow
def test_the_programs_of_the_estimate_compile_from_shapes():
    mesh, params = jax.sharding.Mesh(np.array(jax.devices()[:1]), "x"), [jax.ShapeDtypeStruct((64, 8), "f4")]
    found = h100.exchange_programs(jg.island_soap(0.1), params, mesh)
    assert all("u8[" in each.as_text() for each in (found._send, found._receive, found._control))


@pytest.mark.slow
def test_a_survivor_compiles_nothing_whatever_happens_to_the_others_and_the_bucket(monkeypatch):
    if reason := site.why_unavailable():
        pytest.skip(reason)
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    found = faults.pauses(site.Work(optimizer="rms", batch=1, step_seconds=0.1), seconds=0.2, outage=1)
    assert [compilations for _, compilations in found.values()] == [0] * 5
