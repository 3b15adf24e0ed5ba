"""The largest magnitude of each small group of entries."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgrad import _checks
from jaxgrad._codecs.compressor import Compressor
from jaxgrad._exchange.codec import Bits, Codec, Leaf
from jaxgrad._kernels import winners
from jaxgrad._kernels.magnitudes import pad_to_multiple

_MOST_PADDING = 1 / 8  # What the short last group of an axis may add to the payload.
HALF_BYTE = 8  # The longest group whose index and sign fit in four bits.


class _Payload(NamedTuple):
    codes: (
        Array  # For each group `(2 · level + negative) · length + index`, or the dtype's largest for nothing.
    )
    scale: Array  # The mean magnitude of the entries kept.


class _Layout(NamedTuple):
    """The groups run along `axis` of the leaf, or of its entries laid out in `shape`."""

    shape: tuple[int, ...]
    axis: int
    length: int

    @property
    def code_dtype(self) -> np.dtype:
        return np.min_scalar_type(2 * self.length)

    @property
    def nothing(self) -> Any:
        return self.code_dtype.type(np.iinfo(self.code_dtype).max)


def _layout(leaf: Leaf, m: int) -> _Layout:
    shape, length = leaf.shape, min(m, leaf.size)
    if leaf.is_pool:  # Each group takes entries from all over, so that the leaves compete.
        return _Layout((length, -(-leaf.size // length)), 0, length)
    for axis in (*reversed(range(len(shape) - 1)), len(shape) - 1):
        if shape and -shape[axis] % m <= _MOST_PADDING * shape[axis]:
            return _Layout(shape, axis, m)
    return _Layout((leaf.size,), 0, length)


def _blank(leaf: Leaf, length: int) -> Any:
    """The half byte that stands for nothing. Where all sixteen are in use, they take turns."""
    return jnp.asarray(leaf.step).astype(np.uint8) & 15 if length == HALF_BYTE else np.uint8(15)


class BestOf(Codec):
    """The codec of `best_of`."""

    sparse = stateless = decodes_elementwise = shows_nonfinite = True

    def __init__(self, m: int, sum_m: int, sum_gain: Any, pool: int, half_bytes: bool = False) -> None:
        self.m, self.sum_m, self.sum_gain, self.pools_up_to = m, sum_m, sum_gain, pool
        self.half_bytes = half_bytes

    def _layout(self, leaf: Leaf) -> _Layout:
        return _layout(leaf, self.sum_m if leaf.is_sum else self.m)

    def _is_half_byte(self, leaf: Leaf) -> bool:
        return self.half_bytes and (self.sum_m if leaf.is_sum else self.m) <= HALF_BYTE

    def _levels(self, leaf: Leaf) -> tuple[float, ...]:
        """The multiples of the scale that the codes have room for."""
        layout = self._layout(leaf)
        room = 1 if self._is_half_byte(leaf) else int(layout.nothing) // (2 * layout.length)
        return (0.5, 1, 2, 4) if room >= 4 else (1, 2)[:room]

    def _values(self, leaf: Leaf) -> list[float]:
        return [sign * level for level in self._levels(leaf) for sign in (1, -1)]

    def keeps_shape(self, leaf: Leaf) -> bool:
        return self._layout(leaf).shape == leaf.shape

    def slices_by_columns(self, leaf: Leaf) -> bool:
        layouts = _layout(leaf, self.m), _layout(leaf, self.sum_m)
        return all(shape == leaf.shape and axis < len(shape) - 1 for shape, axis, _ in layouts)

    def condense_leaf(self, x: Array, leaf: Leaf) -> Any:
        shape, axis, length = self._layout(leaf)
        if shape != x.shape:
            x = pad_to_multiple(x.ravel(), math.prod(shape)).reshape(shape)
        return winners.find(x, axis, length)

    def encode_condensed(self, condensed: Any, state: None, leaf: Leaf) -> tuple[_Payload, None]:
        layout, levels = self._layout(leaf), self._levels(leaf)
        bits, *place = winners.read(condensed, layout.length)
        info, scale = jnp.finfo(leaf.dtype), winners.mean(bits, leaf.dtype)
        magnitudes, (index, negative) = lax.bitcast_convert_type(bits, leaf.dtype), place
        level = sum((magnitudes > 1.5 * lower * scale).astype(bits.dtype) for lower in levels[:-1])
        code = ((2 * level + negative).astype(np.uint32) * layout.length + index.astype(np.uint32)).astype(
            layout.code_dtype
        )
        is_sent = magnitudes >= info.tiny
        if self._is_half_byte(leaf):
            is_sent &= (magnitudes >= scale / 2) & (code != _blank(leaf, layout.length))
        codes = jnp.where(is_sent, code, layout.nothing)
        sent = jnp.minimum(scale * (self.sum_gain if leaf.is_sum else 1), info.max / levels[-1])
        return _Payload(codes, jnp.where(jnp.isfinite(scale), sent, scale)[None]), state

    def encode(self, x: Array, state: None, leaf: Leaf) -> tuple[_Payload, None]:
        return self.encode_condensed(self.condense_leaf(x, leaf), state, leaf)

    def decode(self, payload: _Payload, leaf: Leaf) -> Array:
        shape, axis, length = self._layout(leaf)
        x = (
            winners.spread(payload.codes, self._values(leaf), axis, length, shape[axis], leaf.dtype)
            * payload.scale
        )
        return x if shape == leaf.shape else x.ravel()[: leaf.size].reshape(leaf.shape)

    def decode_entries(self, payload: _Payload, leaf: Leaf) -> tuple[Array, Array] | None:
        shape, axis, length = self._layout(leaf)
        if leaf.is_sharded or leaf.size * leaf.slices > 2**30:  # Indices are int32.
            return None
        indices, values = winners.entries(payload.codes, self._values(leaf), axis, length, leaf.dtype, shape)
        return jnp.minimum(indices, leaf.size).ravel(), (values * payload.scale).ravel()

    def payload_to_wire(self, payload: _Payload, leaf: Leaf) -> Any:
        if not self._is_half_byte(leaf):
            return payload
        layout = self._layout(leaf)
        codes = jnp.where(payload.codes == layout.nothing, _blank(leaf, layout.length), payload.codes)
        return Bits(codes, 4), payload.scale

    def payload_from_wire(self, packed: Any, leaf: Leaf) -> _Payload:
        if not self._is_half_byte(leaf):
            return packed
        (codes, scale), layout = packed, self._layout(leaf)
        return _Payload(
            jnp.where(codes.values == _blank(leaf, layout.length), layout.nothing, codes.values), scale
        )

    def entries_sent(self, payload: _Payload, leaf: Leaf) -> Array:
        return (payload.scale[0] != 0) * float(payload.codes.size)


def best_of(
    m: int,
    *,
    pool: int | None = None,
    sum_m: int | None = None,
    sum_gain: float = 1.0,
    half_bytes: bool = False,
) -> Compressor:
    """Cuts each leaf into groups of `m` entries, and keeps the largest magnitude of each.

    A group sends one byte, or more above `m = 127`: which entry, its sign, and one of up to four magnitudes that the
    leaf shares. These are the mean of the magnitudes kept, and powers of two times it. A zero never becomes a value.
    It is elementwise work and one reduction, and so the sparse scheme for GPUs and TPUs.

    Groups are runs along the second to last axis, or along another if that is too short. They do not depend on the
    platform or the sharding. An `m` that divides the axis, such as 64, is the fastest.

    Args:
        m: The entries in a group, at least 2.
        pool: Leaves of at most this many entries, and of one dtype, count as one leaf, and each of its groups
            takes entries from all over it. That suits updates of one size, such as RMSprop's.
        sum_m: The entries in a group when `method="all_to_all"` compresses the workers' sum. By default `m`.
        sum_gain: In [1, 1.5]. Sends the sum's entries larger by this factor, ahead of what is still to come for
            them. The residual takes back any excess.
        half_bytes: Where `m` or `sum_m` is at most 8, a group sends half a byte, with one magnitude. An entry under
            half of that is not sent. In groups of 8, nor are those of one place and sign, new on every step.

    Returns:
        A compressor, for use inside `error_feedback`.

    Example:
        >>> tx = jaxgrad.best_of(2)
        >>> x = jnp.array([1.0, -4.0, 2.0, 0.5, 0.0, 0.0])
        >>> tx.update(x, tx.init(x))[0].tolist()
        [0.0, -3.0, 1.5, 0.0, 0.0, 0.0]
    """
    m = _checks.static_integer("m", m, 2, strict=True)
    sum_m = m if sum_m is None else _checks.static_integer("sum_m", sum_m, 2, strict=True)
    if half_bytes and min(m, sum_m) > HALF_BYTE:
        raise ValueError(f"half_bytes needs m or sum_m to be at most {HALF_BYTE}, got {m} and {sum_m}.")
    return Compressor.from_codec(
        BestOf(
            m,
            sum_m,
            _checks.number("sum_gain", sum_gain, 1, 1.5, "[]"),
            0 if pool is None else _checks.static_integer("pool", pool, 1),
            bool(half_bytes),
        )
    )
