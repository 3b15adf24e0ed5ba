"""Which messages a sum holds."""

from collections.abc import Mapping
from typing import NamedTuple

from jaxgrad._islands.messages import Message


class Position(NamedTuple):
    """How far one member's log has been read."""

    messages: int = 0
    steps: int = 0
    has_left: bool = False

    def after(self, message: Message) -> "Position":
        return Position(self.messages + 1, self.steps + message.steps, message.is_last)


START = Position()
Positions = Mapping[str, Position]


def covers(later: Positions, earlier: Positions) -> bool:
    """Whether one sum holds every message of another."""
    return all(later.get(member, START).messages >= each.messages for member, each in earlier.items())


def total(positions: Positions) -> Position:
    """The messages and the steps of all members together."""
    return Position(sum(x.messages for x in positions.values()), sum(x.steps for x in positions.values()))
