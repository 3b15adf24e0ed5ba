"""What `shared_rmsprop` and `shared_soap` have in common: an optimizer on each worker, sharing, and weight decay."""

import warnings
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.typing import ArrayLike

from jaxgrad import _checks
from jaxgrad._compress.compressor import Compressor, rules_of
from jaxgrad._compress.rules import Rules
from jaxgrad._dtypes import is_numeric, narrow, widen
from jaxgrad._kernels.intake import drafted
from jaxgrad._kernels.platforms import may_be_sharded
from jaxgrad._kernels.varying import varying_axes
from jaxgrad._optimizers.inputs import on_any_tree
from jaxgrad._optimizers.rmsprop import decay_weights, in_wide_dtype, scale_by_rate
from jaxgrad._share import axes
from jaxgrad._share import delay as delays
from jaxgrad._share.inner import if_weighted, wrapper
from jaxgrad._share.sharing import Sharing
from jaxgrad._share.weights import as_weight, flush_of
from jaxgrad._trees import for_each_leaf

# All-gather costs each worker more with every worker added, and beyond this many it no longer saves 100×.
MOST_WORKERS_FOR_ALL_GATHER = 4
# Leaves up to this size compete as one. Alone, each would get its share of the places whether it needs them or not.
POOL = 65536
WEIGHT_DECAY = 0.1
# With a delay, a worker runs ahead by this much of what its unsent work will add to the mean. More trains worse.
_LEAD = 0.6


def recipe_method(workers: int) -> str:
    """The method that a recipe uses for sparse payloads."""
    return "all_gather" if workers <= MOST_WORKERS_FOR_ALL_GATHER else "all_to_all"


def share_own_updates(
    name: str,
    optimizer: optax.GradientTransformation,
    learning_rate: optax.ScalarOrSchedule,
    compressor_for: Callable[[str], Compressor],
    *,
    axis_name: Hashable,
    weight_decay: ArrayLike | None,
    mask: Any,
    method: str,
    delay: int,
    elementwise: bool,
) -> optax.GradientTransformationExtraArgs:
    """Shares each worker's `−learning_rate · optimizer(g)`, and then decays the weights.

    Args:
        name: The recipe's, for a warning.
        optimizer: Scales a worker's gradient, and skips a call of weight zero.
        learning_rate: As the recipes take it, as for `axis_name`, `weight_decay`, `mask` and `method`.
        compressor_for: The compressor for a method.
        axis_name: The workers' axis.
        weight_decay: None for the default, which is left out if there are no parameters.
        mask: Which leaves decay, or None for all.
        method: `"auto"` stands for `recipe_method`.
        delay: As the recipes take it.
        elementwise: Whether `optimizer` is so cheap that an accelerator had better run it twice than store its result.
    """
    methods = ("all_gather", "all_to_all") if method == "auto" else (method,)
    rules = {each: rules_of(compressor_for(each)) for each in methods}

    def choose(workers: int) -> tuple[Rules, str]:
        chosen = recipe_method(workers) if method == "auto" else method
        return rules[chosen], chosen

    sharing = Sharing(choose, axis_name)
    names = axes.names(axis_name)
    shrinkage = _checks.number("weight_decay", WEIGHT_DECAY if weight_decay is None else weight_decay, 0)
    # A worker without data leaves its statistics alone, but keeps pace with the others' schedule.
    local = in_wide_dtype(
        optax.chain(
            optimizer,
            if_weighted(scale_by_rate(learning_rate), over=names),
        )
    )

    own_update = jax.jit(local.update)  # Traced once, for the update and for its draft.

    def init(params: Any) -> Any:
        return local.init(params), delays.init(sharing, params, lead=True) if delay else sharing.init(params)

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        axes.require_per_worker(updates, names, extra)
        weight, (before, shared) = as_weight(extra.get("weight")), state
        new_shared: Any
        if delay:
            out, new_shared, updates = delays.arrive(sharing, updates, shared)
            own, after = own_update(updates, before, weight=weight)
            out, new_shared = delays.leave(sharing, out, own, new_shared, weight, flush_of(extra))
        else:
            own, after = own_update(updates, before, weight=weight)
            is_whole = not any(map(may_be_sharded, jax.tree.leaves(updates)))
            draft = (
                own_update(*drafted((updates, before)), weight=None)[0] if elementwise and is_whole else None
            )
            out, new_shared = sharing.run(own, shared, *sharing.gain(weight), draft)
        if params is None and weight_decay is None:
            warnings.warn(
                f"{name} was given no parameters, so it leaves out its weight decay. Call "
                "update(grads, state, params), or pass weight_decay=0.",
                stacklevel=3,
            )
        elif _checks.is_traced(shrinkage) or shrinkage:
            # The exchange counts the steps that had any weight, just as the schedule does.
            rate = learning_rate(shared.count) if callable(learning_rate) else learning_rate
            rate = rate if weight is None else jnp.where(new_shared.count > shared.count, rate, 0)
            common = params
            if delay and params is not None:
                common = jax.tree.map(
                    lambda u, p, lead: p - lead if is_numeric(u) else p, out, params, shared.lead
                )
            out = _shrink(out, common, rate, shrinkage, mask, names)
        if delay:
            out, new_shared = delays.run_ahead(out, params, new_shared, _LEAD / axes.worker_count(axis_name))
        return out, (after, new_shared)

    return (wrapper if delays.check_delay(delay) else on_any_tree)(init, update)


def _shrink(
    updates: Any, params: Any, rate: Any, weight_decay: Any, mask: Any, names: tuple[Hashable, ...]
) -> Any:
    """`updates − rate · weight_decay · params`."""
    if params is None:  # Fine only if the decay is zero, and `decay_weights` sees to that.
        return decay_weights(weight_decay).update(updates, optax.EmptyState())[0]
    fraction = rate * weight_decay
    # It comes from each worker's own state, so `shard_map` cannot know that it is the same on all. Where the workers
    # hold one copy of the parameters, they exchange it to show that.
    common = {name for p in jax.tree.leaves(params) for name in set(names) - varying_axes(p)}
    if unknown := tuple(name for name in names if name in common & varying_axes(fraction)):
        fraction = lax.pmax(fraction, unknown)
    decays = for_each_leaf("mask", True if mask is None else mask, params)
    return jax.tree.map(
        lambda u, p, on: _less(u, p, fraction * on) if is_numeric(u) else u, updates, params, decays
    )


@jax.jit
def _less(update: Array, param: Array, fraction: Any) -> Array:
    wide = widen(update)
    return narrow(
        wide - jnp.asarray(fraction, wide.dtype) * param.astype(wide.dtype), update.dtype, saturate=True
    )
