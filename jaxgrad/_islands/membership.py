"""Who is training, and how late their messages are. It counts in messages, so an outage makes nobody seem dead."""

import dataclasses
import statistics

from jaxgrad._islands.messages import Message

# A member counts as live for so many of our own messages after its last one, or for four of its usual gaps.
_PATIENCE = 64
# If each of the others sends so many messages while we send none, the model has moved on from what we have not sent.
_STALE = 128


@dataclasses.dataclass
class _Peer:
    heard: int  # Our own messages until then.
    gap: int = 0
    lateness: float = 0.0
    has_left: bool = False


class Membership:
    """One member's view of the others. One that has left counts for as long as one that has died."""

    def __init__(self) -> None:
        self._peers: dict[str, _Peer] = {}
        self._sent = self._heard_since_sending = 0

    @property
    def others(self) -> list[str]:
        return list(self._peers)

    @property
    def size(self) -> int:
        """The live members, with this one."""
        return len(self._peers) + 1

    @property
    def lateness(self) -> float:
        """The steps that each member takes between making an update and the others' applying it."""
        return statistics.median_low([peer.lateness for peer in self._peers.values()] or [0.0])

    def heard(self, message: Message, run_step: int) -> None:
        """Notes another member's message, given the run's step once it is counted."""
        peer = self._peers.setdefault(message.member, _Peer(self._sent))
        peer.gap, peer.heard, peer.has_left = (
            max(self._sent - peer.heard, peer.gap // 2),
            self._sent,
            message.is_last,
        )
        if message.payload and not message.share:
            peer.lateness = max(run_step - message.run_step, 0) / self.size + max(message.steps - 1, 0)
        self._heard_since_sending += 1

    def sent(self) -> None:
        """Notes a message of this member's."""
        self._sent, self._heard_since_sending = self._sent + 1, 0
        self._peers = {
            member: peer
            for member, peer in self._peers.items()
            if self._sent - peer.heard <= max(_PATIENCE, 4 * peer.gap)
        }

    def went_stale(self) -> bool:
        """Whether to drop what is unsent. It then counts anew."""
        if is_stale := self._heard_since_sending > _STALE * max(len(self._peers), 1):
            self._heard_since_sending = 0
        return is_stale

    def caught_up(self) -> None:
        """Forgets what a newcomer read of the time before it came, but for who may still be there."""
        self._peers = {member: _Peer(self._sent) for member, peer in self._peers.items() if not peer.has_left}
        self._heard_since_sending = 0
