"""Checkpoints of format 2 open whole."""

import pytest

import jaxgrad
from tests.released import layouts, runs, trajectory


@pytest.mark.parametrize("name", layouts.RUNS)
def test_every_saved_value_comes_back(name):
    _, forms, expected = trajectory.read(f"{name}-saved", runs.VALUES)
    state = jaxgrad.restore(runs.FOLDER / name, layouts.trainer(name).init(layouts.initial()))
    leaves = trajectory.by_path(state)
    assert forms.items() <= trajectory.forms(leaves).items()  # A migration may add leaves.
    assert not trajectory.differences(trajectory.digests(leaves), expected, tolerance=0)
