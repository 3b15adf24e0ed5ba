"""A member's steps, without waiting for the step that is running."""

import jax
import jax.numpy as jnp
import numpy as np


class StepCounter:
    """Reads the outbox's count one call late, and assumes that the last call added what the one before did.

    That also keeps the host from queueing more than one step, behind which messages would wait.
    """

    def __init__(self, count: jax.Array) -> None:
        self._pending = self._copy(count)
        self.start = self._known = self._read(self._pending)
        self.steps, self._is_first = 0, True

    def estimate(self, count: jax.Array) -> int:
        """The steps since the start. It never falls."""
        earlier, self._pending = self._pending, self._copy(count)
        if self._is_first:
            self._is_first, self._known = False, 2 * self.start - self._read(self._pending)
        known = self._read(earlier)
        self.steps, self._known = max(self.steps, 2 * known - self._known - self.start), known
        return self.steps

    def exact(self, count: jax.Array) -> int:
        """As `estimate`, but it waits for the devices."""
        self.steps = max(self.steps, self._read(self._copy(count)) - self.start)
        return self.steps

    @staticmethod
    def _copy(count: jax.Array) -> jax.Array:
        """The next step may donate the count."""
        with jax.set_mesh(None):  # pyright: ignore[reportArgumentType]
            return jnp.copy(count.addressable_data(0))

    @staticmethod
    def _read(count: jax.Array) -> int:
        return int(np.asarray(count).max())
