"""Named methods, each a short chain of the parts."""

import warnings
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.typing import ArrayLike

from jaxgrad import _checks
from jaxgrad._compress.compressor import Compressor
from jaxgrad._compress.error_feedback import error_feedback
from jaxgrad._compress.quantize import quantize
from jaxgrad._compress.top_k import top_k
from jaxgrad._dtypes import is_numeric, narrow, widen
from jaxgrad._kernels.varying import varying_axes
from jaxgrad._rmsprop import decay_weights, in_wide_dtype, scale_by_rate, scale_by_rmsprop
from jaxgrad._share import axes
from jaxgrad._share.exchange import as_weight
from jaxgrad._share.inner import if_weighted
from jaxgrad._share.local_steps import local_steps
from jaxgrad._share.share import share

# All-gather costs each worker more with every worker added, and beyond this many it no longer saves 100×.
MOST_WORKERS_FOR_ALL_GATHER = 4
# Leaves up to this size compete as one. Alone, each would get its share of the places whether it needs them or not.
POOL = 65536
WEIGHT_DECAY = 0.1
# One bit in place of 32, once in 32 steps, with scales rare enough to stay over 1,000×.
MULOCO_EVERY, MULOCO_BLOCK = 32, 4096


def recipe_method(workers: int) -> str:
    """The method that a recipe uses for sparse payloads."""
    return "all_gather" if workers <= MOST_WORKERS_FOR_ALL_GATHER else "all_to_all"


def recipe_signs(method: str, density: float | None = None, bits: int | None = 1) -> Compressor:
    """What `shared_rmsprop` sends by a method: by default, as many signs as still save 100×."""
    if density is None and method == "all_to_all":
        # The workers' first errors average out and the second does not, so the sum gets more of the bytes.
        return top_k(density=0.022, sum_density=0.06, bits=bits, pool=POOL)
    return top_k(density=0.0175 if density is None else density, bits=bits, pool=POOL)


def shared_rmsprop(
    learning_rate: optax.ScalarOrSchedule,
    *,
    axis_name: Hashable,
    density: float | None = None,
    bits: int | None = 1,
    decay: ArrayLike = 0.999,
    eps: ArrayLike = 1e-16,
    centered: bool = False,
    weight_decay: ArrayLike | None = None,
    method: str = "auto",
) -> optax.GradientTransformationExtraArgs:
    """The recommended recipe: each worker runs RMSprop, and they share the largest entries of its update.

    There is no momentum, because the residual already acts as one. The statistics are corrected for their
    start at zero, as Adam's are. Start from twice the rate that suits AdamW.

    Args:
        learning_rate: A number or a schedule.
        axis_name: The workers' axis.
        density: The fraction of each leaf that a worker sends on a step. By default 1.75%; by all-to-all
            2.2%, and 6% of the workers' sum. Leaves of up to 65,536 entries count as one, as by `top_k`'s `pool`.
        bits: The bits of each value sent, as for `top_k`.
        decay: As for `rmsprop`.
        eps: Is added under the root, so the default matches Adam's 1e-8.
        centered: As for `rmsprop`.
        weight_decay: Decoupled, as in AdamW: a step takes `learning_rate · weight_decay` of each parameter
            away. Every worker does that for itself, so it costs no bytes. By default 0.1, which needs
            `params` in `update`; without them there is none, and a warning. Pass 0 for parameters that must
            grow far beyond 1.
        method: As for `share`, except that `"auto"` moves to `"all_to_all"` above 4 workers.
    """

    def share_by(method: str) -> optax.GradientTransformationExtraArgs:
        return share(error_feedback(recipe_signs(method, density, bits)), axis_name=axis_name, method=method)

    methods = ("all_gather", "all_to_all") if method == "auto" else (method,)
    shares = {name: share_by(name) for name in methods}
    names = axes.names(axis_name)
    shrinkage = _checks.number("weight_decay", WEIGHT_DECAY if weight_decay is None else weight_decay, 0)

    def share_update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        chosen = recipe_method(axes.worker_count(axis_name)) if method == "auto" else method
        out, new_state = shares[chosen].update(updates, state, params, **extra)
        if params is None and weight_decay is None:
            warnings.warn(
                "shared_rmsprop was given no parameters, so it leaves out its weight decay. Call "
                "update(grads, state, params), or pass weight_decay=0.",
                stacklevel=2,
            )
        elif _checks.is_traced(shrinkage) or shrinkage:
            # The exchange counts the steps that had any weight, just as the schedule does.
            rate = learning_rate(state.count) if callable(learning_rate) else learning_rate
            if extra.get("weight") is not None:
                counted: Any = new_state
                rate = jnp.where(counted.count > state.count, rate, 0)
            out = _shrink(out, params, rate, shrinkage, names)
        return out, new_state

    # A worker without data leaves its statistics alone, but keeps pace with the others' schedule.
    local = optax.chain(
        if_weighted(scale_by_rmsprop(decay, eps, centered=centered, bias_correction=True)),
        if_weighted(scale_by_rate(learning_rate), over=names),
    )
    chain = optax.chain(
        in_wide_dtype(local), optax.GradientTransformationExtraArgs(shares[methods[0]].init, share_update)
    )

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        axes.require_per_worker(updates, names, extra)
        return chain.update(updates, state, params, **{**extra, "weight": as_weight(extra.get("weight"))})

    return optax.GradientTransformationExtraArgs(chain.init, update)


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


