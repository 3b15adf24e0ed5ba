"""The training loop."""

import collections
import contextlib
import time
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from jaxgrad._checks import static_integer
from jaxgrad._train.data_parallel import Metrics
from jaxgrad._train.layout import TrainState
from jaxgrad._train.listeners import Checkpoint, Evaluation
from jaxgrad._train.meetings import Offer, describe, placed_batches
from jaxgrad._train.processes import gather
from jaxgrad._train.progress import progress_display
from jaxgrad._train.reader import Reader
from jaxgrad._train.report import Listener, Report
from jaxgrad._train.signals import HeldSignals, deliver
from jaxgrad._train.watch import ResidualWatch

# Enough to keep the devices busy. With no limit, JAX 0.10 can deadlock virtual CPU devices.
_MOST_STEPS_IN_FLIGHT = 8


def fit(
    step: Callable[..., Any],
    state: TrainState,
    batches: Iterable[Any] | Callable[[int], Iterable[Any]],
    *,
    steps: int | None = None,
    listeners: Sequence[Listener] = (),
    prefetch: int = 4,
    progress: bool = True,
) -> TrainState:
    """Trains on `batches` until they end, `steps` is reached or a listener stops it, then flushes.

    Batches may have any number of examples, and every example counts exactly once. With many processes, each
    passes its own batches, and the run ends when all have none left.

    With a `Checkpoint` listener, the same script run again goes on from the newest checkpoint, and skips the
    batches that it has trained on. Ctrl-C and SIGTERM take effect after the listeners' `on_end`.

    It runs up to 8 steps ahead of the devices, and waits for the latest only if a listener reads a value.

    It gives one `RuntimeWarning` if, over the second half of the steps so far, the residual's norm has grown 1,000
    times, or has grown by half and is over `4 / density` times the largest update (1,024 times with no density).

    Args:
        step: The `step` of `data_parallel`.
        state: The state to go on from. It is donated, so use the one returned.
        batches: An iterable of pytrees of arrays, read on a thread. Or a function that takes the number of
            steps done and returns the batches from there on, so that resuming has nothing to skip. Arrays may be
            NumPy's, JAX's or CPU tensors. If a read is stuck for over 5 seconds at the end, the thread ends when
            it returns.
        steps: The `state.step` at which to stop.
        listeners: `Listener`s, called in order, evaluations first.
        prefetch: How many batches to read ahead. With many processes it is also the number of steps between
            two of their meetings, at which a stop, a signal or an exception takes effect. A run that stops early
            has taken up to this many more from an iterator.
        progress: Whether the first process shows progress on stderr: a bar, or in a log a line every 30 seconds.

    Returns:
        The final state. `unreplicate(state.params)` is the model.
    """
    _check(step, state, batches, listeners)
    steps = None if steps is None else static_integer("steps", steps, 0)
    prefetch = static_integer("prefetch", prefetch, 1)
    if not isinstance(getattr(state.step, "sharding", None), NamedSharding):
        state, _ = step(state, None, flush=np.False_)  # Changes nothing, but puts it on the step's devices.

    given = int(state.step)
    run = _Run(step, state, [*listeners, ResidualWatch()])
    if steps is not None and run.count > max(steps, given):
        raise ValueError(f"The checkpoint is at step {run.count}, past steps={steps}. Use a new folder.")
    if callable(batches) and not isinstance(batches, Iterable):
        source, skip = batches(run.count), 0
    else:
        source, skip = batches, max(run.count - given, 0)
    limit = None if steps is None else max(steps - run.count, 0)
    reader = Reader(source, skip=skip, limit=limit, depth=prefetch)
    display = contextlib.nullcontext(lambda step, loss: None)
    if progress and jax.process_index() == 0:
        total = _last_step(source, run.count - skip, steps) if run.is_alone else steps
        display = progress_display(run.count, total)

    with HeldSignals() as signals:
        with reader, display as show:
            offers = run.train(reader, 1 if run.is_alone else prefetch, signals, show)
        signal = max(offer.signal for offer in offers)
        error = run.error or _error_elsewhere(offers)
        if not any(offer.listener_error for offer in offers):
            run.end(reader, interrupted=bool(signal or error))
    if signal := signal or signals.received:
        deliver(signal)  # Before any error, which may only be that the signal also ended a data loader.
    if error:
        raise error
    return run.state


