"""`Checkpoint`: saving a run as it goes and resuming it, under `fit` or in a loop of one's own."""

import concurrent.futures
import contextlib
import math
import os
import warnings
from typing import Any, Self, TypeVar

import jax

from jaxgrad._checks import static_integer, static_number
from jaxgrad._cluster.service import say
from jaxgrad._train import position, snapshot
from jaxgrad._train.folder import as_path, step_of
from jaxgrad._train.layout import TrainState
from jaxgrad._train.loading import load
from jaxgrad._train.meetings import Meetings
from jaxgrad._train.pace import Pace
from jaxgrad._train.processes import gather, together
from jaxgrad._train.programs import check_equal
from jaxgrad._train.report import Listener, Report
from jaxgrad._train.signals import HeldSignals, deliver
from jaxgrad._train.source import Source, find
from jaxgrad._train.writer import OWN_NOTES, Writer, Written

T = TypeVar("T")

_LAST_SECONDS = 2.0


class Checkpoint(Listener):
    """Saves a run as it goes, at its end and when it is interrupted, and resumes it from the newest save.

    It resumes if that save is ahead of the given state, and says so on stderr. One made on a signal or an exception in
    the data leaves the window open. If the run diverges, it warns, and keeps and resumes the last finite save.

    Pass it to `fit`, or in a loop of your own use `resume`, `after_step` and `save` within a `with` block.

    Args:
        folder: Where this run's checkpoints go: a path or a `gs://` URL. A second job on it is refused.
        every: The steps between two saves, or None to go by `minutes` alone.
        keep: How many checkpoints to keep, or None for all.
        minutes: Also save when this long has passed since the last save.
        shared: Whether all processes see the same folder. If not, each machine keeps its own workers' state, and one
            with an empty folder starts from its peers.
        background: Whether training goes on while a save is written, from a copy in host memory. It waits only if the
            next save is due first.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        every: int | None = 1000,
        keep: int | None = 3,
        minutes: float | None = None,
        shared: bool = True,
        background: bool = True,
    ) -> None:
        self._folder = as_path(folder)
        self._every = None if every is None else static_integer("every", every, 1)
        self._keep = None if keep is None else static_integer("keep", keep, 1)
        self._seconds = math.inf if minutes is None else 60 * static_number("minutes", minutes, 0, ends="()")
        self._shared, self._background = bool(shared), bool(background)
        self._writer: Writer | None = None
        self._loop: _OwnLoop | None = None
        self._reset()

    def on_start(self, state: TrainState) -> TrainState | None:
        if not (source := self._open()):
            return None
        saved = load(source, state)
        self._saved_step = int(saved.step)
        if self._saved_step <= int(state.step):
            return None
        self._adopt(source)
        return saved

    def on_step(self, report: Report) -> None:
        self._collect(wait=False)
        if self._is_due(report.step, report._clock) and not report._is_last:
            self._start(report.step, report.state, report._notes())

    def on_end(self, report: Report) -> None:
        self._collect(wait=True)
        if report.step != self._saved_step or not (report.interrupted or self._resumed.get("ended")):
            self._start(report.step, report.state, {**report._notes(), "ended": not report.interrupted})
        self._close(wait=True)

    def __enter__(self) -> Self:
        self._loop = _OwnLoop()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: Any) -> None:
        loop, self._loop = self._own_loop(), None
        try:
            self._close(wait=error is None or isinstance(error, Exception), failing=error is not None)
        finally:
            loop.stack.__exit__(type(error) if error else None, error, traceback)
        if loop.signals.received and error is None:
            deliver(loop.signals.received)

    def resume(self, state: T, *, batches: Any = None) -> tuple[T, int]:
        """Returns the newest saved state and its step, or else `state` and 0.

        Args:
            state: Any pytree of arrays, such as `(params, opt_state)`, fresh and on its devices.
            batches: A Grain iterator or a torchdata loader, whose position is then saved and restored too. It is left
                at its start if the number of processes has changed.
        """
        loop = self._own_loop()
        loop.batches = batches
        if source := self._open():
            state, self._saved_step = (
                load(source, state),
                source.manifest.get("step") or step_of(source.path) or 0,
            )
            self._adopt(source)
            position.seek(batches, self._resumed["position"])
        loop.start()
        return state, self._saved_step

    def after_step(self, step: int, state: Any) -> None:
        """Saves if that is due. Every process calls it after each step, with the number of steps done.

        If a process got Ctrl-C or SIGTERM, all save at one step and then act on the signal, as `fit` does.
        """
        loop = self._own_loop(resumed=True)
        clock = loop.next_clock(state)
        if clock is not None:
            self._collect(wait=False)
        if clock is None or self._is_due(step, clock):
            self.save(step, state)
        if clock is None:
            self._collect(wait=True)
            loop.stop()

    def save(self, step: int, state: Any) -> None:
        """Saves now, as at the end of a loop of your own, unless this very step was resumed."""
        loop = self._own_loop(resumed=True)
        if step != self._saved_step or not self._resumed:
            self._start(static_integer("step", step, 0), state, {"position": position.tell(loop.batches)})

    def _own_loop(self, *, resumed: bool = False) -> "_OwnLoop":
        if self._loop is None or (resumed and self._writer is None):
            raise RuntimeError(
                "Outside fit, write `with Checkpoint(...) as checkpoint:`, and call resume first."
            )
        return self._loop

    def _reset(self) -> None:
        self._saved_step, self._saved_clock = 0, 0.0
        self._resumed: dict[
            str, Any
        ] = {}  # The notes of the checkpoint that the run stands at, which `fit` reads.
        self._pending: concurrent.futures.Future[Written] | None = None
        self._finite = True

    def _open(self) -> Source | None:
        self._close(wait=True)
        self._reset()
        settings = {"every": self._every, "seconds": self._seconds, "shared": self._shared}
        check_equal({f"Checkpoint's {name}": str(value) for name, value in settings.items()})
        self._writer = Writer(self._folder, shared=self._shared)  # A bad path fails now, and not after hours.
        return find(self._folder, together, shared=self._shared, finite=True)

    def _adopt(self, source: Source) -> None:
        notes, workers = source.manifest.get("notes", {}), source.manifest["workers"]
        # A position holds for one way of dividing the data among processes.
        lists = {name: notes.get(name, []) for name in OWN_NOTES}
        own = {
            name: x[jax.process_index()] if len(x) == jax.process_count() else None
            for name, x in lists.items()
        }
        self._resumed = {**notes, **own, "path": source.path}
        if jax.process_index() == 0:
            partly = (
                ""
                if source.is_shared or not workers
                else f", with {len(source.survivors)} of its {workers} workers"
            )
            say(f"resuming at step {self._saved_step} from {source.path}{partly}")

    def _is_due(self, step: int, clock: float) -> bool:
        is_due = (self._every and step % self._every == 0) or clock - self._saved_clock >= self._seconds
        self._saved_clock = clock if is_due else self._saved_clock
        return bool(is_due)

    def _start(self, step: int, state: Any, notes: dict[str, Any]) -> None:
        self._collect(wait=True)
        self._writer = self._writer or Writer(self._folder, shared=self._shared)
        copy = snapshot.take(state, shared=self._shared)
        self._pending = self._writer.start(copy, step, notes, keep=self._keep, replace=True)
        self._saved_step, self._resumed = step, {}
        self._collect(wait=not self._background)

    def _collect(self, *, wait: bool) -> None:
        """Looks at the last save. If it failed, it raises every time, so that no process begins another alone."""
        if self._pending is None or not (wait or self._pending.done()):
            return
        written, self._pending = self._pending.result(), None
        was_finite, self._finite = self._finite, written.finite
        if was_finite and not written.finite:
            warnings.warn(
                f"The run has diverged: {written.path} holds NaN or an infinite parameter. The last finite checkpoint, "
                "if there is one, is kept, and a new run resumes from it. Lower the learning rate, or use "
                "skip_nonfinite.",
                RuntimeWarning,
                stacklevel=1,
            )

    def _wait(self) -> None:
        """Lets a save that is under way end, whatever comes of it."""
        concurrent.futures.wait([self._pending] if self._pending else [])

    def _close(self, *, wait: bool, failing: bool = False) -> None:
        """Frees the folder. A run that is `failing` may have lost a process, for which a save would wait."""
        try:
            if wait and failing and self._pending:
                concurrent.futures.wait([self._pending], _LAST_SECONDS if jax.process_count() > 1 else None)
            elif wait:
                self._collect(wait=True)
        finally:
            if self._writer:
                self._writer.close()
            self._writer = self._pending = None


class _OwnLoop:
    """What `fit` would do around the steps: hold signals, and agree on the time and on where to stop."""

    def __init__(self) -> None:
        self.stack = contextlib.ExitStack()
        self.signals = HeldSignals()
        self.batches: Any = None
        self._pace = Pace()
        self._meetings = Meetings(jax.process_count(), 4, lambda: bool(self.signals.received), self._pace)
        self._ahead = 0

    def start(self) -> None:
        self.stack.enter_context(self.signals)
        self.stack.enter_context(self._meetings)

    def next_clock(self, state: Any) -> float | None:
        """The agreed time, or None if all stop here."""
        if self.signals.error and not self.signals.received:
            raise self.signals.error
        if leaves := [x for x in jax.tree.leaves(state) if isinstance(x, jax.Array)]:
            with jax.set_mesh(None):  # A copy, because the next step donates the state.
                self._pace.add(min(leaves, key=lambda x: x.size).addressable_data(0).copy())
        while self._ahead < self._meetings.ahead:
            self._meetings.announce(None)
            self._ahead += 1
        self._ahead -= 1
        turn = self._meetings.next_turn()
        return turn and turn.clock

    def stop(self) -> None:
        """Acts on the signal. If the program's own handler returns, the loop goes on."""
        self.stack.close()
        number = max(gather(self.signals.received))
        batches = self.batches
        self.__init__()
        if not number:
            raise RuntimeError("Another process has left its loop, and this one has not.")
        deliver(number)
        self.batches = batches
        self.start()
