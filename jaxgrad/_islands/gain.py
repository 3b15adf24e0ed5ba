"""How much a member's updates count: in the common model, and in its own parameters until they are sent."""

import math
from typing import NamedTuple

_ON_TIME = 16  # Up to so many steps late, the members' updates are mostly independent noise.
_AVERAGED = 128  # From here on each member has made the same progress by itself, and it must count once.
# What was added to the unsent buffer leaves it over many messages, so a spell of lateness counts for as many.
_MEMORY = 0.98


class Weights(NamedTuple):
    """The factors of a member's updates."""

    gain: float  # In the common model.
    own: float  # In its own parameters, while they are unsent.


def weights(members: int, lateness: float) -> Weights:
    """For a number of live members whose updates reach each other `lateness` steps after they were made.

    The gain is `1 / sqrt(members)` while they are about on time, and falls to the plain average.
    """
    late = math.log(min(max(lateness, _ON_TIME), _AVERAGED) / _ON_TIME, _AVERAGED / _ON_TIME)
    return Weights(gain=members ** (-(1 + late) / 2), own=1.0)


def remembered_lateness(before: float, now: float) -> float:
    """The lateness to give `weights` for this message, from that for the last one and what was just measured."""
    return max(now, _MEMORY * before)
