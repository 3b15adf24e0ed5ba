"""The first pass over a leaf: its update joins its residual."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgrad._dtypes import is_numeric
from jaxgrad._kernels import platforms
from jaxgrad._kernels.fences import stored
from jaxgrad._kernels.magnitudes import all_finite
from jaxgrad._kernels.varying import vary_like

# Up to this many entries, a CPU's second read comes from the cache, and is cheaper than a branch.
_CACHED = 2**22
_SAMPLE = 2**14  # The entries that a norm is estimated from. A GPU sums so many in one kernel.


class Mix(NamedTuple):
    """The total is `gain · update + decay · residual`, where None stands for 1, or the residual if not `active`."""

    gain: Any
    decay: Any
    active: Any


class Intake(NamedTuple):
    """A leaf that is ready for its codec."""

    total: Any  # What is to be compressed. It saturates at the largest float.
    finite: Any  # Whether the update was. If not, the total is the residual as it was.
    square: Any  # The update's squared norm. An accelerator estimates that of a draft.


def _scaled(update: Array, mix: Mix, dtype: Any) -> Array:
    x = update.astype(dtype)
    return x if mix.gain is None else jnp.where(mix.gain == 0, 0, x * mix.gain.astype(dtype))


def _total(x: Array, residual: Array | None, mix: Mix, finite: Any) -> Array:
    if residual is None:
        return x
    residual, largest = residual.astype(x.dtype), jnp.finfo(x.dtype).max
    added = x + (residual if mix.decay is None else residual * mix.decay).astype(x.dtype)
    return jnp.where(finite & mix.active, lax.clamp(-largest, added, largest), residual)


def estimated_square(x: Array) -> Array:
    """From an even grid of entries. Its steps divide the axes, so that no entry of a sharded array has to move."""
    steps, left = [1] * x.ndim, _SAMPLE
    for done, axis in enumerate(np.argsort(x.shape)):
        size = x.shape[axis]
        most = min(size, max(int(left ** (1 / (x.ndim - done))), 1))
        count = next(n for n in range(most, 0, -1) if size % n == 0)
        steps[axis] = size // count if 8 * count > most else 1
        left = max(left * steps[axis] // size, 1)
    blocks = x.reshape([n for size, step in zip(x.shape, steps, strict=True) for n in (size // step, step)])
    sample = blocks[(slice(None), 0) * x.ndim]
    return jnp.sum(sample * sample) * (x.size / sample.size)


@functools.partial(jax.jit, static_argnames="dtype")
def take_in(update: Array, draft: Array | None, residual: Array | None, mix: Mix, dtype: np.dtype) -> Intake:
    """Adds an update to its residual.

    A codec that notices NaN by itself passes a `draft`: the update, or an equal array. An accelerator then stores
    nothing yet and checks nothing. It leaves a NaN in the total wherever the draft is not finite, and `final_total`
    does the rest after the exchange.
    """

    def reference() -> Intake:
        x = _scaled(update, mix, dtype)
        finite = all_finite(x)
        return Intake(_total(x, residual, mix, finite), finite, jnp.sum(x * x))

    def unchecked(x: Array) -> Intake:
        total = jnp.where(jnp.isfinite(x), _total(x, residual, mix, True), jnp.nan)
        return Intake(total, vary_like(jnp.array(True), x), estimated_square(x))

    def in_place() -> Intake:
        """The total replaces the residual at once. On a CPU, a second buffer costs more than all the rest."""
        x = _scaled(stored(update), mix, dtype)
        is_sharded = platforms.may_be_sharded(x)
        square = jnp.sum(x * x) if is_sharded else lax.dot(x.ravel(), x.ravel())
        if x.size <= _CACHED or is_sharded:
            finite = all_finite(x)
        else:  # The norm settles it and saves a pass, unless huge values made it overflow.
            finite = lax.cond(jnp.isfinite(square), lambda: jnp.isfinite(square), lambda: all_finite(x))
        return Intake(stored(_total(x, stored(residual), mix, finite)), finite, square)

    return platforms.choose(
        cpu=in_place,
        accelerator=reference if draft is None else lambda: unchecked(_scaled(draft, mix, dtype)),
    )


def final_total(total: Array, update: Array, residual: Array, finite: Array, mix: Mix) -> Array:
    """The total that `take_in` gives without a draft, from the one it gave with one and whether that was finite."""

    def again() -> Array:
        # Selecting first keeps XLA from seeing the draft's sum in this one, and storing it.
        counts, x = finite & mix.active, _scaled(update, mix, total.dtype)
        decay = mix.decay if mix.decay is None else jnp.where(counts, mix.decay, 1)
        return _total(jnp.where(counts, x, 0), residual, Mix(None, decay, True), True)

    return platforms.choose(cpu=lambda: total, accelerator=again)


def drafted(tree: Any) -> Any:
    """The same arrays, to compute a draft from. An accelerator shares none of that work with the update itself.

    So the draft is read only by the codec, and the update, with all that it changes, by the one pass after the
    exchange.
    """
    return jax.tree.map(lambda x: lax.optimization_barrier(x) if is_numeric(x) else x, tree)


def put_back(residual: Array) -> Array:
    """The new residual, written where the total was."""
    return stored(residual)