def diloco(
    inner: optax.GradientTransformation,
    every: int,
    *,
    axis_name: Hashable,
    outer_learning_rate: optax.ScalarOrSchedule = 0.7,
    outer_momentum: ArrayLike = 0.9,
    compressor: Compressor | None = None,
    method: str = "auto",
) -> optax.GradientTransformationExtraArgs:
    """DiLoCo: `local_steps` with Nesterov momentum on the workers' mean move.

    Args:
        inner: The optimizer that each worker runs; AdamW in the paper.
        every: The steps in a window.
        axis_name: The workers' axis.
        outer_learning_rate: The outer rate, or a schedule over windows.
        outer_momentum: The outer momentum, in [0, 1).
        compressor: Compresses the move.
        method: As for `share`.

    Reference: Douillard et al. 2023, arXiv:2311.08105.
    """
    momentum = _checks.number("outer_momentum", outer_momentum, 0, 1)
    outer = optax.chain(
        optax.trace(momentum, nesterov=True), scale_by_rate(outer_learning_rate, "outer_learning_rate")
    )
    return local_steps(inner, every, axis_name=axis_name, compressor=compressor, outer=outer, method=method)


def muon(learning_rate: optax.ScalarOrSchedule, weight_decay: ArrayLike) -> optax.GradientTransformation:
    """Muon for matrices and Adam for the other leaves, scaled so that one rate suits both."""
    rate = learning_rate if callable(learning_rate) else _checks.number("learning_rate", learning_rate, 0)
    decay = _checks.number("weight_decay", weight_decay, 0)
    return optax.contrib.muon(rate, ns_steps=3, beta=0.9, weight_decay=decay, consistent_rms=0.2)


def muloco(
    learning_rate: optax.ScalarOrSchedule,
    *,
    axis_name: Hashable,
    every: int = MULOCO_EVERY,
    weight_decay: ArrayLike = 0.1,
) -> optax.GradientTransformationExtraArgs:
    """The recipe for 1,000× fewer bytes: `diloco` with Muon on each worker, and one bit for each entry's move.

    Muon takes the leaves with two axes, and Adam the rest. The workers' parameters differ within a window, so
    end with `flush=True`, as for `local_steps`.

    Args:
        learning_rate: A number or a schedule, which counts steps.
        axis_name: The workers' axis.
        every: The steps in a window.
        weight_decay: Decoupled, as in AdamW, and only for the leaves with two axes.

    Reference: Thérien et al. 2025, arXiv:2505.23725.
    """
    return diloco(
        in_wide_dtype(optax.with_extra_args_support(muon(learning_rate, weight_decay))),
        every,
        axis_name=axis_name,
        outer_learning_rate=1.0,
        outer_momentum=0.6,
        compressor=error_feedback(quantize(1, block_size=MULOCO_BLOCK), decay=0.9),
        method="all_to_all",
    )
