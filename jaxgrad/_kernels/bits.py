"""Small unsigned integers packed into 32-bit words, and the positions of the set bits in such words."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgrad._kernels import platforms
from jaxgrad._kernels.magnitudes import pad_to_multiple
from jaxgrad._kernels.varying import vary_like

WORD = 32
_SPARSE = 8  # Words for each set bit, above which it pays to skip the empty ones.


def word_count(count: int, width: int = 1) -> int:
    """The words that `count` values of `width` bits fill."""
    return -(-count * width // WORD)


def _shifts(width: int) -> Array:
    return jnp.arange(WORD // width, dtype=jnp.uint32) * np.uint32(width)


def pack(values: Array, width: int = 1) -> Array:
    """Packs a vector of values below `2**width`, the first in the lowest bits. `width` must divide 32."""
    per_word = WORD // width
    rows = pad_to_multiple(values, per_word).reshape(-1, per_word)
    if values.dtype == bool:
        fields = jnp.where(rows, np.uint32(1) << _shifts(width), np.uint32(0))
    else:
        fields = rows.astype(jnp.uint32) << _shifts(width)
    return jnp.bitwise_or.reduce(fields, axis=1)


def unpack(words: Array, count: int, width: int = 1) -> Array:
    """The first `count` values that `pack` put into `words`, as uint32."""
    fields = (words[:, None] >> _shifts(width)) & np.uint32(2**width - 1)
    return fields.reshape(-1)[:count]


def _total(counts: Array) -> Array:
    # On CPU, XLA compiles a long sum as a chain of kernels, unless it has two results.
    zeros = (np.zeros((), counts.dtype),) * 2
    return lax.max(*lax.reduce((counts, counts), zeros, lambda a, b: (a[0] + b[0], a[1] + b[1]), (0,)))


def count_set(words: Array) -> Array:
    """How many bits are set."""
    return _total(lax.population_count(words))


def count_below(indices: Array, size: int) -> Array:
    """How many of the slots that `set_positions` fills with `size` are in use."""
    return _total((indices < size).astype(jnp.int32))


def take(x: Array, indices: Array) -> Array:
    """`x[indices]`, where an index past the end reads the last entry."""
    return x.at[indices].get(mode="clip", wrap_negative_indices=False)


def _positions_in_turn(words: Array, capacity: int) -> tuple[Array, Array]:
    """Two loops without branches, each so small that XLA on CPU turns it into one tight kernel."""
    zero = vary_like(np.uint32(0), words)

    def word_at(index: Array) -> Array:
        return lax.dynamic_index_in_dim(words, index, keepdims=False, allow_negative_indices=False)

    # Each word writes its number, from 1, at the slot of its first set bit. The next overwrites an empty one's.
    def mark(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        slot, marks = carry
        number = jnp.asarray(index + 1, jnp.uint32)
        marks = lax.dynamic_update_index_in_dim(marks, number, slot, 0, allow_negative_indices=False)
        return slot + lax.population_count(word_at(index)), marks

    def emit(carry: tuple[Array, Array], number: Array) -> tuple[tuple[Array, Array], Array]:
        home = jnp.maximum(carry[0], number)
        word = jnp.where(number > 0, word_at(home - 1), carry[1])
        lowest = lax.population_count(~word & (word - 1))
        return (home, word & (word - 1)), (home - 1) * WORD + lowest

    count, marks = lax.fori_loop(0, words.size, mark, (zero, jnp.full(capacity + 1, zero)))
    return lax.scan(emit, (zero, zero), marks[:capacity])[1], count


def _last_that(holds: Callable[[Array], Array], end: int, zeros: Array) -> Array:
    """The last number below `end` for which `holds`, or 0. The steps are traced once, and run as one kernel."""
    steps = np.uint32(1) << np.arange((end - 1).bit_length(), dtype=np.uint32)[::-1]

    def one(found: Array, step: Array) -> tuple[Array, None]:
        return lax.select(holds(found + step), found + step, found), None

    return lax.scan(one, zeros, jnp.asarray(steps), unroll=True)[0] if steps.size else zeros


def _positions_at_once(words: Array, capacity: int) -> tuple[Array, Array]:
    """Every slot finds its word, and then its bit, by binary search."""
    slots = jnp.arange(capacity, dtype=jnp.uint32)
    ends = jnp.cumsum(lax.population_count(words), dtype=jnp.uint32)
    zeros = vary_like(jnp.zeros_like(slots), words)
    home = _last_that(lambda index: take(ends, index - 1) <= slots, words.size, zeros)
    word, at_or_above = take(words, home), take(ends, home) - slots
    bit = _last_that(lambda bit: lax.population_count(word >> bit) >= at_or_above, WORD, zeros)
    return home * WORD + bit, ends[-1]


@functools.partial(jax.jit, static_argnums=(1, 2))
def set_positions(words: Array, capacity: int, fill: int) -> Array:
    """The positions of the first `capacity` set bits in rising order, then `fill` if there are fewer.

    This is `jnp.nonzero` with work in proportion to the words and the result, and not to the bits.
    """
    if words.size > _SPARSE * capacity:
        # Nearly all words are empty, and the same search one level up finds the others.
        homes = set_positions(pack(words != 0), capacity, words.size)
        occupied = jnp.where(homes < words.size, take(words, homes), 0)
        found = set_positions(occupied, capacity, -1)
        return jnp.where(found >= 0, take(homes, found // WORD) * WORD + found % WORD, fill)
    # Batched, the loops would no longer be small, and thirty times slower.
    in_turn = jax.custom_batching.sequential_vmap(functools.partial(_positions_in_turn, capacity=capacity))
    positions, count = platforms.choose(
        cpu=lambda: in_turn(words), accelerator=lambda: _positions_at_once(words, capacity)
    )
    return jnp.where(jnp.arange(capacity, dtype=jnp.uint32) < count, positions.astype(jnp.int32), fill)
