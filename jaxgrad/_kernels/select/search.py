"""Finding a cut that a given number of entries pass.

Entries are ordered by falling magnitude, then by rising index. That order has no ties, so some cut passes any
number of entries, whatever the data. Zeros never pass: a search that runs out of other entries ends with those.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgrad._kernels import bits
from jaxgrad._kernels.select import marks
from jaxgrad._kernels.varying import vary_like

# Interpolation needs about eight rounds on smooth data but promises nothing. Bisection takes over after these
# rounds, which bounds the loop by this number, plus the bits of a key, plus the bits of an index.
_INTERPOLATED_ROUNDS = 16


class Cut(NamedTuple):
    """Passes the keys above `key`, and those equal to it at an index below `ties`."""

    key: Array
    ties: Array


class _Search(NamedTuple):
    """A search between two rounds. Too many entries pass the low cut, and too few the high one."""

    size: Any
    fewest: Any
    most: Any
    least_now: Any  # The fewest that end the search in the next round.
    rounds: Any = 0
    go_on: Any = 1
    key: Any = 0  # With `ties`, the cut to try next.
    ties: Any = 0
    low_key: Any = 0
    low_ties: Any = 0
    low_count: Any = 0
    high_key: Any = 0
    high_ties: Any = 0
    high_count: Any = 0


def _with(scalars: Array, **changes: Array) -> Array:
    """`_Search._replace` on a vector. XLA fuses this into one kernel, where stacking would take one a field."""
    for name, value in changes.items():
        is_field = np.array(_Search._fields) == name
        scalars = lax.select(is_field, lax.broadcast(value.astype(scalars.dtype), scalars.shape), scalars)
    return scalars


def _next_key(s: _Search) -> Array:
    """A key above the low cut's, up to the high cut's.

    Keys go as log(magnitude), and a tail's log(count) is near linear in that.
    """
    above, below, target = (jnp.log(n.astype(jnp.float32) + 0.5) for n in (s.low_count, s.high_count, s.most))
    width = s.high_key - s.low_key
    share = jnp.minimum(jnp.maximum((above - target) / jnp.maximum(above - below, 1e-9), 0), 1)
    step = (share * width.astype(jnp.float32)).astype(width.dtype)
    step = lax.select(s.rounds < _INTERPOLATED_ROUNDS, step, (width >> 1) + 1)
    return s.low_key + jnp.minimum(jnp.maximum(step, 1), width)


@jax.jit
def _narrow(scalars: Array, count: Array) -> Array:
    """Takes in the count that passed the last cut, and chooses the next.

    All its numbers come in one vector. XLA then compiles one kernel for it, and reuses that for every search.
    """
    s = _Search(*scalars)
    many, few = count > s.most, (count < s.least_now) & (s.key > 0)
    # To pass all the ties of a key is to pass none of the key below.
    all_ties = s.ties >= s.size
    bracket = {
        "low_key": lax.select(many, s.key, s.low_key),
        "low_ties": lax.select(many, s.ties, s.low_ties),
        "low_count": lax.select(many, count, s.low_count),
        "high_key": lax.select(few, s.key - all_ties, s.high_key),
        "high_ties": lax.select(few, s.ties * ~all_ties, s.high_ties),
        "high_count": lax.select(few, count, s.high_count),
    }
    s, missed = s._replace(**bracket), many | few
    ties = lax.select(s.low_key == s.high_key, (s.low_ties + s.high_ties + 1) >> 1, s.size)
    return _with(
        scalars,
        **bracket,
        least_now=s.fewest,
        rounds=s.rounds + 1,
        go_on=missed,
        key=lax.select(missed, _next_key(s), s.key),
        ties=lax.select(missed, ties, s.ties),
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
    key_at, ties_at, go_on_at = map(_Search._fields.index, ("key", "ties", "go_on"))
    # A window as wide as a block cannot be stepped over by taking ties a block at a time.
    roughly = min(most - fewest, x.size) >= marks.BLOCK
    mark = marks.by_block if roughly else marks.exactly

    def one_round(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        # Tied to the loop's state, or XLA would hoist the keys out of the loop and store them.
        values, scalars = lax.optimization_barrier((x, carry[0]))
        words = mark(values, scalars[key_at], scalars[ties_at].astype(jnp.int32))
        return _narrow(scalars, bits.count_set(words).astype(dtype)), words

    known = _Search(
        x.size,
        fewest,
        most,
        least_now=0 if accept_fewer_at_guess else fewest,
        low_ties=x.size,
        low_count=x.size,
        high_key=np.iinfo(dtype).max // 2,
    )
    start = _with(jnp.asarray(np.array(known, dtype)), key=guess.key, ties=guess.ties)
    carry = vary_like((start, jnp.zeros(bits.word_count(x.size), jnp.uint32)), (x, guess))
    end, words = lax.while_loop(lambda carry: carry[0][go_on_at] != 0, one_round, carry)
    return Cut(end[key_at], end[ties_at]), marks.in_order(words, x.size) if roughly else words
