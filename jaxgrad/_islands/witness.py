"""Noticing that something besides the outbox moves the parameters, which the other members would never learn."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgrad._islands.names import Replica

_ENTRIES = 64
_CHECKED = (1, 2, 4, 8, 16, 32, 64, 128)  # Steps. A schedule may keep the first ones at zero.


class Witness:
    """Compares a few entries of the common model across a step, which must leave it as it was.

    Each process looks at its own shard of one leaf. A narrow leaf follows its float32 copy anyway, and needs none.
    """

    def __init__(self, replica: Replica) -> None:
        master = replica.state.master or {}
        wide = [name for name, x in replica.params.items() if master.get(name) is None and x.size]
        self.name = max(wide, key=lambda name: replica.params[name].size, default=None)
        self._calls, self._before = 0, None
        self.after_exchange(replica)

    @property
    def is_due(self) -> bool:
        """Whether to ask `was_moved` before this exchange."""
        return self._calls in _CHECKED

    def was_moved(self, replica: Replica) -> bool:
        before, self._before = self._before, None
        if before is None or (now := self._sample(replica)) is None or now[0] != before[0]:
            return False
        (params, offset), (old_params, old_offset) = now[1], before[1]
        moved, own = params - old_params, offset - old_offset
        rounding = 1e-4 * (np.abs(params) + np.abs(offset))
        return bool(np.any(np.abs(moved - own) > rounding + 0.01 * np.abs(own) + 1e-30))

    def after_exchange(self, replica: Replica) -> None:
        self._calls += 1
        if self.is_due:
            self._before = self._sample(replica)

    def _sample(self, replica: Replica) -> tuple[Any, tuple[np.ndarray, np.ndarray]] | None:
        if self.name is None:
            return None
        params, unsent = (
            tree[self.name].addressable_shards[0] for tree in (replica.params, replica.state.unsent)
        )
        if params.index != unsent.index:
            return None
        with jax.set_mesh(None):  # pyright: ignore[reportArgumentType]
            first, second = (np.array(_some(shard.data)) for shard in (params, unsent))
        return params.index, (first, np.array(replica.state.own_weight.addressable_data(0)).max() * second)


@jax.jit
def _some(x: jax.Array) -> jax.Array:
    return jnp.ravel(x)[:: max(x.size // _ENTRIES, 1) | 1]
