"""The largest magnitude in each group of entries along an axis, and the mean of those."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgrad._kernels import platforms
from jaxgrad._kernels.varying import vary_like

# Up to this length, a group's places fit beside 14 bits of a float32's mantissa in one key.
_KEYED = 256
_ROWS_AT_ONCE = 8
_LEAST_PRECISION = 16


def _signed(dtype: Any) -> np.dtype:
    return np.dtype(f"int{8 * np.dtype(dtype).itemsize}")


@functools.partial(jax.jit, static_argnums=(1, 2))
def find(x: Array, axis: int, length: int) -> tuple[Array, ...]:
    """Each group's winner, for `read`. Of equal magnitudes the first wins, and a NaN beats all.

    In a short group it is one integer maximum, of keys that hold the magnitude's high bits, the index and the sign.
    So magnitudes that agree in those bits count as equal.
    """
    whole = x.shape[axis] - x.shape[axis] % length
    parts = [
        (lax.slice_in_dim(x, 0, whole, axis=axis), length),
        (lax.slice_in_dim(x, whole, None, axis=axis), x.shape[axis] - whole),
    ]
    found = [
        _find(part.reshape(*x.shape[:axis], -1, size, *x.shape[axis + 1 :]), axis + 1, length)
        for part, size in parts
        if part.size
    ]
    # Fused with what follows, the reduction would no longer be fused with what feeds it.
    return tuple(lax.concatenate(each, axis) for each in zip(*lax.optimization_barrier(found), strict=True))


def _find(x: Array, within: int, length: int) -> tuple[Array, ...]:
    """Along an axis of at most `length` entries."""
    signed = _signed(x.dtype)
    magnitude, top, width = np.iinfo(signed).max, 8 * signed.itemsize - 1, (length - 1).bit_length()

    # The index comes last, or XLA would compute on it apart and share the result among the leaves' kernels.
    def place(bits: Array, index: Any, high: Any = 0) -> Array:
        sign = lax.shift_right_logical(bits, signed.type(top))
        return (high | ((2 << width) - 2) | sign) - index - index

    def key(x: Array, index: Any) -> Array:
        bits = lax.bitcast_convert_type(x, signed)
        return place(bits, index, bits & signed.type(magnitude & -(2 << width)))

    def indices() -> Array:
        return lax.broadcasted_iota(signed, x.shape, within)

    def row_by_row() -> Array:
        """XLA on CPU walks a reduction's axis innermost, at a tenth of the speed of memory."""

        def one(index: Array, best: Array) -> Array:
            row = lax.dynamic_index_in_dim(x, index, within, keepdims=False, allow_negative_indices=False)
            return lax.max(best, key(row, index))

        zeros = vary_like(lax.full((*x.shape[:within], *x.shape[within + 1 :]), 0, signed), x)
        return lax.fori_loop(signed.type(0), signed.type(x.shape[within]), one, zeros, unroll=_ROWS_AT_ONCE)

    if length <= _KEYED:
        return (
            platforms.choose(cpu=row_by_row, accelerator=lambda: jnp.max(key(x, indices()), within), on=x),
        )
    bits = lax.bitcast_convert_type(x, signed)
    largest = jnp.max(bits & magnitude, within, keepdims=True)
    places = jnp.where((bits & magnitude) == largest, place(bits, indices()), 0)
    return largest.squeeze(within), jnp.max(places, within)


def read(found: tuple[Array, ...], length: int) -> tuple[Array, Array, Array]:
    """The winners' magnitudes as the bits of floats, their indices, and 1 where they are negative."""
    width = (length - 1).bit_length()
    magnitudes, places = found if len(found) == 2 else (found[0] & -(2 << width), found[0])
    return magnitudes, ~(places >> 1) & (2**width - 1), places & 1


def spread(
    codes: Array, values: Sequence[float], axis: int, length: int, size: int, dtype: np.dtype
) -> Array:
    """Zeros, but for `values[j]` at index `i` of a group whose code is `j · length + i`. `axis` gets `size` entries."""
    before, groups, after = codes.shape[:axis], codes.shape[axis], codes.shape[axis + 1 :]
    shape = (*before, groups, length, *after)
    codes = lax.broadcast_in_dim(codes, shape, [i for i in range(len(shape)) if i != axis + 1])
    start = lax.sub(codes, lax.broadcasted_iota(codes.dtype, shape, axis + 1))
    dense = lax.full(shape, 0, dtype)
    for j, value in enumerate(values):
        dense = lax.select(lax.eq(start, codes.dtype.type(j * length)), lax.full(shape, value, dtype), dense)
    return lax.slice_in_dim(dense.reshape(*before, -1, *after), 0, size, axis=axis)


def entries(
    codes: Array, values: Sequence[float], axis: int, length: int, dtype: np.dtype, shape: tuple[int, ...]
) -> tuple[Array, Array]:
    """What `spread` gives, as an index into the flat array and a value for each group."""
    codes, inner = codes.astype(np.uint32), math.prod(shape[axis + 1 :])
    view = (math.prod(shape[:axis]), codes.shape[axis], inner)
    before, group, after = (lax.broadcasted_iota(np.int32, view, i).reshape(codes.shape) for i in range(3))
    which, index = (divide(codes, np.uint32(length)).astype(np.int32) for divide in (lax.div, lax.rem))
    row = group * length + index
    value = lax.full(codes.shape, 0, dtype)
    for j, each in enumerate(values):
        value = lax.select(lax.eq(which, np.int32(j)), lax.full(codes.shape, each, dtype), value)
    return jnp.where(value != 0, (before * shape[axis] + row) * inner + after, math.prod(shape)), value


def mean(magnitudes: Array, dtype: np.dtype) -> Array:
    """The mean of those that are not zero, from `read`. It is finite exactly if they all are.

    The sums are of integers, so their order does not matter, and neither does the sharding.
    """
    mantissa_bits = jnp.finfo(dtype).nmant
    digit = 32 - magnitudes.size.bit_length()  # So many bits of each can be summed in 32.
    digits = -(-_LEAST_PRECISION // digit)
    precision = min(digits * digit, 24)
    exponents = magnitudes >> mantissa_bits
    top = jnp.max(exponents)
    mantissas = (magnitudes & (2**mantissa_bits - 1)) | 2**mantissa_bits
    shift = top - exponents + (mantissa_bits + 1 - precision)
    fixed = jnp.where(exponents > 0, lax.shift_right_logical(mantissas, shift), 0).astype(np.uint32)
    parts = [(fixed >> i * digit) & np.uint32(2**digit - 1) for i in range(digits)]
    # One reduction with several results compiles to fewer kernels than several reductions.
    count, *sums = lax.reduce(
        ((exponents > 0).astype(np.uint32), *parts),
        (np.uint32(0),) * (1 + digits),
        lambda a, b: tuple(map(lax.add, a, b)),
        range(fixed.ndim),
    )
    total = sum(x.astype(dtype) * 2.0 ** (i * digit + 1 - precision) for i, x in enumerate(sums))
    fraction = jnp.minimum(total / jnp.maximum(count, 1).astype(dtype), 2 - 2.0 ** (1 - precision))
    return fraction * lax.bitcast_convert_type(top << mantissa_bits, dtype)
