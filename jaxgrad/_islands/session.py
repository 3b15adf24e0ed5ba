"""A member's decisions, from joining to leaving: when to send, with which gain, and how long to wait for others."""

import concurrent.futures
import logging
import math
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from jaxgrad._islands import gain, messages, pace, sigterm, snapshots
from jaxgrad._islands.background import Background
from jaxgrad._islands.drift import Control, Drift
from jaxgrad._islands.member import Delivery, Member
from jaxgrad._islands.messages import Message
from jaxgrad._islands.positions import covers
from jaxgrad._islands.run import Run

_LOG = logging.getLogger("jaxgrad")

_REQUESTS_AT_ONCE = 32
_CATCH_UP_ROUNDS = 64  # After so many, a newcomer that is still behind starts to train.
_MOST_FLUSHED = 64
_PATIENCE = 10.0  # Seconds of silence after which `finish` takes a member for dead.
_NAP = 0.002
_POLL = 0.05


class Orders(NamedTuple):
    """What the devices do next, in this order. It holds only what JSON can."""

    loads_snapshot: bool
    drops_unsent: bool
    arrived: int  # Messages to add.
    sends: tuple[float, float, int] | None  # The two weights, and the message's number.
    saves_snapshot: bool
    other_steps: int  # The run's steps, less this member's since it joined.
    is_done: bool
    controls: int  # Messages for the control variate, which follow the others in the delivery.
    control: tuple[float, float, float, int] | None  # A `Control`, and the number of its message.


