"""What the others' coming and going, and the bucket's, cost a member."""

import contextlib
import itertools
import random
import signal
import time
from collections.abc import Iterator

from benchmarks.islands.site import Process, Record, Work, site, until


def longest_step(records: list[Record], start: float, end: float) -> float:
    """The longest time between the ends of two steps, of all that overlap the period."""
    times = itertools.pairwise(x["at"] for x in records)
    return max(after - before for before, after in times if after >= start and before <= end)


def pauses(work: Work, seconds: float = 6, outage: float = 120) -> dict[str, tuple[float, int]]:
    """For each event, the survivor's longest step in seconds, and how often it compiled.

    The survivor has one core. The others and the server share the second.
    """
    periods: dict[str, tuple[float, float]] = {}

    @contextlib.contextmanager
    def event(name: str) -> Iterator[None]:
        start = time.monotonic()
        yield
        time.sleep(seconds)
        periods[name] = start, time.monotonic()

    with site(core=1) as there:
        there.start_server()
        survivor, other = (there.member(work, core).tell("join") for core in (0, 1))
        for member in (survivor, other):
            member.wait_for("join")
        with event("nothing happens"):
            pass
        with event("a member joins"):
            newcomer = there.member(work, 1).tell("join")
            newcomer.wait_for("join")
        with event("a member is frozen, and wakes"):
            other.popen.send_signal(signal.SIGSTOP)
            time.sleep(seconds)
            other.popen.send_signal(signal.SIGCONT)
        with event("a member is killed"):
            other.kill()
        with event(f"the bucket is down for {outage:.0f} s, and returns"):
            there.server.send_signal(signal.SIGSTOP)  # It first hangs, and then refuses.
            time.sleep(outage / 2)
            there.stop_server()
            time.sleep(outage / 2)
            there.start_server()
            known = _others_steps(survivor)
            until(lambda: _others_steps(survivor) > known + outage / 2, survivor, newcomer)
        survivor.wait_for("join", time.monotonic())
        records = survivor.records("join")
        compiled = {"at": 0, "compilations": survivor.records("joined")[0]["compilations"]}

    def compilations(until: float) -> int:
        return max(x["compilations"] for x in [compiled, *records] if x["at"] <= until)

    starts = [0, *(end for _, end in periods.values())]
    return {
        name: (longest_step(records, start, end), compilations(end) - compilations(before))
        for (name, (start, end)), before in zip(periods.items(), starts, strict=False)
    }


def _others_steps(member: Process) -> int:
    records = member.records("join")
    return records[-1]["step"] - len(records)


def churn(work: Work, members: int = 4, deaths: int = 4, every: float = 30) -> dict[str, float]:
    """The steps that reach the final model, and those that would fit into the members' time if nothing else took any.

    A member's time runs to its death or its last step: from the end of `join`, or from the start of its process.
    """
    rng, ends = random.Random(0), {}
    with site() as there:
        there.start_server()
        alive = [there.member(work) for _ in range(members)]
        for member in alive:
            member.wait_for("compiled")
        for member in alive:
            member.tell("join")
        joined = {member: member.wait_for("joined")["at"] for member in alive}
        started = dict(joined)
        time.sleep(every / 2)
        for _ in range(deaths):
            victim = alive.pop(rng.randrange(members))
            ends[victim] = time.monotonic()
            victim.kill()
            alive.append(newcomer := there.member(work).tell("join"))
            started[newcomer], joined[newcomer] = newcomer.started, newcomer.wait_for("joined")["at"]
            time.sleep(max(ends[victim] + every - time.monotonic(), 0))
        for member in alive:
            member.tell("finish")
        useful = min(member.wait_for("finished")["step"] for member in alive)
        ends |= {member: member.records("join")[-1]["at"] for member in alive}
        taken = sum(len(member.records("join")) for member in ends)

    def possible(starts: dict[Process, float]) -> float:
        return sum(ends[member] - start for member, start in starts.items()) / work.step_seconds

    return {"useful": useful, "taken": taken, "joined": possible(joined), "started": possible(started)}
