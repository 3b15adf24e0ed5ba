"""Random bits from a counter hash: a few integer operations that fuse into their consumer.

Threefry costs eight times more than the rounding it would drive. Nothing here is fit for cryptography.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

_GOLDEN = np.uint32(0x9E3779B9)


def _mix(x: Array) -> Array:
    """The 32-bit finalizer of MurmurHash3 (Austin Appleby, public domain)."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def stream(*numbers: ArrayLike) -> Array:
    """One uint32 that names the random stream of these integers, taken in order."""
    state = jnp.zeros((), jnp.uint32)
    for number in numbers:
        word = np.uint32(number % 2**32) if isinstance(number, int) else jnp.asarray(number)
        state = _mix(state + _GOLDEN + word.astype(jnp.uint32))
    return state


def random_bits(stream: Array, *shape: int) -> Array:
    """The first uint32 values of a stream, laid out in a shape."""
    index = lax.broadcasted_iota(np.uint32, shape, 0)
    for axis in range(1, len(shape)):
        index = index * np.uint32(shape[axis]) + lax.broadcasted_iota(np.uint32, shape, axis)
    return _mix(index * _GOLDEN + stream)


def uniform(stream: Array, *shape: int) -> Array:
    """float32 values in [0, 1)."""
    return (random_bits(stream, *shape) >> 8).astype(jnp.int32).astype(jnp.float32) * 2.0**-24


def distinct(stream: Array, k: int, size: int) -> Array:
    """`k` distinct indices below `size`, each with probability `k / size`, in O(k) work.

    One is drawn from each of `k` runs of entries. The runs cannot all be equally long, so they start at a random
    offset and wrap around.
    """
    draws = random_bits(stream, k + 1)
    length, longer = (np.uint32(n) for n in divmod(size, k))
    run = jnp.arange(k, dtype=jnp.uint32)
    index = run * length + jnp.minimum(run, longer) + draws[:k] % (length + (run < longer))
    return ((index + draws[k] % np.uint32(size)) % np.uint32(size)).astype(jnp.int32)
