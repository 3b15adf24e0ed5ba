"""A step with the bucket far away against the same step alone, and the bytes on the wire meanwhile."""

import statistics
import time
from typing import NamedTuple

from benchmarks.islands.site import Process, Record, Work, site, until


class Steps(NamedTuple):
    """The ms of each member's step, and the bytes for one member's step."""

    joined: list[float]
    alone: list[float]
    sent: float
    received: float


def mean_ms(records: list[Record]) -> float:
    """From the first step's end to the last's, so that every pause counts."""
    return 1e3 * (records[-1]["at"] - records[0]["at"]) / (len(records) - 1)


def _alone(members: list[Process], seconds: float) -> list[float]:
    told = time.monotonic()
    for member in members:
        member.tell("alone")
    start = max(member.wait_for("alone", told)["at"] for member in members) + 1
    time.sleep(1 + seconds)
    return [mean_ms(member.records("alone", start)) for member in members]


def measure(work: Work, seconds_alone: float) -> Steps:
    """From when two members have joined until one has written a snapshot. They train alone before and after.

    The first has a core to itself. The second shares the other with the server and the link.
    """
    with site(core=1) as there:
        there.start_server()
        members = [there.member(work, core) for core in (0, 1)]
        before = _alone(members, seconds_alone)
        for member in members:
            member.tell("enter").wait_for("joined")
        for member in members:
            member.tell("join")
        start, wire = time.monotonic(), there.wire_bytes()
        until(lambda: there.newest_snapshot() > 0, *members)
        end, (sent, received) = time.monotonic(), there.wire_bytes(since=wire)
        after = _alone(members, seconds_alone)
        records = [member.records("join", start, end) for member in members]
    steps, alone = sum(map(len, records)), map(statistics.fmean, zip(before, after, strict=True))
    return Steps(list(map(mean_ms, records)), list(alone), sent / steps, received / steps)
