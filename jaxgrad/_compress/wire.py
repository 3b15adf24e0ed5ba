"""Payloads as bytes, which no backend widens.

A field of `w` bits is cut into planes: its whole bytes, and then 4, 2 and 1 bits. The planes of one width are joined,
and those narrower than a byte are folded into bytes. All of it is elementwise work on long vectors.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgrad._compress.codec import Bits
from jaxgrad._kernels.fences import joined
from jaxgrad._kernels.magnitudes import pad_to_multiple


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Packed:
    """A tree of arrays and `Bits` as a vector of bytes, with the shapes that give it back."""

    data: Array
    shapes: tuple[jax.ShapeDtypeStruct, ...] = dataclasses.field(metadata={"static": True})
    structure: Any = dataclasses.field(metadata={"static": True})


def _fields(tree: Any) -> list[tuple[Any, int]]:
    """Each array, with the bits that one of its values takes."""

    def with_width(field: Any) -> tuple[Any, int]:
        if isinstance(field, Bits):
            return field.values, field.width
        if jnp.issubdtype(field.dtype, jnp.complexfloating):
            raise TypeError("A payload cannot hold complex arrays: send their real and imaginary parts.")
        return field, 1 if field.dtype == bool else jax.dtypes.itemsize_bits(field.dtype)

    return [with_width(field) for field in jax.tree.leaves(tree, is_leaf=lambda x: isinstance(x, Bits))]


def _planes(width: int) -> Iterator[tuple[int, int]]:
    """The width of each plane of a field, and the lowest bit that it holds."""
    yield from ((8, shift) for shift in range(width % 8, width, 8))
    yield from ((plane, width % plane) for plane in (4, 2, 1) if width & plane)


def _unsigned(bits: int) -> np.dtype:
    return jnp.dtype(f"uint{bits}")


def size_in_bits(tree: Any) -> int:
    """The bits that `tree` fills, without the padding to whole bytes. Shapes are enough."""
    return sum(math.prod(x.shape) * width for x, width in _fields(tree))


def pack(tree: Any) -> Packed:
    """Packs a tree of arrays and `Bits`."""
    planes: dict[int, list[Array]] = {8: [], 4: [], 2: [], 1: []}
    for x, width in _fields(tree):
        bits = 8 if x.dtype == bool else jax.dtypes.itemsize_bits(x.dtype)
        values = x if x.dtype == bool else lax.bitcast_convert_type(x, _unsigned(bits))
        values = values.astype(_unsigned(max(bits, 8))).ravel()
        for plane, shift in _planes(width):
            planes[plane].append(((values >> shift) & (2**plane - 1)).astype(np.uint8))

    def folded(plane: int, values: Array) -> Array:
        rows = pad_to_multiple(values, 8 // plane).reshape(8 // plane, -1)
        return functools.reduce(lax.bitwise_or, (row << i * plane for i, row in enumerate(rows)))

    data = [*planes.pop(8), *(folded(plane, joined(x)) for plane, x in planes.items() if x)]
    arrays, structure = jax.tree.flatten(tree)
    return Packed(joined(data), tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays), structure)


def unpack(packed: Packed) -> Any:
    """Undoes `pack`."""
    fields, rest = _fields(packed.structure.unflatten(packed.shapes)), packed.data
    pieces: dict[int, Iterator[Array]] = {}
    for plane in (8, 4, 2, 1):
        if counts := [x.size for x, width in fields for each, _ in _planes(width) if each == plane]:
            own, rest = jnp.split(rest, [-(-sum(counts) * plane // 8)])
            values = (own >> np.arange(0, 8, plane, dtype=np.uint8)[:, None]) & (2**plane - 1)
            pieces[plane] = iter(lax.split(values.ravel()[: sum(counts)], counts))

    def rebuilt(like: Any, width: int) -> Array:
        bits = 8 if like.dtype == bool else jax.dtypes.itemsize_bits(like.dtype)
        values = jnp.zeros(like.size, _unsigned(max(bits, 8)))
        for plane, shift in _planes(width):
            values |= next(pieces[plane]).astype(values.dtype) << shift
        values = values.astype(_unsigned(bits)).reshape(like.shape)
        return values != 0 if like.dtype == bool else lax.bitcast_convert_type(values, like.dtype)

    return packed.structure.unflatten(rebuilt(*field) for field in fields)
