"""Finding a cut that a given number of entries pass.

Entries are ordered by falling magnitude, then by rising index. That order has no ties, so some cut passes any
number of entries, whatever the data. Zeros never pass: a search that runs out of other entries ends with those.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgrad._kernels import bits, marks
from jaxgrad._kernels.varying import vary_like

# Interpolation needs about eight rounds on smooth data but promises nothing. Bisection takes over after these
# rounds, which bounds the loop by this number, plus the bits of a key, plus the bits of an index.
_INTERPOLATED_ROUNDS = 16


class Cut(NamedTuple):
    """Passes the keys above `key`, and those equal to it at an index below `ties`."""

    key: Array
    ties: Array


class _Search(NamedTuple):
    """A search between two rounds. Too many entries reach the key `low`, and too few reach `high`."""

    size: Array
    fewest: Array
    most: Array
    least_now: Array  # The fewest that end the search in the next round.
    rounds: Array
    done: Array
    key: Array  # With `ties`, the cut to try next.
    ties: Array
    low: Array
    low_count: Array
    high: Array
    high_count: Array
    few_ties: Array  # Once `low` and `high` meet, the search goes on between these two.
    many_ties: Array


def _next_key(s: _Search) -> Array:
    """A key inside the bracket. Keys go as log(magnitude), and a tail's log(count) is near linear in that."""
    above, below, target = (jnp.log(n.astype(jnp.float32) + 0.5) for n in (s.low_count, s.high_count, s.most))
    width = s.high - s.low
    share = jnp.clip((above - target) / jnp.maximum(above - below, 1e-9), 0, 1)
    step = (share * width.astype(jnp.float32)).astype(width.dtype)
    step = jnp.where(s.rounds < _INTERPOLATED_ROUNDS, step, width // 2)
    return s.low + jnp.minimum(jnp.maximum(step, 1), width - 1)


@jax.jit
def _narrow(scalars: Array, count: Array) -> Array:
    """Takes in the count that passed the last cut, and chooses the next.

    All its numbers come in one vector. XLA then compiles one kernel for it, and reuses that for every search.
    """
    s = _Search(*scalars)
    many, few = count > s.most, count < s.least_now
    among_ties = s.high - s.low == 1
    # A cut that leaves out some ties and passes too few says nothing of its key, only of the next one up.
    lower_high = few & ~among_ties
    s = s._replace(
        least_now=s.fewest,
        rounds=s.rounds + 1,
        low=jnp.where(many, s.key, s.low),
        low_count=jnp.where(many, count, s.low_count),
        high=jnp.where(lower_high, s.key + (s.ties < s.size), s.high),
        high_count=jnp.where(lower_high, count, s.high_count),
        few_ties=jnp.where(few & among_ties, s.ties, s.few_ties),
        many_ties=jnp.where(many & among_ties, s.ties, s.many_ties),
    )
    ties = jnp.where(s.high - s.low == 1, s.few_ties + (s.many_ties - s.few_ties + 1) // 2, s.size)
    missed = many | (few & (s.key > 0))
    return jnp.stack(
        s._replace(
            done=(~missed).astype(count.dtype),
            key=jnp.where(missed, _next_key(s), s.key),
            ties=jnp.where(missed, ties, s.ties),
        )
    )


def find_cut(
    x: Array, fewest: int, most: int, guess: Cut, *, accept_fewer_at_guess: bool = False
) -> tuple[Cut, Array]:
    """A cut that between `fewest` and `most` entries pass, and those entries as a packed mask.

    Each round is one pass over the vector, and a good guess ends the search in one.

    Args:
        x: A float vector.
        fewest: At least 1, and at most the vector's size.
        most: At least `fewest`.
        guess: The first cut to try.
        accept_fewer_at_guess: Never go below `guess`, however few entries pass it.
    """
    dtype = guess.key.dtype
    key_at, ties_at, done_at = map(_Search._fields.index, ("key", "ties", "done"))
    # A window as wide as a block cannot be stepped over by taking ties a block at a time.
    roughly = min(most - fewest, x.size) >= marks.BLOCK
    mark = marks.by_block if roughly else marks.exactly

    def one_round(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        # Tied to the loop's state, or XLA would hoist the keys out of the loop and store them.
        values, scalars = lax.optimization_barrier((x, carry[0]))
        words = mark(values, scalars[key_at], scalars[ties_at].astype(jnp.int32))
        return _narrow(scalars, bits.count_set(words).astype(dtype)), words

    known = dict.fromkeys(_Search._fields, 0) | {
        "size": x.size,
        "fewest": fewest,
        "most": most,
        "least_now": 0 if accept_fewer_at_guess else fewest,
        "low_count": x.size,
        "high": np.iinfo(dtype).max // 2 + 1,
        "many_ties": x.size,
    }
    place = np.arange(len(known))
    start = jnp.where(place == key_at, guess.key, np.array(list(known.values()), dtype))
    start = jnp.where(place == ties_at, guess.ties.astype(dtype), start)
    carry = vary_like((start, jnp.zeros(bits.word_count(x.size), jnp.uint32)), (x, guess))
    end, words = lax.while_loop(lambda carry: carry[0][done_at] == 0, one_round, carry)
    return Cut(end[key_at], end[ties_at]), marks.in_order(words, x.size) if roughly else words
