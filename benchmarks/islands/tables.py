"""The rows of the performance page's section on islands."""

import dataclasses
import math
import sys
from collections.abc import Callable, Iterator

from benchmarks import mlp, report, to_loss
from benchmarks.islands import faults, growth, race, steps
from benchmarks.islands.site import Work

_BATCH = 128
_MLP = Work("mlp", "rms", mlp.RATE, _BATCH)
_MLP_BYTES, TRANSFORMER_BYTES = 4 * mlp.LAYERS * mlp.WIDTH**2, 4 * 117_760
_OPTIMIZERS = {"soap": "`island_soap`", "rms": "RMSprop"}

Lines = Iterator[list[str]]


def _fewer(size: float, dense: float) -> str:
    return f"{size / 1e3:,.1f} kB, {dense / size:.0f}× fewer"


def _steps() -> Lines:
    for optimizer, name in _OPTIMIZERS.items():
        found = steps.measure(dataclasses.replace(_MLP, optimizer=optimizer), seconds_alone=7)
        own, shared = (
            f"{ms:,.0f} ms, {ms / alone:.2f}× its {alone:,.0f} ms alone"
            for ms, alone in zip(found.joined, found.alone, strict=True)
        )
        yield [f"A step with {name}", own]
        yield ["The same, on the core that also runs the server and the link", shared]
        yield ["Sent on each of those steps", _fewer(found.sent, _MLP_BYTES)]
        yield ["Received", _fewer(found.received, _MLP_BYTES)]


def _pauses() -> Lines:
    for event, (seconds, compilations) in faults.pauses(_MLP).items():
        yield [f"The longest step while {event}", f"{seconds:.2f} s, with {compilations} compilations"]


def _churn() -> Lines:
    found = faults.churn(Work(step_seconds=0.25))
    yield [
        "Useful steps, while one of 4 members is replaced every 30 s",
        f"{found['useful'] / found['joined']:.1%}",
    ]
    yield ["The same, from when a newcomer's process starts", f"{found['useful'] / found['started']:.1%}"]


def _long_run() -> Lines:
    found = growth.long_run(Work(optimizer="rms", batch=2))
    for name, title in {
        "bucket": "The bucket at its largest",
        "memory": "A member's memory at its largest",
    }.items():
        usual, longer = (size / 1e6 for size in found[name])
        yield [title, f"{usual:,.1f} MB in 2,000 steps, and {longer:,.1f} MB in 20,000"]


def _crowd() -> Lines:
    found, dense = growth.crowd(Work(optimizer="rms", step_seconds=1)), 2 * 31 / 32 * TRANSFORMER_BYTES
    yield ["32 members: steps in the final model", f"{found['useful']:,} of {found['taken']:,}"]
    yield [
        "32 members: different final models",
        f"{found['models']}, with a held-out loss of {found['loss']:.2f}",
    ]
    yield ["32 members: a step of 1 s takes", f"{1 / found['pace']:.2f} s"]
    yield ["32 members: one sends on each of its steps", _fewer(found["sent"], dense)]
    yield ["32 members: one receives", _fewer(found["received"], dense)]
    yield ["32 members: of that, in objects", _fewer(found["downloaded"], dense)]
    yield ["32 members: one's requests", f"{found['requests']:.0f} a second"]


def _race() -> Lines:
    def line(name: str, times: race.Times) -> list[str]:
        return [name, *(f"{x:.1f} s" if x < math.inf else "not reached" for x in times)]

    goal, dense = race.dense(_BATCH)
    ours = dataclasses.replace(_MLP, learning_rate=to_loss.RATE)
    yield line("Islands with RMSprop", race.islands(ours, goal, dense[0]))
    yield line("`shared_rmsprop(delay=1)`", race.peer("delay", _BATCH, goal, dense[0]))
    best = race.NEVER, 0
    for rank in reversed(to_loss.RANKS):
        best = min(best, (race.peer(rank, _BATCH, goal, min(best[0][0], dense[0])), rank))
    yield line(f"PyTorch DDP, PowerSGD rank {best[1] or 'any'}", best[0])
    yield line("Dense `pmean`", dense)


def _measured(*parts: Callable[[], Lines]) -> Lines:
    for part in parts:
        for line in part():
            print(*line, sep=" | ", file=sys.stderr)
            yield line


def tables() -> str:
    """All but the H100's estimate."""
    figures = report.markdown(
        ["Measure", "Result"], list(_measured(_steps, _pauses, _churn, _long_run, _crowd))
    )
    head = ["To the loss of 48 dense steps", "From the start", "From the first step"]
    return f"{figures}\n\n{report.markdown(head, list(_measured(_race)))}"
