"""Every transformation computes what the release computed, and keeps the same state."""

import pytest

from tests.released import trajectory
from tests.released.cases import CASES


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_outputs_and_state_are_those_of_the_release(name):
    case, (seed, forms, expected) = CASES[name], trajectory.read(name)
    leaves = trajectory.runner(case)(trajectory.inputs(case, seed))
    assert list(trajectory.forms(leaves).items()) == list(forms.items())
    differences = trajectory.differences(trajectory.digests(leaves), expected, case.tolerance)
    assert not differences, "\n".join(differences)


def test_no_recorded_case_is_left_out():
    assert trajectory.read_index().keys() == CASES.keys()
