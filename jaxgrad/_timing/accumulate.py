"""`accumulate`: one inner update for a window of calls."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxgrad import _checks
from jaxgrad._dtypes import cast_like, is_numeric, wide_zeros
from jaxgrad._kernels.varying import vary_like
from jaxgrad._share import axes
from jaxgrad._share.inner import Call, branch, or_zeros, wrapper
from jaxgrad._share.weights import as_weight
from jaxgrad._timing.window import AccumulateState, flush_of, flushes_inner, once_every


def accumulate(inner: optax.GradientTransformation, every: int) -> optax.GradientTransformationExtraArgs:
    """Returns zeros for `every − 1` calls, then runs `inner` once on the window's mean.

    Put `share` inside it, and not after it in a chain: the workers then exchange once a window. With
    `update(..., weight=w)` the mean is weighted, and `inner` gets the window's total weight if the last
    call had one.
    `update(..., flush=True)` ends the window early, and must agree across workers.

    Args:
        inner: Any transformation.
        every: The calls in a window.

    Returns:
        A transformation whose output at a window's end is `inner` of `Σ wₜ gₜ / Σ wₜ`. It holds one buffer, however
        long the window.

    Example:
        >>> tx = jaxgrad.accumulate(optax.identity(), every=2)
        >>> first, state = tx.update(jnp.array(2.0), tx.init(jnp.array(0.0)))
        >>> second, state = tx.update(jnp.array(4.0), state)
        >>> float(first), float(second)
        (0.0, 3.0)
    """
    _checks.transformation("inner", inner)
    every = _checks.static_integer("every", every, 1)

    def init(params: Any) -> AccumulateState:
        total = (
            jax.tree.map(lambda p: wide_zeros(p) if is_numeric(p) else None, params) if every > 1 else None
        )
        return AccumulateState(
            jnp.zeros((), jnp.int32), jnp.zeros((), jnp.float32), total, inner.init(params)
        )

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, AccumulateState]:
        given = as_weight(extra.get("weight"))
        own = 1.0 if given is None else given
        weight = state.weight + own
        kept = updates if given is None else or_zeros(given != 0, updates)

        def added(g: Any, total: Any) -> Any:
            return (total + own * jnp.asarray(g, total.dtype)).astype(total.dtype) if is_numeric(g) else total

        total = None if every == 1 else jax.tree.map(added, kept, state.total)

        def close() -> tuple[Any, AccumulateState]:
            divisor = jnp.where(weight == 0, 1, weight)
            mean = kept
            if every > 1:
                mean = jax.tree.map(lambda g, t: t / divisor if is_numeric(g) else g, updates, total)
                mean = cast_like(mean, updates)
            handed_on = extra if given is None else {**extra, "weight": weight}
            with once_every(every):
                call = Call(inner, mean, state.inner, params, handed_on)
                axes.require_per_worker(updates, call.axis_names, extra)
                out, inner_state = call.run_if_weighted(mean, force=flushes_inner(extra, state.inner))
            return out, optax.tree.zeros_like(state._replace(inner=None))._replace(inner=inner_state)

        if every == 1:
            out, new_state = close()
            return out, jax.tree.map(vary_like, new_state, state)
        opened = AccumulateState(state.count + 1, weight.astype(jnp.float32), total, state.inner)
        return branch((opened.count >= every) | flush_of(extra), close, lambda zeros: (zeros[0], opened))

    return wrapper(init, update)
