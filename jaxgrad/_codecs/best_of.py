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
    sign_only: bool

    @property
    def code_dtype(self) -> np.dtype:
        return np.min_scalar_type(2 * self.length)

    @property
    def nothing(self) -> Any:
        return self.code_dtype.type(np.iinfo(self.code_dtype).max)

    @property
    def levels(self) -> tuple[float, ...]:
        """The multiples of the scale that the codes have room for."""
        room = 1 if self.sign_only else int(self.nothing) // (2 * self.length)
        return (0.5, 1, 2, 4) if room >= 4 else (1, 2)[:room]

    @property
    def values(self) -> list[float]:
        return [sign * level for level in self.levels for sign in (1, -1)]


def _groups(leaf: Leaf, m: int) -> tuple[tuple[int, ...], int, int]:
    """A layout's shape, axis and length."""
    shape, length = leaf.shape, min(m, leaf.size)
    if leaf.is_pool:  # Each group takes entries from all over, so that the leaves compete.
        return (length, -(-leaf.size // length)), 0, length
    for axis in (*reversed(range(len(shape) - 1)), len(shape) - 1):
        if shape and -shape[axis] % m <= _MOST_PADDING * shape[axis]:
            return shape, axis, m
    return (leaf.size,), 0, length


class BestOf(Codec):
    """The codec of `best_of`."""

    sparse = stateless = decodes_elementwise = shows_nonfinite = True

    def __init__(self, m: int, sum_m: int, sum_gain: Any, pool: int, sign_only: bool = False) -> None:
        self.m, self.sum_m, self.sum_gain, self.pools_up_to = m, sum_m, sum_gain, pool
        self.sign_only = sign_only

    def _layout(self, leaf: Leaf) -> _Layout:
        return _Layout(*_groups(leaf, self.sum_m if leaf.is_sum else self.m), self.sign_only)

    def _short_codes(self, leaf: Leaf) -> tuple[int, Any]:
        """With `sign_only`: the bits of a code on the wire, and the code that stands there for nothing."""
        layout, m = self._layout(leaf), self.sum_m if leaf.is_sum else self.m
        if layout.length < m or m.bit_count() > 1:
            return (2 * layout.length).bit_length(), layout.code_dtype.type(2 * layout.length)
        # A code of its own would cost every group one more bit, so the others take turns at it.
        return m.bit_length(), (jnp.asarray(leaf._step).astype(np.uint32) % np.uint32(2 * m)).astype(
            layout.code_dtype
        )

    def keeps_shape(self, leaf: Leaf) -> bool:
        return self._layout(leaf).shape == leaf.shape

    def slices_by_columns(self, leaf: Leaf) -> bool:
        layouts = _groups(leaf, self.m), _groups(leaf, self.sum_m)
        return all(shape == leaf.shape and axis < len(shape) - 1 for shape, axis, _ in layouts)

    def condense_leaf(self, x: Array, leaf: Leaf) -> Any:
        shape, axis, length, _ = self._layout(leaf)
        if shape != x.shape:
            x = pad_to_multiple(x.ravel(), math.prod(shape)).reshape(shape)
        return winners.find(x, axis, length)

    def encode_condensed(self, condensed: Any, state: None, leaf: Leaf) -> tuple[_Payload, None]:
        layout = self._layout(leaf)
        bits, *place = winners.read(condensed, layout.length)
        info, scale = jnp.finfo(leaf.dtype), winners.mean(bits, leaf.dtype)
        magnitudes, (index, negative) = lax.bitcast_convert_type(bits, leaf.dtype), place
        level = sum((magnitudes > 1.5 * lower * scale).astype(bits.dtype) for lower in layout.levels[:-1])
        code = ((2 * level + negative).astype(np.uint32) * layout.length + index.astype(np.uint32)).astype(
            layout.code_dtype
        )
        is_sent = magnitudes >= info.tiny
        if self.sign_only:
            is_sent &= (magnitudes >= scale / 2) & (code != self._short_codes(leaf)[1])
        codes = jnp.where(is_sent, code, layout.nothing)
        sent = jnp.minimum(scale * (self.sum_gain if leaf.is_sum else 1), info.max / layout.levels[-1])
        return _Payload(codes, jnp.where(jnp.isfinite(scale), sent, scale)[None]), state

    def encode(self, x: Array, state: None, leaf: Leaf) -> tuple[_Payload, None]:
        return self.encode_condensed(self.condense_leaf(x, leaf), state, leaf)

    def decode(self, payload: _Payload, leaf: Leaf) -> Array:
        shape, axis, length, _ = layout = self._layout(leaf)
        x = (
            winners.spread(payload.codes, layout.values, axis, length, shape[axis], leaf.dtype)
            * payload.scale
        )
        return x if shape == leaf.shape else x.ravel()[: leaf.size].reshape(leaf.shape)

    def decode_entries(self, payload: _Payload, leaf: Leaf) -> tuple[Array, Array] | None:
        shape, axis, length, _ = layout = self._layout(leaf)
        if leaf.is_sharded or leaf.size * leaf.slices > 2**30:  # Indices are int32.
            return None
        indices, values = winners.entries(payload.codes, layout.values, axis, length, leaf.dtype, shape)
        return jnp.minimum(indices, leaf.size).ravel(), (values * payload.scale).ravel()

    def payload_to_wire(self, payload: _Payload, leaf: Leaf) -> Any:
        if not self.sign_only:
            return payload
        width, blank = self._short_codes(leaf)
        codes = jnp.where(payload.codes == self._layout(leaf).nothing, blank, payload.codes)
        return Bits(codes, width), payload.scale

    def payload_from_wire(self, packed: Any, leaf: Leaf) -> _Payload:
        if not self.sign_only:
            return packed
        codes, blank = packed[0].values, self._short_codes(leaf)[1]
        return _Payload(jnp.where(codes == blank, self._layout(leaf).nothing, codes), packed[1])

    def entries_sent(self, payload: _Payload, leaf: Leaf) -> Array:
        return (payload.scale[0] != 0) * float(payload.codes.size)


def best_of(
    m: int,
    *,
    pool: int | None = None,
    sum_m: int | None = None,
    sum_gain: float = 1.0,
    sign_only: bool = False,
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
        sign_only: Sends one magnitude, and so only `log2(2m)` bits a group, rounded up: 5 at `m = 16`. An entry
            under half that magnitude waits. If `m` is a power of two, so do those of one place and sign, which
            changes with every step.

    Returns:
        A compressor, for use inside `error_feedback`.

    Example:
        >>> tx = jaxgrad.best_of(2)
        >>> x = jnp.array([1.0, -4.0, 2.0, 0.5, 0.0, 0.0])
        >>> tx.update(x, tx.init(x))[0].tolist()
        [0.0, -3.0, 1.5, 0.0, 0.0, 0.0]
    """
    m = _checks.static_integer("m", m, 2, strict=True)
    return Compressor.from_codec(
        BestOf(
            m,
            m if sum_m is None else _checks.static_integer("sum_m", sum_m, 2, strict=True),
            _checks.number("sum_gain", sum_gain, 1, 1.5, "[]"),
            0 if pool is None else _checks.static_integer("pool", pool, 1),
            bool(sign_only),
        )
    )
