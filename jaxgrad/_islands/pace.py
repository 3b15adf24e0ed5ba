"""How often messages and snapshots are worth their bytes."""

from jaxgrad._islands.model import ModelSpec

_OVERHEAD = 1.1  # For headers, and for the snapshots that a member loads when it joins and finishes.
_LOG_OVER_SNAPSHOT = (
    2  # So snapshots add half to what members upload, and a newcomer reads three models at most.
)
_ROUNDS = 16  # The messages of each member between two snapshots, at least.


def steps_per_message(model: ModelSpec, members: int, fewer_bytes: float) -> float:
    """The fewest at which each direction carries `fewer_bytes` times less than in a dense ring all-reduce."""
    members = max(members, 2)
    dense = 2 * (members - 1) / members * model.nbytes
    copies = max(members - 1, 1 + 1 / _LOG_OVER_SNAPSHOT)  # Downloaded, and uploaded.
    return fewer_bytes * copies * _OVERHEAD * model.payload_bytes / dense


def messages_per_snapshot(model: ModelSpec, members: int) -> int:
    return max(_LOG_OVER_SNAPSHOT * model.nbytes // model.payload_bytes, _ROUNDS * members)
