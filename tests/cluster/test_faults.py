"""Short forms of `python -m benchmarks.faults`: two machines with a disk each, under the real torchrun."""

import importlib.util

import pytest

from benchmarks.faults import events
from benchmarks.faults.site import Timeouts
from tests.cluster.support import needs_namespaces

pytestmark = [
    pytest.mark.slow,
    needs_namespaces,
    pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="PyTorch is not installed (make torch)"),
]

QUICK = Timeouts(peer=8, rendezvous="last_call_timeout=3,keep_alive_interval=1,keep_alive_max_attempt=8")


def test_rank_0_is_killed_and_an_empty_machine_takes_its_place(tmp_path):
    killed, joined = events.kills(tmp_path, QUICK, machines=2, ranks=(0,))
    assert 0 < killed.lost_steps <= events.EVERY
    assert joined.lost_steps == 0


def test_a_notice_during_slow_steps_loses_none(tmp_path):
    assert events.notice(tmp_path, QUICK, machines=2, step_seconds=2.5).lost_steps == 0


def test_faults_leave_whole_checkpoints_and_the_loss_of_an_unbroken_run(tmp_path):
    run = events.ordeal(tmp_path / "faults", QUICK, ["kill during a save", "full disk"], 400, machines=2)
    assert (len(run.recoveries), run.unreadable) == (2, 0)
    assert run.loss == pytest.approx(events.unbroken_loss(tmp_path / "unbroken", 400, machines=2), rel=0.01)
    assert run.loss < run.first_loss / 2
