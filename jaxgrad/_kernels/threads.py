"""Letting a collective wait for the link while a CPU computes. The reference is the identity."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jaxgrad._kernels.fences import later, mark

T = TypeVar("T")

# XLA hands part of a loop's body to another thread only if it has this many operations, on arrays of this size.
_WIDTH, _ENTRIES = 12, 256
_TURNS = 32  # The other thread may be done before this one looks, so one turn would not always do.


def _detour(start: Array) -> Array:
    """A number that takes a wide loop to compute, and that XLA cannot know."""

    def turn(carry: Any) -> Any:
        return carry[0] - 1, [lax.neg(x) for x in carry[1]]

    first = np.int32(_TURNS) + (start > np.inf), [jnp.ones(_ENTRIES + i, start.dtype) for i in range(_WIDTH)]
    return sum((x[0] for x in lax.while_loop(lambda carry: carry[0] > 0, turn, first)[1]), start)


_hop = Primitive("hop")
_hop.def_impl(lambda x: x)
_hop.def_abstract_eval(lambda x: x)
batching.primitive_batchers[_hop] = lambda arrays, axes: (arrays[0], axes[0])
mlir.register_lowering(_hop, lambda context, x: [x])
mlir.register_lowering(_hop, mlir.lower_fun(_detour, multiple_results=False), platform="cpu")


def aside(message: T) -> T:
    """The arrays, but between the CPUs of several processes on a thread that has nothing else to do.

    A collective there blocks its thread, and with it every operation in that thread's queue. What follows a loop that
    ran on several threads starts with an empty queue.
    """
    if jax.process_count() == 1:
        return message
    return later(message, _hop.bind(lax.stop_gradient(mark(message))))
