"""The first pass over a leaf: its update joins its residual."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgrad._kernels import platforms
from jaxgrad._kernels.magnitudes import all_finite

# Up to this many entries, a second read comes from the cache. A branch would take longer to compile, and would
# keep the update in memory for longer.
_CACHED = 2**22


class Intake(NamedTuple):
    """A leaf that is ready for its codec."""

    total: Array  # What is to be compressed.
    finite: Array  # Whether the update was. If not, the total is the residual as it was.
    square: Array  # The update's squared norm.


@functools.partial(jax.jit, static_argnames="dtype")
def take_in(
    update: Array, residual: Array | None, gain: Any, decay: Any, active: Any, dtype: np.dtype
) -> Intake:
    """Computes `gain · update + decay · residual`, where None stands for 1.

    The total replaces the residual at once, before anything is known of the other workers. Holding both until the
    exchange would take a second copy of the model, and on CPU more time than all the rest of the compression.
    """
    x = update.astype(dtype)
    if gain is not None:
        x = jnp.where(gain == 0, 0, x * gain.astype(dtype))
    square = lax.dot(x, x)
    if x.size <= _CACHED:
        finite = all_finite(x)
    else:  # The norm settles it and saves a pass, unless huge values made it overflow.
        finite = platforms.choose(
            cpu=lambda: lax.cond(jnp.isfinite(square), lambda: jnp.isfinite(square), lambda: all_finite(x)),
            accelerator=lambda: all_finite(x),
        )
    if residual is None:
        return Intake(x, finite, square)
    residual = residual.astype(dtype)
    largest = jnp.finfo(dtype).max
    total = lax.clamp(-largest, x + (residual if decay is None else residual * decay).astype(dtype), largest)
    return Intake(lax.select(finite & active, total, residual), finite, square)
