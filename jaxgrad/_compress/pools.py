"""Small leaves that are joined into one vector, so that they share one payload."""

import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgrad._compress.rules import Feedback
from jaxgrad._compress.scheme import Scheme
from jaxgrad._dtypes import is_numeric
from jaxgrad._kernels.schedule import hidden
from jaxgrad._kernels.varying import varying_axes

Pool = list[int]  # The positions of two or more leaves.


def kind_of(*arrays: Any) -> Hashable:
    """What arrays must have in common to be joined, which would spread one's dtype or mesh axes to the others."""
    return tuple((jax.typeof(x).dtype, varying_axes(x)) for x in arrays if x is not None)


def find_pools(
    rules: Sequence[tuple[Scheme, Feedback | None]], arrays: Sequence[Any], *residuals: Sequence[Any]
) -> list[Pool]:
    """The pools among leaves with these rules. Shapes are enough."""
    alike: dict[Hashable, Pool] = {}
    for position, (rule, array, *rest) in enumerate(zip(rules, arrays, *residuals, strict=True)):
        if is_numeric(array) and 0 < jax.typeof(array).size <= rule[0].pool:
            alike.setdefault((rule, kind_of(array, *rest)), []).append(position)
    return [pool for pool in alike.values() if len(pool) > 1]


def join(pools: list[Pool], arrays: Sequence[Any]) -> list[Any]:
    """Puts each pool in the place of its first leaf, and None in the places of the others."""
    joined = list(arrays)
    for first, *others in pools:
        if arrays[first] is not None:
            joined[first] = lax.concatenate([jnp.ravel(arrays[i]) for i in (first, *others)], 0)
        for position in others:
            joined[position] = None
    return joined


@functools.partial(jax.jit, static_argnames="shape")
def _part(vector: Array, start: Array, shape: tuple[int, ...]) -> Array:
    return lax.dynamic_slice(vector, [start], [math.prod(shape)], allow_negative_indices=False).reshape(shape)


def split(pools: list[Pool], models: Sequence[Any], *joined: list[Any]) -> None:
    """Undoes `join` in each of the lists, given leaves of the same shapes."""
    for pool in pools:
        shapes = [jnp.shape(models[i]) for i in pool]
        starts = hidden(np.cumsum([0, *map(math.prod, shapes[:-1])]))
        for arrays in joined:
            if (vector := arrays[pool[0]]) is not None:
                for position, start, shape in zip(pool, starts, shapes, strict=True):
                    arrays[position] = _part(vector, start, shape)
