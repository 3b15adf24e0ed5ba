"""`local_steps`: each worker trains alone, and they average every so often."""

from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxgrad import _checks
from jaxgrad._compress.compressor import Compressor, rules_of
from jaxgrad._compress.rules import ALL_DENSE
from jaxgrad._dtypes import cast_like, is_numeric, narrow, wide_dtype, widen
from jaxgrad._share import axes
from jaxgrad._share.inner import Call, branch, select, wrapper
from jaxgrad._share.share import Sharing
from jaxgrad._share.weights import as_weight, total_weight
from jaxgrad._timing.window import LocalStepsState, flush_of, flushes_inner, once_every


def _is_floating(x: Any) -> bool:
    return jnp.issubdtype(jax.typeof(x).dtype, jnp.inexact)


def _average(state: Any, weight: Any, axis_name: Hashable) -> Any:
    """The state with its floating leaves averaged over the workers."""
    floating = jax.tree.map(lambda x: x if _is_floating(x) else None, state)
    dense = Sharing(lambda _: (ALL_DENSE, "psum"), axis_name)
    mean, _ = dense.run(floating, dense.init(floating), weight)
    return jax.tree.map(lambda old, new: old if new is None else new, state, mean)


def local_steps(
    inner: optax.GradientTransformation,
    every: int,
    *,
    axis_name: Hashable,
    compressor: Compressor | None = None,
    outer: optax.GradientTransformation | None = None,
    average_state: bool = False,
    method: str = "auto",
) -> optax.GradientTransformationExtraArgs:
    """Runs `inner` on each worker's own parameters, and every `every` steps brings the workers together.

    The workers average how far they moved from an anchor, and the update takes each to the new anchor. So it
    comes last in a chain, `init` needs the real parameters, and its updates are at least float32. With
    `update(..., weight=w)` each worker counts by its window's total weight. `update(..., flush=True)` ends the
    window early, and must agree across workers.

    Args:
        inner: The optimizer that each worker runs.
        every: The steps in a window.
        axis_name: The workers' axis.
        compressor: Compresses the move.
        outer: An optimizer for the anchor, whose gradient is minus the mean move. None takes the mean itself.
        average_state: Also averages `inner`'s floating state, dense.
        method: As for `share`.

    Returns:
        A transformation whose output within a window is `inner`'s. At its end, with `Δ` the mean of the workers'
        compressed `params + update − anchor`, it takes `anchor' = anchor + outer(−Δ)` and returns `anchor' − params`.
        The workers then agree up to one rounding.

    Reference: Stich 2018, arXiv:1805.09767.
    """
    _checks.transformation("inner", inner)
    every = _checks.static_integer("every", every, 1)
    rules = rules_of(compressor)
    sharing = Sharing(lambda _: (rules, method), axis_name)
    outer = optax.scale(-1.0) if outer is None else outer
    _checks.transformation("outer", outer)

    def init(params: Any) -> Any:
        # A copy, so that the parameters and the state can both be donated.
        anchor = jax.tree.map(lambda p: jnp.array(p, wide_dtype(p)) if _is_floating(p) else None, params)
        count, weight = jnp.zeros((), jnp.int32), jnp.zeros((), jnp.float32)
        return LocalStepsState(
            count, weight, anchor, inner.init(params), outer.init(anchor), sharing.init(anchor)
        )

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        if params is None:
            raise ValueError("local_steps needs the parameters: call update(grads, state, params).")
        axes.require_per_worker(updates, axes.names(axis_name), extra)
        given = as_weight(extra.get("weight"))
        call = Call(
            inner, updates, state.inner, params, extra if given is None else {**extra, "weight": given}
        )
        local, inner_state = call.run_if_weighted(updates, force=flushes_inner(extra, state.inner))
        local = jax.tree.map(
            lambda u, p: jnp.asarray(u, wide_dtype(p)) if is_numeric(u) else u, local, params
        )
        weight = (state.weight + (1 if given is None else given)).astype(jnp.float32)
        opened = state._replace(count=state.count + 1, weight=weight, inner=inner_state)

        def moved(p: Any, u: Any, anchor: Any) -> Any:
            # From the anchor as the parameters hold it: rounding to their dtype is no move of the worker's.
            start = None if anchor is None else widen(narrow(anchor, jax.typeof(p).dtype, saturate=False))
            return None if start is None else (widen(p) - start) + u

        def close() -> tuple[Any, LocalStepsState]:
            shared_weight = None if given is None else weight
            with once_every(every):
                move = jax.tree.map(moved, params, local, state.anchor)
                move, exchanged = sharing.run(move, state.exchange, shared_weight)
                averaged = _average(inner_state, shared_weight, axis_name) if average_state else inner_state
                active = True if given is None else total_weight(weight, axis_name) != 0
            change, outer_state = outer.update(optax.tree.scale(-1, move), state.outer, state.anchor)
            anchor = optax.apply_updates(state.anchor, change)
            out = jax.tree.map(lambda p, u, a: u if a is None else a - widen(p), params, local, anchor)
            zero = jnp.zeros(())
            closed = cast_like(LocalStepsState(zero, zero, anchor, averaged, outer_state, exchanged), state)
            unmoved = opened._replace(count=closed.count)
            return (out, closed) if given is None else select(active, (out, closed), (local, unmoved))

        return branch((opened.count >= every) | flush_of(extra), close, lambda _: (local, opened))

    return wrapper(init, update)
