"""One worker's parameters inside `shard_map`, where each is a block with a worker axis of length 1."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxgrad._kernels.fences import LARGE, stored


def read(blocks: Any) -> Any:
    """The parameters, without that axis."""
    return stored(jax.tree.map(lambda x: x[0], blocks))


def add(block: Array, param: Array, update: Any) -> Array:
    """`block + update` in its dtype and in its place, given `read` of it. Across a reshape, XLA would copy it."""
    if param.size <= LARGE:
        return (block + jnp.asarray(update)[None]).astype(block.dtype)
    # A weight decay reads `param`, so it is stored on its way in, and here on its way out.
    return stored((param + update).astype(block.dtype))[None]
