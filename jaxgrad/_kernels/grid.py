"""Rounding blocks of values to a few bits each, with one scale a block."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgrad._kernels.magnitudes import (
    largest_magnitude,
    mean_magnitude,
    pad_to_multiple,
    sum_unit_magnitudes,
)


def code_dtype(width: int) -> np.dtype:
    """The narrowest unsigned dtype that holds `width` bits."""
    return np.dtype("uint8" if width <= 8 else "uint16" if width <= 16 else "uint32")


def _levels(width: int) -> int:
    return 2 ** (width - 1) - 1


def tiling(shape: tuple[int, ...], block_size: int) -> tuple[tuple[int, ...], range] | None:
    """A shape that splits one axis so that the blocks are along the last few, and those axes. There may be none."""
    for axis in reversed(range(len(shape))):
        rows, rest = divmod(block_size, math.prod(shape[axis + 1 :]))
        if rows and not rest and shape[axis] % rows == 0:
            return (*shape[:axis], shape[axis] // rows, rows, *shape[axis + 1 :]), range(
                axis + 1, len(shape) + 1
            )
    return None


def _blocks(x: Array, block_size: int) -> tuple[Array, range]:
    if x.ndim > 1 and (tiled := tiling(x.shape, block_size)):
        return x.reshape(tiled[0]), tiled[1]
    return pad_to_multiple(x, block_size).reshape(-1, block_size), range(1, 2)


def _spread(scales: Array, block_size: int, shape: tuple[int, ...]) -> Array:
    """Each block's scale at each of its entries. These keep their shape, or XLA would not work on them in place."""
    if len(shape) > 1 and (tiled := tiling(shape, block_size)):
        return lax.broadcast_in_dim(scales, tiled[0], range(scales.ndim)).reshape(shape)
    if scales.size == 1:
        return lax.broadcast_in_dim(scales, shape, [0])
    return jnp.repeat(scales, block_size)[: math.prod(shape)]


def to_codes(
    x: Array, width: int, block_size: int, *, count: Array | None = None, noise: Array | None = None
) -> tuple[Array, Array]:
    """Codes of `width` bits, and each block's scale (not finite if the block is not).

    Args:
        x: A vector, or an array that has a `tiling`.
        width: 1 for a sign and the mean magnitude; more for a symmetric grid up to the largest magnitude.
        block_size: The entries that share a scale, at most `x.size`.
        count: How many entries of a single block are in use, if the rest are zeros that pad it.
        noise: Uniform in [0, 1), to round at random. Without it, values go to the nearest level.
    """
    if width == 1 and count is not None:
        return (x < 0).astype(code_dtype(1)), mean_magnitude(x, count)[None]
    largest = largest_magnitude(*_blocks(x, block_size))
    # In units of the largest magnitude, nothing below can overflow or underflow. XLA stores what it divides, so
    # this multiplies by a reciprocal. `factor` keeps that of the largest floats from underflowing, and it is
    # rounded up so that the largest entry reaches 1.
    info = jnp.finfo(x.dtype)
    factor = jnp.where(largest > 1, 0.25, 1).astype(x.dtype)
    reciprocal = (1 + info.eps) / jnp.where(largest > 0, largest * factor, 1)
    unit = jnp.clip(
        x * _spread(factor, block_size, x.shape) * _spread(reciprocal, block_size, x.shape), -1, 1
    )
    if width == 1:
        lengths = jnp.full(largest.shape, block_size, x.dtype)
        if last := x.size % block_size:
            lengths = jnp.where(jnp.arange(largest.size) == largest.size - 1, last, lengths)
        mean = sum_unit_magnitudes(*_blocks(unit, block_size)) / lengths
        return (x < 0).astype(code_dtype(1)), mean * largest
    levels = _levels(width)
    exact = unit * levels
    if noise is not None:
        exact = jnp.floor(exact) + (noise < exact - jnp.floor(exact))
    # Adding this leaves the nearest integer in the low bits, sooner than rounding and converting would.
    level = lax.bitcast_convert_type(exact + 1.5 * 2.0**info.nmant, np.dtype(f"uint{info.bits}"))
    return (level + levels).astype(code_dtype(width)), largest


def from_codes(codes: Array, width: int, block_size: int, scales: Array) -> Array:
    """The values that `to_codes` stands for."""
    scale = _spread(scales, block_size, codes.shape)
    if width == 1:
        return lax.select(codes == 1, -scale, scale)
    levels = _levels(width)
    level = (codes.astype(jnp.int32) - levels).astype(scale.dtype)
    step = scale.dtype.type(1 / levels)
    if step * levels < 1:  # The ends of the grid must be the scale itself.
        step = np.nextafter(step, step + 1)
    return jnp.clip(level * step, -1, 1) * scale
