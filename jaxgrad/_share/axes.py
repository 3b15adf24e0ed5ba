"""The workers' axis: its size, its collectives, and mistakes in its use."""

import math
from collections.abc import Hashable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core

from jaxgrad._dtypes import is_numeric
from jaxgrad._kernels.varying import varying_axes

_EXCHANGES = ("psum", "all_gather", "all_to_all", "reduce_scatter", "ppermute")


def names(axis_name: Hashable) -> tuple[Hashable, ...]:
    """One axis name or several, as a tuple."""
    return axis_name if isinstance(axis_name, tuple) else (axis_name,)


def worker_count(axis_name: Hashable) -> int:
    """The size of the axis, which must be bound."""
    try:
        return math.prod(lax.axis_size(name) for name in names(axis_name))
    except NameError as error:
        raise NameError(
            f"axis_name={axis_name!r} is not bound. Call update inside jax.shard_map over a mesh with that axis, "
            "or inside jax.pmap or jax.vmap with that axis_name. jaxgrad.data_parallel does it for you."
        ) from error


def _is_tracked(name: Hashable) -> bool:
    """Whether this is an axis of a `shard_map` with its checks on."""
    return name in varying_axes(lax.axis_index(name))


def all_gather(x: Array, axis_name: Hashable) -> Array:
    """Every worker's `x`, stacked, and known to be the same on all of them."""
    tracked = all(map(_is_tracked, names(axis_name)))
    return lax.all_gather(x, axis_name, to="invarying" if tracked else "varying")


def all_to_all(rows: Array, axis_name: Hashable) -> Array:
    """This worker's row of every worker's `rows`."""
    # Under `vmap`, JAX gets the shape wrong unless the rows depend on the worker. The compiler drops this select.
    own = jnp.where(True, rows, lax.axis_index(axis_name).astype(rows.dtype))
    return lax.all_to_all(own, axis_name, 0, 0)


def require_per_worker(updates: Any, axis_names: Iterable[Hashable], extra: dict[str, Any]) -> None:
    """Raises if `shard_map` shows that every worker holds the same updates."""
    weight = extra.get("weight")
    if isinstance(weight, int | float) and weight == 0:
        return  # The input is ignored, as in a call that only flushes.
    leaves = [x for x in jax.tree.leaves(updates) if is_numeric(x) and jnp.size(x)]
    for name in axis_names:
        worker_count(name)
        if leaves and _is_tracked(name) and name not in varying_axes(leaves):
            raise ValueError(
                f"These updates are already the same on every worker of {name!r}. Under shard_map, the gradient "
                "of replicated parameters arrives summed, by a hidden dense all-reduce. Differentiate with "
                f"respect to jax.lax.pcast(params, {name!r}, to='varying'), or give the parameters a worker "
                "axis with jaxgrad.replicate."
            )


def exchanged_over(jaxpr: Any) -> tuple[Hashable, ...]:
    """The axes, bound outside it, over which a traced function exchanges values."""
    found: dict[Hashable, None] = {}
    for equation in jaxpr.eqns:
        if equation.primitive.name.startswith(_EXCHANGES):
            axes = names(equation.params.get("axis_name", equation.params.get("axes")))
            found.update((axis, None) for axis in axes if not isinstance(axis, int))
        elif equation.primitive.name != "shard_map":
            for inner in core.jaxprs_in_params(equation.params):
                found.update(dict.fromkeys(exchanged_over(inner)))
    return tuple(found)
