"""The recommended recipe."""

import warnings
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.typing import ArrayLike

from jaxgrad import _checks
from jaxgrad._compress.compressor import Compressor, rules_of
from jaxgrad._compress.error_feedback import error_feedback
from jaxgrad._compress.rules import Rules
from jaxgrad._compress.schemes.best_of import best_of
from jaxgrad._compress.schemes.top_k import top_k
from jaxgrad._dtypes import is_numeric, narrow, widen
from jaxgrad._kernels.intake import drafted
from jaxgrad._kernels.varying import varying_axes
from jaxgrad._optimizers.rmsprop import decay_weights, in_wide_dtype, scale_by_rate, scale_by_rmsprop
from jaxgrad._share import axes
from jaxgrad._share.inner import if_weighted
from jaxgrad._share.share import Sharing
from jaxgrad._share.weights import as_weight

# All-gather costs each worker more with every worker added, and beyond this many it no longer saves 100×.
MOST_WORKERS_FOR_ALL_GATHER = 4
# Leaves up to this size compete as one. Alone, each would get its share of the places whether it needs them or not.
POOL = 65536
WEIGHT_DECAY = 0.1


class _OneBit(int):
    """The default of `bits`, which only as an object differs from a 1 that the caller passed."""


_UNSET = _OneBit(1)


def recipe_method(workers: int) -> str:
    """The method that a recipe uses for sparse payloads."""
    return "all_gather" if workers <= MOST_WORKERS_FOR_ALL_GATHER else "all_to_all"


def _compressor(method: str, density: float | None, bits: int | None) -> Compressor:
    """By all-to-all, the workers' first errors average out and the second does not, so the sum gets more bytes."""
    if density is None and bits is _UNSET:
        return best_of(64, sum_m=16, sum_gain=1.25, pool=POOL)
    if density is None and method == "all_to_all":
        return top_k(density=0.022, sum_density=0.06, bits=bits, pool=POOL)
    return top_k(density=0.0175 if density is None else density, bits=bits, pool=POOL)


def shared_rmsprop(
    learning_rate: optax.ScalarOrSchedule,
    *,
    axis_name: Hashable,
    density: float | None = None,
    bits: int | None = _UNSET,
    decay: ArrayLike = 0.999,
    eps: ArrayLike = 1e-16,
    centered: bool = False,
    weight_decay: ArrayLike | None = None,
    method: str = "auto",
) -> optax.GradientTransformationExtraArgs:
    """The recommended recipe: each worker runs RMSprop, and they share the largest entries of its update.

    It sends `best_of(64, sum_m=16, sum_gain=1.25, pool=65536)` with error feedback. A call that passes `density`
    or `bits` sends exact `top_k` instead, with the same pool.

    There is no momentum, because the residual already acts as one. The statistics are corrected for their
    start at zero, as Adam's are. Start from twice the rate that suits AdamW.

    Args:
        learning_rate: A number or a schedule.
        axis_name: The workers' axis.
        density: For `top_k`, the fraction of each leaf that a worker sends on a step. With `bits` alone it is
            1.75%; by all-to-all 2.2%, and 6% of the workers' sum.
        bits: For `top_k`, the bits of each value sent.
        decay: As for `rmsprop`.
        eps: Is added under the root, so the default matches Adam's 1e-8.
        centered: As for `rmsprop`.
        weight_decay: Decoupled, as in AdamW: a step takes `learning_rate · weight_decay` of each parameter
            away. Every worker does that for itself, so it costs no bytes. By default 0.1, which needs
            `params` in `update`; without them there is none, and a warning. Pass 0 for parameters that must
            grow far beyond 1.
        method: As for `share`, except that `"auto"` moves to `"all_to_all"` above 4 workers.

    Returns:
        A transformation whose output is `share` of each worker's `−learning_rate · g / sqrt(v + eps)`, less
        `learning_rate · weight_decay · params`. If `shard_map` holds one copy of the parameters for all workers,
        a scheduled rate adds an all-reduce of one number.
    """
    methods = ("all_gather", "all_to_all") if method == "auto" else (method,)
    rules = {name: rules_of(error_feedback(_compressor(name, density, bits))) for name in methods}

    def choose(workers: int) -> tuple[Rules, str]:
        chosen = recipe_method(workers) if method == "auto" else method
        return rules[chosen], chosen

    sharing = Sharing(choose, axis_name)
    names = axes.names(axis_name)
    shrinkage = _checks.number("weight_decay", WEIGHT_DECAY if weight_decay is None else weight_decay, 0)
    # A worker without data leaves its statistics alone, but keeps pace with the others' schedule.
    local = in_wide_dtype(
        optax.chain(
            if_weighted(scale_by_rmsprop(decay, eps, centered=centered, bias_correction=True)),
            if_weighted(scale_by_rate(learning_rate), over=names),
        )
    )

    own_update = jax.jit(local.update)  # Traced once, for the update and for its draft.

    def init(params: Any) -> Any:
        return local.init(params), sharing.init(params)

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        axes.require_per_worker(updates, names, extra)
        weight, (before, shared) = as_weight(extra.get("weight")), state
        own, after = own_update(updates, before, weight=weight)
        draft, _ = own_update(*drafted((updates, before)), weight=None)
        out, new_shared = sharing.run(own, shared, weight, draft)
        if params is None and weight_decay is None:
            warnings.warn(
                "shared_rmsprop was given no parameters, so it leaves out its weight decay. Call "
                "update(grads, state, params), or pass weight_decay=0.",
                stacklevel=2,
            )
        elif _checks.is_traced(shrinkage) or shrinkage:
            # The exchange counts the steps that had any weight, just as the schedule does.
            rate = learning_rate(shared.count) if callable(learning_rate) else learning_rate
            rate = rate if weight is None else jnp.where(new_shared.count > shared.count, rate, 0)
            out = _shrink(out, params, rate, shrinkage, names)
        return out, (after, new_shared)

    return optax.GradientTransformationExtraArgs(init, update)


def _shrink(updates: Any, params: Any, rate: Any, weight_decay: Any, names: tuple[Hashable, ...]) -> Any:
    """`updates − rate · weight_decay · params`."""
    if params is None:  # Fine only if the decay is zero, and `decay_weights` sees to that.
        return decay_weights(weight_decay).update(updates, optax.EmptyState())[0]
    fraction = rate * weight_decay
    # It comes from each worker's own state, so `shard_map` cannot know that it is the same on all. Where the workers
    # hold one copy of the parameters, they exchange it to show that.
    common = {name for p in jax.tree.leaves(params) for name in set(names) - varying_axes(p)}
    if unknown := tuple(name for name in names if name in common & varying_axes(fraction)):
        fraction = lax.pmax(fraction, unknown)
    return jax.tree.map(lambda u, p: _less(u, p, fraction) if is_numeric(u) else u, updates, params)


@jax.jit
def _less(update: Array, param: Array, fraction: Any) -> Array:
    wide = widen(update)
    return narrow(
        wide - jnp.asarray(fraction, wide.dtype) * param.astype(wide.dtype), update.dtype, saturate=True
    )
