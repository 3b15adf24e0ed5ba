"""Elias-Fano coding of `k` rising indices in `[0, size]`: about `2 + log2(size / k)` bits each, at a fixed size.

Each index keeps its low bits as they are. Its high part `h`, for the `j`-th index, sets bit `h + j` of a map.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgrad._kernels import bits

_MOST_BITS = 2**31 - 1  # Positions are int32.


def _map_words(k: int, size: int, low_width: int) -> int:
    return bits.word_count(k + (size >> low_width)) if size >> low_width else 0


def _bits_at(k: int, size: int, low_width: int) -> int:
    return k * low_width + bits.WORD * _map_words(k, size, low_width)


def best_low_width(k: int, size: int) -> int:
    """The split that gives the shortest code. For a few indices all bits are low, and there is no map."""
    return min(range(size.bit_length() + 1), key=lambda width: _bits_at(k, size, width))


def coded_bits(k: int, size: int) -> int:
    """The size of the code."""
    return _bits_at(k, size, best_low_width(k, size))


def encode(indices: Array, size: int) -> tuple[Array, Array]:
    """The low bits of each index, and the map's words."""
    k = indices.size
    width = best_low_width(k, size)
    unsigned = indices.astype(jnp.uint32)
    position = (unsigned >> width) + jnp.arange(k, dtype=jnp.uint32)
    words = jnp.zeros(_map_words(k, size, width), jnp.uint32)
    if words.size:
        words = words.at[position >> 5].add(np.uint32(1) << (position & 31), indices_are_sorted=True)
    return unsigned & np.uint32(2**width - 1), words


def decode(low: Array, words: Array, size: int) -> Array:
    """The indices that `encode` was given. Codes may be stacked along leading axes."""
    k, map_bits = low.shape[-1], bits.WORD * words.shape[-1]
    if not map_bits:
        return low.astype(jnp.int32)
    if words.ndim > 1 and bits.WORD * words.size > _MOST_BITS:
        return jax.vmap(lambda low, words: decode(low, words, size))(low, words)
    # Every map has exactly `k` bits set, so one search serves all of them, end to end.
    positions = bits.set_positions(words.reshape(-1), low.size, 0).reshape(-1, k)
    rows, columns = (lax.broadcasted_iota(np.int32, positions.shape, axis) for axis in (0, 1))
    high = (positions - rows * map_bits - columns).reshape(low.shape)
    return (high << best_low_width(k, size)) | low.astype(jnp.int32)
