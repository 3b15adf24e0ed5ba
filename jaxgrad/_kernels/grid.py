"""Rounding blocks of values to a few bits each, with one scale a block."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgrad._kernels.magnitudes import max_magnitude, mean_magnitude, pad_to_multiple, sum_unit_magnitudes


def code_dtype(width: int) -> np.dtype:
    """The narrowest unsigned dtype that holds `width` bits."""
    return np.dtype("uint8" if width <= 8 else "uint16" if width <= 16 else "uint32")


def _levels(width: int) -> int:
    return 2 ** (width - 1) - 1


def _blocks(x: Array, block_size: int) -> Array:
    return pad_to_multiple(x, block_size).reshape(-1, block_size)


def _spread(scales: Array, block_size: int, size: int) -> Array:
    """Each block's scale at each of its entries. The entries stay flat, or XLA would not work on them in place."""
    if scales.size == 1:
        return lax.broadcast_in_dim(scales, (size,), [0])
    return jnp.repeat(scales, block_size)[:size]


def to_codes(
    x: Array, width: int, block_size: int, *, count: Array | None = None, noise: Array | None = None
) -> tuple[Array, Array]:
    """Codes of `width` bits for a vector, and each block's scale (not finite if the block is not).

    Args:
        x: The vector.
        width: 1 for a sign and the mean magnitude; more for a symmetric grid up to the largest magnitude.
        block_size: The entries that share a scale, at most `x.size`.
        count: How many entries of a single block are in use, if the rest are zeros that pad it.
        noise: Uniform in [0, 1), to round at random. Without it, values go to the nearest level.
    """
    if width == 1 and count is not None:
        return (x < 0).astype(code_dtype(1)), mean_magnitude(x, count)[None]
    largest = max_magnitude(_blocks(x, block_size))
    # In units of the largest magnitude, nothing below can overflow or underflow. XLA stores what it divides, so
    # this multiplies by a reciprocal. `factor` keeps that of the largest floats from underflowing, and it is
    # rounded up so that the largest entry reaches 1.
    info = jnp.finfo(x.dtype)
    factor = jnp.where(largest > 1, 0.25, 1).astype(x.dtype)
    reciprocal = (1 + info.eps) / jnp.where(largest > 0, largest * factor, 1)
    unit = jnp.clip(x * _spread(factor, block_size, x.size) * _spread(reciprocal, block_size, x.size), -1, 1)
    if width == 1:
        lengths = jnp.minimum(x.size - block_size * jnp.arange(largest.size), block_size)
        mean = sum_unit_magnitudes(_blocks(unit, block_size)) / lengths.astype(x.dtype)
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
    scale = _spread(scales, block_size, codes.size)
    if width == 1:
        return lax.select(codes == 1, -scale, scale)
    levels = _levels(width)
    level = (codes.astype(jnp.int32) - levels).astype(scale.dtype)
    step = scale.dtype.type(1 / levels)
    if step * levels < 1:  # The ends of the grid must be the scale itself.
        step = np.nextafter(step, step + 1)
    return jnp.clip(level * step, -1, 1) * scale
