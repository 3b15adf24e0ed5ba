"""Random keys inside a model's state, as Flax NNX keeps them for dropout."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxgrad._mesh.workers import is_key


def folded(tree: Any, index: Array) -> Any:
    """The tree with `index` folded into each typed random key."""

    def one(key: Array) -> Array:
        return jax.vmap(one)(key) if key.ndim else jax.random.fold_in(key, index)

    return jax.tree.map(lambda x: one(x) if is_key(x) else x, tree)


def unfolded(new: Any, old: Any, index: Array) -> Any:
    """The next state, in which a key that came back from `folded(old, index)` unchanged is the old one again."""
    return jax.tree.map(
        lambda x, key: jnp.where(x == folded(key, index), key, x) if is_key(key) else x, new, old
    )
