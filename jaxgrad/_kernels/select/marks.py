"""The one pass of a search: a bit for each non-zero entry above `key`, or equal to it at an index below `ties`."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgrad._kernels import bits
from jaxgrad._kernels.magnitudes import magnitude_keys

_LANES = 8
BLOCK = bits.WORD * _LANES
# A block has 32 rows of 8 lanes. In order, row `r` is byte `r % 4` of word `r // 4`. A lane keeps it in that
# same byte, at the bit that names the word.
_ROWS = np.arange(bits.WORD, dtype=np.uint32)[:, None]
_ROW_BITS = np.uint32(1) << (_ROWS % 4 * 8 + _ROWS // 4)


def _passes(x: Array, key: Array, late: Array) -> Array:
    # Signed, because AVX2 has no comparison of unsigned integers.
    signed = np.dtype(f"int{8 * x.dtype.itemsize}")
    bound = key.astype(signed)
    return magnitude_keys(x).astype(signed) > jnp.where(late, bound, jnp.maximum(bound - 1, 0))


def _packed(x: Array, key: Array, ties: Array) -> Array:
    return bits.pack(_passes(x, key, lax.iota(np.int32, x.size) >= ties))


def _with_rest(words: Array, x: Array, key: Array, ties: Array) -> Array:
    """Marks the entries after those of `words` apart, because padding would make the whole pass four times slower."""
    done = bits.WORD * words.size
    return words if done == x.size else lax.concatenate([words, _packed(x[done:], key, ties - done)], 0)


def exactly(x: Array, key: Array, ties: Array) -> Array:
    """The marks, laid out as by `bits.pack`."""
    whole = x.size - x.size % bits.WORD
    return _with_rest(_packed(x[:whole], key, ties), x, key, ties) if whole else _packed(x, key, ties)


def by_block(x: Array, key: Array, ties: Array) -> Array:
    """As fast as memory, but within the whole blocks `ties` is rounded down to one, and the bits need `in_order`.

    To fill a word with 32 neighbours, a CPU must combine the lanes of its vector registers, which costs more than
    all the comparing. So here each lane fills a word of its own, with every eighth entry of a block.
    """
    blocks = x[: x.size - x.size % BLOCK].reshape(-1, bits.WORD, _LANES)
    late = lax.broadcasted_iota(np.int32, blocks.shape, 0) >= lax.div(ties, np.int32(BLOCK))
    words = lax.reduce_or(jnp.where(_passes(blocks, key, late), _ROW_BITS, np.uint32(0)), (1,))
    return _with_rest(words.reshape(-1), x, key, ties)


def in_order(words: Array, size: int) -> Array:
    """What `by_block` gave for `size` entries, laid out as by `bits.pack`."""
    whole, places = size // BLOCK * _LANES, np.arange(_LANES, dtype=np.uint32)
    bytes_ = (words[:whole].reshape(-1, _LANES, 1) >> places) & np.uint32(0x01010101)
    ordered = lax.reduce_or(bytes_ << places[:, None], (1,)).reshape(-1)
    return ordered if whole == words.size else lax.concatenate([ordered, words[whole:]], 0)
