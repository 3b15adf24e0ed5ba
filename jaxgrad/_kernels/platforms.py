"""The one place where an algorithm is chosen by platform."""

from collections.abc import Callable
from typing import TypeVar

import jax
from jax import Array, lax

T = TypeVar("T")


def may_be_sharded(x: Array) -> bool:
    """Whether the compiler may have spread `x` over several devices."""
    mesh = jax.typeof(x).sharding.mesh
    return any(size > 1 for name, size in mesh.shape.items() if name not in mesh.manual_axes)


def choose(*, cpu: Callable[[], T], accelerator: Callable[[], T], on: Array | None = None) -> T:
    """Runs one of two functions that give the same result. Only that one is compiled.

    The CPU's may flatten the array that it works `on`, and so would gather a sharded one. That gets the other.
    """
    if on is not None and may_be_sharded(on):
        return accelerator()
    return lax.platform_dependent(cpu=cpu, default=accelerator)
