"""Calling the transformation that a wrapper holds."""

from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from jaxgrad._checks import is_traced
from jaxgrad._dtypes import cast_like, is_numeric
from jaxgrad._kernels.varying import vary, vary_like
from jaxgrad._share import axes
from jaxgrad._share.weights import as_weight, total_weight


def select(condition: Any, new: Any, old: Any) -> Any:
    """`new` or `old`, leaf by leaf. Unlike a `cond`, it may differ between workers without hanging them."""

    def one(a: Any, b: Any) -> Any:
        return a if jax.typeof(a).dtype == jax.dtypes.float0 else jnp.where(condition, a, b)

    return jax.tree.map(one, new, old)


def or_zeros(condition: Any, updates: Any) -> Any:
    """`updates`, or zeros even in place of NaN."""
    return jax.tree.map(lambda x: jnp.where(condition, x, jnp.zeros_like(x)) if is_numeric(x) else x, updates)


class Call:
    """A call of `inner.update`, traced once so that its types and collectives are known before it runs.

    Attributes:
        axis_names: The axes over which it exchanges values.
    """

    def __init__(
        self,
        inner: optax.GradientTransformation,
        updates: Any,
        state: Any,
        params: Any,
        extra: dict[str, Any],
    ) -> None:
        @jax.jit
        def update(updates: Any) -> tuple[Any, Any]:
            out, new_state = optax.with_extra_args_support(inner).update(updates, state, params, **extra)
            return out, cast_like(new_state, state)

        self.run, self._state, self._weight = update, state, extra.get("weight")
        self.axis_names = axes.exchanged_over(update.trace(updates).jaxpr.jaxpr)

    def run_if_weighted(self, updates: Any, *, over: tuple[Hashable, ...] = (), force: Any = False) -> Any:
        """Runs the update, but returns zeros and the old state if its weight is zero.

        Workers that exchange values must agree, so the weight is summed over `axis_names` and `over`.
        """
        if self._weight is None:
            return self.run(updates)
        names = tuple(dict.fromkeys(self.axis_names + over))
        active = ((total_weight(self._weight, names) if names else self._weight) != 0) | force
        out, state = self.run(or_zeros(self._weight != 0, updates))
        return or_zeros(active, out), select(active, state, self._state)


def wrapper(init: Any, update: Callable[..., Any]) -> optax.GradientTransformationExtraArgs:
    """A transformation whose `update` builds a `Call`, which outside `jit` would be compiled again every time."""
    compiled = jax.jit(update)

    def run(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        as_weight(extra.get("weight"))  # Checked while it is still a plain number.
        leaves = jax.tree.leaves((updates, state, params, extra))
        arrays = all(isinstance(x, Array | np.ndarray | np.generic | int | float) for x in leaves)
        eager = arrays and not any(map(is_traced, leaves)) and extra.keys() <= {"weight", "flush"}
        return (compiled if eager else update)(updates, state, params, **extra)

    return optax.GradientTransformationExtraArgs(init, run)


def if_weighted(
    inner: optax.GradientTransformation, over: tuple[Hashable, ...] = ()
) -> optax.GradientTransformationExtraArgs:
    """Makes `inner` skip a call of weight zero; with `over`, one whose weights on those axes are all zero."""

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        if extra.get("weight") is None:
            return optax.with_extra_args_support(inner).update(updates, state, params, **extra)
        return Call(inner, updates, state, params, extra).run_if_weighted(updates, over=over)

    return optax.GradientTransformationExtraArgs(inner.init, update)


def branch(condition: Array, taken: Callable[[], Any], otherwise: Callable[[Any], Any]) -> Any:
    """`lax.cond`, with both results cast to vary over the same axes. `otherwise` is given zeros like `taken()`."""
    taken = jax.jit(taken)
    traced = taken.trace()
    types = jax.tree.unflatten(jax.tree.structure(traced.out_info), traced.jaxpr.out_avals)

    def zeros(aval: Any) -> Any:
        if aval.dtype == jax.dtypes.float0:
            return np.zeros(aval.shape, aval.dtype)
        explicit = aval.sharding if any(axis is not None for axis in aval.sharding.spec) else None
        return vary(jnp.zeros(aval.shape, aval.dtype, out_sharding=explicit), aval.manual_axis_type.varying)

    blank = jax.tree.map(zeros, types)
    other = otherwise(blank)
    return lax.cond(
        condition,
        lambda: jax.tree.map(vary_like, taken(), other),
        lambda: jax.tree.map(vary_like, otherwise(blank), blank),
    )