class Session:
    """Holds a `Member` and its threads. A method that returns `Orders` leaves their arrays in `delivery`."""

    def __init__(self, run: Run, start: Mapping[str, Any], fewer_bytes: float, about: dict[str, Any]) -> None:
        self._pool = concurrent.futures.ThreadPoolExecutor(_REQUESTS_AT_ONCE, "jaxgrad-island")
        self._map: Any = self._pool.map if run.store.is_remote else map
        self.member = Member(run, start, self._map)
        self.delivery = Delivery(None, [])
        self._fewer_bytes, self._about = fewer_bytes, about
        self._steps = self._reported = self._rounds = (
            0  # This member's steps, and those of them in its messages.
        )
        self._credit = self._lateness = self._speed = 0.0
        self._called = self._sent_at = time.monotonic()
        self._weights: gain.Weights | None = None
        self._to_flush: int | None = None
        self._message: Message | None = None
        self._drift: Drift | None = None  # From the first sample on, until the flush.
        self._has_left = self._all_have_left = False
        self._background = Background(self.member, self._map)
        self._background.post(self._compose())  # So that the others have found this member when it has news.

    def catch_up(self) -> Orders:
        """Reads the run as it stands."""
        self.member.follower.poll(time.monotonic(), self._map, thorough=True)
        self._rounds += 1
        is_done = not self.member.follower.is_behind or self._rounds >= _CATCH_UP_ROUNDS
        orders = self._orders(is_done=is_done)._replace(drops_unsent=False)
        if is_done:
            self.member.membership.caught_up()
            self._called = self._sent_at = time.monotonic()
            self._background.start_reading()
        return orders

    def exchange(self, steps: int, sample: Any = None) -> Orders:
        """After a step, given this member's steps so far, and now and then its outbox's sample."""
        if sample is not None:
            self._drift = self._drift or Drift()
            self._drift.measure(sample, self.member.membership.others)
        background, now = self._background, time.monotonic()
        self._credit += steps - self._steps
        # The devices run a step behind, so on a link that keeps up one message may still be waiting for them.
        room = 2 if background.seconds_to_store < now - self._called else 1
        self._steps, self._called = steps, now
        window = pace.steps_per_message(self.member.run.model, self.member.membership.size, self._fewer_bytes)
        window /= self._drift.messages_per_update if self._drift else 1
        is_due = steps > self._reported and self._credit >= window
        orders = self._orders(send=is_due and background.has_read and len(background.outgoing) < room)
        if self._message:
            self._credit = (self._credit - window) % 1
        background.wake_reader()
        return orders

    def flush(self, steps: int, deadline: float) -> Orders:
        """Sends what is left in the outbox, in up to a quarter of the model's bytes."""
        model, background, self._steps = self.member.run.model, self._background, steps
        if self._to_flush is None:
            self._drift = None
            self._to_flush = (
                min(math.ceil(model.nbytes / 4 / model.payload_bytes), _MOST_FLUSHED) if steps else 0
            )
        has_room = self._wait(lambda: len(background.outgoing) < 2, deadline)
        orders = self._orders(send=has_room and self._to_flush > 0)
        self._to_flush -= bool(orders.sends)
        if not orders.sends and self._to_flush:
            time.sleep(_NAP)
        return orders._replace(is_done=not self._to_flush or time.monotonic() >= deadline)

    def await_others(self, deadline: float) -> Orders:
        """Says farewell, and reads on until all the others have too."""
        background, follower = self._background, self.member.follower
        background.stop_reading()
        self._farewell()
        is_stored = self._has_left and not background.outgoing
        has_read = background.attempt(
            "read", lambda: follower.poll(time.monotonic(), self._map, thorough=True)
        )
        is_quiet = has_read and not follower.is_behind and not follower.awaited(time.monotonic(), _PATIENCE)
        orders = self._orders()
        self._all_have_left = is_stored and is_quiet and self.member.is_whole and not background.is_writing
        if is_done := self._all_have_left or time.monotonic() >= deadline or sigterm.was_received():
            if not is_stored:
                _LOG.warning(
                    "jaxgrad: this member's last messages did not reach %s", self.member.run.store.name
                )
            elif not is_quiet:
                _LOG.warning("jaxgrad: others are still training, so this is the model as it stands now")
        elif not follower.is_behind or not has_read:
            time.sleep(_POLL)
        return orders._replace(is_done=is_done)

    def conclude(self, model: Mapping[str, Any]) -> bool:
        """Makes one model the last snapshot of all who finish together. Returns whether it is another's, to load."""
        member = self.member
        try:
            for _ in range(2 if self._all_have_left else 0):  # The first may lose to one that holds less.
                if member.write_snapshot(member.positions, model):
                    return False
                if any(
                    covers(x.positions, member.positions) for x in snapshots.read_catalog(member.run).kept[:1]
                ):
                    self.delivery = Delivery(snapshots.load_newest(member.run, self._map), [])
                    return True
        except OSError as error:
            _LOG.warning("jaxgrad: %s The members' models may differ by rounding.", error)
        return False

    def post(self, payload: Any, finite: Any) -> None:
        """Takes the payload for the message that the last orders asked for."""
        message, self._message = self._message, None
        if message:
            self._background.post(message._replace(payload=payload), finite)

    def forget_delivery(self) -> None:
        self.delivery = Delivery(None, [])

    def save(self, model: dict[str, Any]) -> None:
        """Takes the common model that the last orders asked for."""
        self._background.write_snapshot(dict(self.member.positions), model)

    def close(self, seconds: float) -> None:
        """Says farewell if the store takes it within so many seconds, and stops the threads."""
        background = self._background
        if not (self._has_left or self._message or background.error):
            self._farewell()
            self._wait(lambda: not background.outgoing, time.monotonic() + seconds)
        background.close()
        self._pool.shutdown(wait=False, cancel_futures=True)

    def _orders(self, *, send: bool = False, is_done: bool = False) -> Orders:
        member = self.member
        if self._background.error:
            raise self._background.error
        self.delivery = member.take()
        is_stale = member.membership.went_stale() and self.delivery.snapshot is None and not self._has_left
        if is_stale and self._steps:
            _LOG.warning(
                "jaxgrad: the run has moved far on, so this member drops the updates that it had not sent"
            )
        controls, sends, share, drift = self._sort_delivery(), None, 0.0, self._drift
        if send and member.is_whole and not (is_stale or self.delivery.snapshot):
            share = (
                drift.next_share(self._steps, member.step - self._reported + self._steps) if drift else 0.0
            )
            sample = drift and drift.next_sample()
            if share:
                self._message = member.compose(share=share, sample=sample)
            else:
                weights = self._next_weights()
                self._message = self._compose(gain=weights.gain, sample=sample)
                sends = (weights.gain, weights.own, self._message.number)
        control: Control | None = drift.control(controls, share) if drift else None
        return Orders(
            loads_snapshot=self.delivery.snapshot is not None,
            drops_unsent=is_stale,
            arrived=len(self.delivery.messages) - len(controls),
            sends=sends,
            saves_snapshot=bool(sends) and not self._background.is_writing and member.is_snapshot_due,
            other_steps=member.step - self._reported,
            is_done=is_done,
            controls=len(controls),
            control=control and (control.keep, control.share, control.rate, member.composed - 1),
        )

    def _sort_delivery(self) -> list[Message]:
        """Puts the others' messages for the control variate last, with their share as their gain, and returns them."""
        arrived, controls = self.delivery.messages, []
        for message in arrived:
            if self._drift and message.member != self.member.name:
                self._drift.heard(message)
                controls += [message._replace(gain=message.share)] if message.share else []
        self.delivery = self.delivery._replace(messages=[x for x in arrived if not x.share] + controls)
        return controls

    def _next_weights(self) -> gain.Weights:
        """What is flushed keeps the weights under which it was made, though the others leave meanwhile."""
        if self._to_flush is None or self._weights is None:
            membership = self.member.membership
            lateness = max(membership.lateness, self._steps - self._reported - 1)
            self._lateness = gain.remembered_lateness(self._lateness, lateness)
            self._weights = gain.weights(membership.size, self._lateness)
        return self._weights

    def _compose(self, **fields: Any) -> Message:
        steps, now = self._steps - self._reported, time.monotonic()
        if steps and self._to_flush is None:
            speed = steps / max(now - self._sent_at, 1e-6)
            self._speed = 1 / (0.9 / self._speed + 0.1 / speed) if self._speed else speed
        self._reported, self._sent_at = self._steps, now
        report = {
            **self._about,
            **self.member.run.store.traffic,
            "steps": self._steps,
            "steps_per_second": float(f"{self._speed:.3g}"),
            "lateness": round(self._lateness, 1),
        }
        return self.member.compose(steps=steps, report=report, **fields)

    def _farewell(self) -> None:
        if not self._has_left and self.member.is_whole:
            self._has_left = True
            self._background.post(self._compose(is_last=True))

    def _wait(self, condition: Callable[[], bool], deadline: float) -> bool:
        while not condition() and not self._background.error and time.monotonic() < deadline:
            time.sleep(_NAP)
        return condition()

    @property
    def seed(self) -> int:
        return messages.sender_word(self.member.name)
