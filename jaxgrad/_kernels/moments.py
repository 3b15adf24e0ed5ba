"""Running means of a gradient."""

from typing import Any

from jax import Array

from jaxgrad._kernels.fences import stored


def blend(old: Array, decay: Any, new: Array, weight: Any) -> Array:
    """`decay · old + weight · new` in the dtype of `old`, and in its place."""
    return stored((decay * stored(old) + weight * new).astype(old.dtype))