class _Run:
    """The loop's changing parts: the state, the step count, and the reasons to stop."""

    def __init__(self, step: Callable[..., Any], state: TrainState, listeners: Sequence[Listener]) -> None:
        self._began = time.perf_counter()
        self._step = step
        self._listeners = sorted(listeners, key=lambda x: not isinstance(x, Evaluation))
        for listener in self._listeners:
            state = _replace(state, listener.on_start(state))
        self.state = state
        self.count = int(state.step)
        self.error: BaseException | None = None
        self._mesh: Mesh = state.step.sharding.mesh
        self.is_alone = not self._mesh.is_multi_process
        self._result: Metrics | None = None
        self._in_flight: collections.deque[jax.Array] = collections.deque()
        self._stop = False
        self._listener_error: str | None = None

    def train(
        self, reader: Reader, length: int, signals: HeldSignals, show: Callable[..., None]
    ) -> list[Offer]:
        """Runs rounds of `length` steps, and returns the offers that ended them."""
        while True:
            own, offers = self._meet(reader, length, signals)
            if any(
                offer.stop or offer.signal or offer.data_error or offer.listener_error for offer in offers
            ):
                return offers
            if not any(offer.batches for offer in offers):
                break
            for batch in placed_batches(own, offers, reader.latest, self._mesh):
                self.state, result = self._step(self.state, batch)
                self._result = result
                self.count += 1
                self._in_flight.append(result.loss)
                if len(self._in_flight) > _MOST_STEPS_IN_FLIGHT:
                    self._in_flight.popleft().block_until_ready()
                show(self.count, result.loss)
                self._notify(self._report(reader))
        if all(offer.lacks_data for offer in offers):
            raise ValueError(
                f"The batches ended before reaching the checkpoint's step, {self.count}. To resume, pass the "
                "batches of the whole run, all epochs in one iterable. To start afresh, use a new folder."
            )
        return offers

    def end(self, reader: Reader, *, interrupted: bool) -> None:
        """Flushes, unless the run may be resumed and must then go on as if it had never stopped."""
        if not interrupted:
            self.state, _ = self._step(self.state, None, flush=True)
        report = self._report(reader)
        report.interrupted = interrupted
        # The checkpoint goes first: a fault in another listener must not cost the run.
        for listener in sorted(self._listeners, key=lambda x: not isinstance(x, Checkpoint)):
            listener.on_end(report)

    def _meet(self, reader: Reader, length: int, signals: HeldSignals) -> tuple[list[Any], list[Offer]]:
        own, data_error = [], None
        try:
            own = reader.take(length, lambda: bool(self._stop or self.error or signals.received))
        except Exception as error:
            self.error, data_error = error, repr(error)
        offer = Offer(
            batches=[describe(batch) for batch in own],
            has_example=reader.latest is not None,
            lacks_data=reader.left_to_skip > 0,
            stop=self._stop,
            signal=signals.received,
            data_error=data_error,
            listener_error=self._listener_error,
        )
        if self.is_alone:
            return own, [offer]
        jax.block_until_ready(self.state)  # Two programs' collectives must not interleave.
        return own, [Offer(*fields) for fields in gather(offer)]

    def _notify(self, report: Report) -> None:
        for listener in self._listeners:
            try:
                listener.on_step(report)
            except Exception as error:
                if self.is_alone:
                    raise
                # The other processes are bound to the rest of this round, and would wait for ever.
                self.error = self.error or error
                self._listener_error = repr(self.error)
        self._stop |= report._stop_requested

    def _report(self, reader: Reader) -> Report:
        return Report(self.count, self.state, self._result, reader.waited, time.perf_counter() - self._began)


def _replace(old: TrainState, new: TrainState | None) -> TrainState:
    """Takes the state that a listener returned, and frees the donated one, which the caller still holds."""
    if new is None:
        return old
    if not isinstance(new, TrainState):
        raise TypeError(f"on_start must return a TrainState or None, got {type(new).__name__}.")
    kept = set(map(id, jax.tree.leaves(new)))
    for leaf in jax.tree.leaves(old):
        if isinstance(leaf, jax.Array) and id(leaf) not in kept:
            leaf.delete()
    return new


def _error_elsewhere(offers: list[Offer]) -> Exception | None:
    for process, offer in enumerate(offers):
        if text := offer.data_error or offer.listener_error:
            return RuntimeError(f"Process {process} failed with {text}")
    return None


def _last_step(source: Any, first: int, steps: int | None) -> int | None:
    with contextlib.suppress(TypeError):  # A PyTorch loader of a stream has a `__len__` that raises.
        if isinstance(source, Sized):
            end = first + len(source)
            return end if steps is None else min(end, steps)
    return steps


def _check(step: Any, state: Any, batches: Any, listeners: Any) -> None:
    if not callable(step):
        raise TypeError(
            f"step must be the second of data_parallel's (init, step), got {type(step).__name__}."
        )
    if not isinstance(state, TrainState):
        raise TypeError(f"state must be the TrainState that init returns, got {type(state).__name__}.")
    if isinstance(batches, Mapping | str):
        raise TypeError(
            f"batches must be an iterable of batches, such as a list, got a {type(batches).__name__}."
        )
    if not isinstance(listeners, Sequence) or not all(isinstance(x, Listener) for x in listeners):
        raise TypeError(f"listeners must be a list of jaxgrad.Listener instances, got {listeners!r}.")
