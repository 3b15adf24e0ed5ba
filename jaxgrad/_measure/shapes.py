"""The leaves of a model, as shapes."""

import collections
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgrad._measure.units import parse_count

Leaves = list[jax.ShapeDtypeStruct]

_MAX_PARAMETERS = 10**14


def model_leaves(model: Any, devices: int = 1) -> Leaves:
    """The floating-point leaves of a pytree, or a transformer's worth of matrices for a parameter count."""
    if isinstance(model, np.number):
        model = model.item()
    if isinstance(model, str | int | float):
        return _typical_leaves(parse_count(model, "model"), devices)
    arrays = [x for x in jax.tree.leaves(model) if hasattr(x, "shape") and hasattr(x, "dtype")]
    leaves = [
        jax.ShapeDtypeStruct(x.shape, jax.dtypes.canonicalize_dtype(x.dtype)) for x in arrays if _trains(x)
    ]
    if not leaves:
        raise ValueError("model has no floating-point arrays: pass its parameters, or a count such as '124M'")
    return leaves


def sample_leaves(leaves: Leaves, limit: int) -> Leaves:
    """Copies of the leaf that a typical entry is in, up to about `limit` entries: one shape compiles fast."""
    total, seen = entries(leaves), 0
    typical = next(x for x in sorted(leaves, key=lambda x: x.size) if (seen := seen + x.size) >= total / 2)
    if typical.size > limit:
        side = math.isqrt(limit)
        typical = jax.ShapeDtypeStruct((side, side) if typical.ndim > 1 else (limit,), typical.dtype)
    return [typical] * min(max(1, min(total, limit) // typical.size), 8)


def entries(leaves: Leaves) -> int:
    """How many entries the leaves hold."""
    return sum(x.size for x in leaves)


def shards(shape: tuple[int, ...], devices: int) -> int:
    """The parts of an array among a worker's devices. It stays whole if their number divides no axis."""
    return devices if any(size % devices == 0 for size in shape) else 1


def nbytes(x: jax.ShapeDtypeStruct, devices: int = 1) -> int:
    """What each of a worker's devices holds of an array."""
    return x.size * x.dtype.itemsize // shards(x.shape, devices)


def distinct(leaves: Leaves) -> list[tuple[jax.ShapeDtypeStruct, int]]:
    """Each shape and dtype once, with the number of leaves that have it."""
    return list(collections.Counter(leaves).items())


def _trains(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jnp.inexact) and math.prod(array.shape) > 0


def _typical_leaves(count: int, devices: int) -> Leaves:
    if count > _MAX_PARAMETERS:
        raise ValueError(f"model must have at most {_MAX_PARAMETERS:.0e} parameters, not {count:.3g}")
    # A transformer of width d has 12 matrices of d x d a layer, and about d / 128 layers.
    width = min(2 ** round(math.log2(count * 128 / 12) / 3), math.isqrt(count), 2**15)
    width = width // devices * devices or width  # As a model for these devices would be.
    matrices, rest = divmod(count, width * width)
    rows, loose = divmod(rest, width)
    shapes = [(width, width)] * matrices + [(rows, width), (loose,)]
    return [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes if math.prod(shape)]
