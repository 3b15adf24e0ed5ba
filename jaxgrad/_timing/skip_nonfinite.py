"""`skip_nonfinite`: all workers skip a bad step together."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxgrad import _checks
from jaxgrad._kernels.varying import vary_like
from jaxgrad._share import axes
from jaxgrad._share.inner import Call, or_zeros, select, wrapper
from jaxgrad._share.weights import as_weight


class SkipNonfiniteState(NamedTuple):
    """State of `skip_nonfinite`."""

    skipped: Array  # The steps skipped so far.
    inner: Any


def _faults(tree: Any) -> list[Array]:
    inexact = [x for x in jax.tree.leaves(tree) if jnp.issubdtype(jax.typeof(x).dtype, jnp.inexact)]
    return [~jnp.isfinite(x) for x in inexact]


def skip_nonfinite(
    inner: optax.GradientTransformation, *, axis_name: Hashable | None
) -> optax.GradientTransformationExtraArgs:
    """Skips a step on every worker if any of them has a NaN or inf in its input, its output or its new state.

    A skipped step returns zeros, leaves `inner`'s state untouched and adds one to `state.skipped`. Put this
    inside `accumulate`, where it cannot swallow a flush.

    Args:
        inner: Any transformation.
        axis_name: The workers' axis, or None for a single worker.

    Returns:
        A transformation whose output is `inner`'s, or zeros.

    Example:
        >>> tx = jaxgrad.skip_nonfinite(optax.sgd(0.1), axis_name=None)
        >>> updates, state = tx.update(jnp.array(jnp.nan), tx.init(jnp.array(1.0)))
        >>> float(updates), int(state.skipped)
        (0.0, 1)
    """
    _checks.transformation("inner", inner)
    if axis_name is not None:
        _checks.axis_name(axis_name)

    def init(params: Any) -> SkipNonfiniteState:
        return SkipNonfiniteState(jnp.zeros((), jnp.int32), inner.init(params))

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, SkipNonfiniteState]:
        weight = as_weight(extra.get("weight"))
        counted = updates if weight is None else or_zeros(weight != 0, updates)
        call = Call(inner, counted, state.inner, params, extra)
        axes.require_per_worker(updates, call.axis_names, extra)
        if axis_name is None and call.axis_names:
            raise ValueError(
                f"inner exchanges over {call.axis_names}, so those workers must skip together: "
                "pass that axis as skip_nonfinite's axis_name."
            )
        out, inner_state = call.run(counted)
        # Some states start with an inf on purpose, such as the best loss so far. Only a new one is a fault.
        fresh = [new & ~old for new, old in zip(_faults(inner_state), _faults(state.inner), strict=True)]
        skip = jnp.any(jnp.array([jnp.any(x) for x in [*_faults((counted, out)), *fresh]], bool))
        if axis_name is not None:
            axes.worker_count(axis_name)
            skip = lax.pmax(vary_like(skip.astype(jnp.int32), lax.axis_index(axis_name)), axis_name) == 1
        skipped = jnp.where(skip, optax.safe_increment(state.skipped), state.skipped)
        return or_zeros(~skip, out), SkipNonfiniteState(skipped, select(skip, state.inner, inner_state))

    return wrapper(init, update)
