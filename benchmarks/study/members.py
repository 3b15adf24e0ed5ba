"""Islands without a store or a clock: the library's own messages and decisions, each delivered a fixed time late."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import optax

from benchmarks.study.task import take
from benchmarks.study.training import schedule
from jaxgrad._islands import codecs, gain, messages, pace, updates
from jaxgrad._islands.coder import Encoded
from jaxgrad._islands.drift import Drift
from jaxgrad._islands.membership import Membership
from jaxgrad._islands.messages import Message
from jaxgrad._islands.model import describe_model

_FINE = 1024  # The study's schedule for so many steps is stretched over the run.
_ROWS = 4
_FLUSHED = 64


@dataclasses.dataclass
class _Member:
    name: str
    params: Any
    state: Any
    membership: Membership = dataclasses.field(default_factory=Membership)
    drift: Drift = dataclasses.field(default_factory=Drift)
    inbox: collections.deque[tuple[int, Message]] = dataclasses.field(default_factory=collections.deque)
    weights: Any = None
    steps: int = 0
    reported: int = 0
    other_steps: int = 0
    sent: int = 0
    credit: float = 0.0
    lateness: float = 0.0


class Simulation:
    """One model's programs, which compile once for any rate, lateness and number of members.

    Args:
        make: Makes the outbox from a schedule.
        loss: Of the parameters and a batch.
        params: For their shapes.
    """

    def __init__(self, make: Callable[[Any], Any], loss: Callable[[Any, Any], Any], params: Any) -> None:
        rules, self._structure = codecs.rules_for_islands("auto"), jax.tree.structure(params)
        flat = self._flat(params)
        self.model, coder = describe_model(flat, dict(zip(flat, rules.for_leaves(flat), strict=True)))
        self._init, self._codec_state = make(1.0).init, coder.init()

        @functools.partial(jax.jit, donate_argnums=(0, 1))
        def step(params: Any, state: Any, batch: Any, other_steps: Any, rate: Any, steps: Any) -> Any:
            state = state._replace(other_steps=other_steps)
            tx = make(lambda count: schedule(rate, _FINE)(count * (_FINE / steps)))
            out, state = tx.update(jax.grad(loss)(params, batch), state, params)
            return optax.apply_updates(params, out), state

        def jit(fn: Callable[..., Any]) -> Any:
            return jax.jit(functools.partial(fn, coder))

        self._step = step
        self._send, self._receive, self._control = map(
            jit, (updates.send, updates.receive, updates.exchange_control)
        )

    def _flat(self, tree: Any) -> dict[str, Any]:
        return {f"{i:04d}": x for i, x in enumerate(jax.tree.leaves(tree))}

    def train(
        self, params: Any, batches: Any, rate: float, speeds: Sequence[float], late: int, gap: int = 0
    ) -> Any:
        """The common model at the end.

        Args:
            params: The start.
            batches: With axes for the step and the member. They are taken in turn, so at equal speeds each member
                gets its own.
            rate: The schedule's peak.
            speeds: For each member, the part of the ticks at which it takes a step.
            late: The ticks after which a message arrives. At 0 it is there for the next step.
            gap: The fewest steps between two messages of a member, as when storing one takes that long.
        """
        steps = len(jax.tree.leaves(batches)[0]) * len(speeds)
        copy = functools.partial(jax.tree.map, jax.numpy.array)
        team = [_Member(f"{i:016x}", copy(params), self._init(params)) for i in range(len(speeds))]
        for member in team:
            self._post(team, member, 0, Message(member.name, 0))
        done = tick = 0
        while done < steps:
            stepping = [i for i, speed in enumerate(speeds) if (tick * speed) % 1 < speed][: steps - done]
            for i in stepping:
                member = team[i]
                self._read(member, tick)
                given = (
                    take(batches, divmod(done, len(speeds))),
                    np.int32(member.other_steps),
                    np.float32(rate),
                    np.int32(steps),
                )
                member.params, member.state = self._step(member.params, member.state, *given)
                member.steps, member.credit, done = member.steps + 1, member.credit + 1, done + 1
                window = pace.steps_per_message(self.model, member.membership.size, 100)
                window = max(window / member.drift.messages_per_update, gap)
                if member.credit >= window:
                    member.credit = (member.credit - window) % 1
                    self._post(team, member, tick + late + 1, self._compose(member))
            tick += 1
        for member in team * _FLUSHED:
            self._post(team, member, tick, self._take_update(member))
        self._read(team[0], tick + late + 1)
        return updates.common_model(team[0].params, team[0].state)

    def _post(self, team: list[_Member], sender: _Member, due: int, message: Message) -> None:
        sender.sent += 1
        sender.membership.sent()
        for member in team:
            if member is not sender:
                member.inbox.append((due, message._replace(run_step=sender.reported + sender.other_steps)))

    def _compose(self, member: _Member) -> Message:
        if member.state.sample is not None:
            member.drift.measure(np.asarray(member.state.sample)[1], member.membership.others)
        if share := member.drift.next_share(member.steps, member.steps + member.other_steps):
            message = Message(
                member.name, member.sent, self._exchange_control(member, [], share), share=share
            )
        else:
            lateness = max(member.membership.lateness, member.steps - member.reported - 1)
            member.lateness = gain.remembered_lateness(member.lateness, lateness)
            member.weights = gain.weights(member.membership.size, member.lateness)
            self._exchange_control(member, [], 0.0)
            message = self._take_update(member)
        return message._replace(sample=member.drift.next_sample())

    def _take_update(self, member: _Member) -> Message:
        own = jax.tree.map(np.float32, member.weights)
        sent = self._send(member.params, member.state._replace(inner=None), self._codec_state, own, 0, 0)
        member.params, member.state = sent.params, sent.state._replace(inner=member.state.inner)
        steps, member.reported = member.steps - member.reported, member.steps
        return Message(
            member.name, member.sent, jax.device_get(sent.message.payload), member.weights.gain, steps
        )

    def _exchange_control(self, member: _Member, arrived: list[Message], share: float) -> Any:
        if (control := member.drift.control(arrived, share)) is None:
            return None
        rows = self._stack([message._replace(gain=message.share) for message in arrived])
        given = rows, jax.tree.map(np.float32, control), self._codec_state, 0, 0
        state, _, message = self._control(member.state._replace(inner=None), *given)
        member.state = state._replace(inner=member.state.inner)
        return jax.device_get(message.payload)

    def _read(self, member: _Member, tick: int) -> None:
        arrived = []
        while member.inbox and member.inbox[0][0] <= tick:
            arrived.append(message := member.inbox.popleft()[1])
            member.other_steps += message.steps
            member.membership.heard(message, member.reported + member.other_steps)
            member.drift.heard(message)
        moves, controls = ([x for x in arrived if getattr(x, field)] for field in ("gain", "share"))
        for first in range(0, len(moves), _ROWS):
            rows = self._stack(moves[first : first + _ROWS])
            member.params, _ = self._receive(member.params, member.state._replace(inner=None), rows)
        for first in range(0, len(controls), _ROWS):
            self._exchange_control(member, controls[first : first + _ROWS], 0.0)

    def _stack(self, arrived: list[Message]) -> Encoded:
        return Encoded(*messages.stack(self.model.payload, arrived, _ROWS))
