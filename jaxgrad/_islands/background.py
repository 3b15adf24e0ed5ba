"""The threads that make a member's requests, so that its steps never wait for them."""

import collections
import functools
import logging
import threading
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxgrad._islands import messages
from jaxgrad._islands.member import Member
from jaxgrad._islands.messages import Message
from jaxgrad._islands.positions import START, Positions

_LOG = logging.getLogger("jaxgrad")

_IDLE = 0.05  # Seconds between two rounds of the reader, unless a step wakes it.
_RETRY = 0.5
_SNAPSHOT_RETRY = 10.0
_ROUNDS_BEHIND = 8  # A member that never catches up still sends once in so many rounds.


class Background:
    """A reader, a sender and a writer of snapshots. Each tries again for as long as the store fails.

    Attributes:
        error: What stopped one of them.
        outgoing: The messages that are not stored yet.
        seconds_to_store: What the last message took.
    """

    def __init__(self, member: Member, map: Callable[..., Any]) -> None:
        self._member, self._map = member, map
        self.error: BaseException | None = None
        self._has_read, self._rounds_behind, self.seconds_to_store = True, 0, 0.0
        self.outgoing: collections.deque[tuple[Message, Any]] = collections.deque()
        self._closed, self._read_now, self._send_now = threading.Event(), threading.Event(), threading.Event()
        self._is_reading, self._failing = False, set()
        self._reader, self._writer, self._sender = None, None, self._start(self._send)

    def start_reading(self) -> None:
        self._is_reading = True
        self._reader = self._start(self._read)

    def stop_reading(self) -> None:
        """After this the caller may poll."""
        self._is_reading = False
        self._read_now.set()
        if self._reader:
            self._reader.join()

    def wake_reader(self) -> None:
        self._read_now.set()

    @property
    def has_read(self) -> bool:
        """Whether a round of reading has caught up since the last message.

        So a member does not write faster than a link like its own can read, nor from a model that it knows to be old.
        """
        return (
            self._has_read and not self._member.follower.is_behind
        ) or self._rounds_behind >= _ROUNDS_BEHIND

    def post(self, message: Message, finite: Any = True) -> None:
        """Queues a message, whose payload and `finite` the devices may still be computing."""
        self._has_read, self._rounds_behind = False, 0
        self.outgoing.append((message, finite))
        self._send_now.set()

    @property
    def is_writing(self) -> bool:
        """Whether a snapshot is under way, or has just failed."""
        return self._writer is not None and self._writer.is_alive()

    def write_snapshot(self, positions: Positions, model: dict[str, Any]) -> None:
        self._writer = self._start(functools.partial(self._write, positions, model))

    def close(self, seconds: float = 1.0) -> None:
        """Stops the threads. One that is in a request ends when that does."""
        self._is_reading = False
        for event in (self._closed, self._read_now, self._send_now):
            event.set()
        deadline = time.monotonic() + seconds
        for thread in filter(None, (self._reader, self._sender, self._writer)):
            thread.join(max(deadline - time.monotonic(), 0))

    def attempt(self, job: str, request: Callable[[], Any]) -> bool:
        """Whether the store did its part. Says once when it stops to, and once when it does again."""
        try:
            request()
        except OSError as error:
            if not self._failing and not self._closed.is_set():
                _LOG.warning("jaxgrad: %s Training goes on, and this member keeps trying.", error)
            self._failing.add(job)
            return False
        if self._failing == {job}:
            _LOG.warning("jaxgrad: %s works again", self._member.run.store.name)
        self._failing.discard(job)
        return True

    def _start(self, work: Callable[[], None]) -> threading.Thread:
        def run() -> None:
            try:
                work()
            except Exception as error:
                self.error = self.error or error

        thread = threading.Thread(target=run, name="jaxgrad-island", daemon=True)
        thread.start()
        return thread

    def _read(self) -> None:
        follower = self._member.follower
        while self._is_reading:
            self._read_now.clear()
            has_room = follower.room > 0
            if not self.attempt("read", lambda: follower.poll(time.monotonic(), self._map)):
                self._closed.wait(_RETRY)
                continue
            if not follower.is_behind:
                self._has_read, self._rounds_behind = True, 0
            elif has_room:
                self._rounds_behind += 1
                continue
            if self._is_reading:
                self._read_now.wait(_IDLE)

    def _send(self) -> None:
        while self._send_now.wait() and not self._closed.is_set():
            self._send_now.clear()
            while self.outgoing and self._store(*self.outgoing[0]):
                self.outgoing.popleft()
            if self._closed.is_set():
                return

    def _store(self, message: Message, finite: Any) -> bool:
        if not np.asarray(finite):
            raise FloatingPointError(
                "This member's update holds NaN or inf. It was not sent, so the run is unharmed: join it again. "
                "To skip such steps, wrap the optimizer in optax.apply_if_finite."
            )
        payload = message.payload and {name: np.asarray(x) for name, x in message.payload.items()}
        data, began = messages.dump(self._member.run, message._replace(payload=payload)), time.monotonic()
        while not self.attempt("send", lambda: self._member.store(message, data)):
            if self._closed.wait(_RETRY):
                return False
        self.seconds_to_store = time.monotonic() - began
        return True

    def _write(self, positions: Positions, model: dict[str, Any]) -> None:
        member = self._member
        while member.stored < positions.get(member.name, START).messages:
            if self._closed.wait(_IDLE) or self.error:
                return
        try:
            member.write_snapshot(positions, model)
        except OSError as error:
            _LOG.warning("jaxgrad: %s The run grows until a snapshot has been written and pruned.", error)
            model.clear()
            self._closed.wait(_SNAPSHOT_RETRY)
