"""The recipes' decoupled weight decay."""

from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgrad import _checks
from jaxgrad._dtypes import is_numeric, narrow, widen
from jaxgrad._kernels.intake import estimated_square
from jaxgrad._kernels.sharded import with_auto_axes
from jaxgrad._kernels.varying import varying_axes
from jaxgrad._optimizers.matrices import decay_mask
from jaxgrad._trees import for_each_leaf

WEIGHT_DECAY = 0.1


def check_weight_decay(weight_decay: Any) -> Any:
    """A user's `weight_decay`, where None stands for the default."""
    return _checks.number("weight_decay", WEIGHT_DECAY if weight_decay is None else weight_decay, 0)


def is_zero(weight_decay: Any) -> bool:
    """Whether there is known to be no decay."""
    return not _checks.is_traced(weight_decay) and weight_decay == 0


def decayed(
    updates: Any,
    params: Any,
    fraction: Any,
    mask: Any,
    matrices: Any,
    *,
    grads: Any = None,
    axis_names: tuple[Hashable, ...] = (),
) -> Any:
    """`updates − fraction · params` where `mask` is true. With none, for the matrices whose update is not all zeros.

    Args:
        updates: Before the decay.
        params: May be None if no leaf decays.
        fraction: The learning rate times the weight decay.
        mask: As the recipes take it.
        matrices: As `scale_by_soap` takes it.
        grads: If given, these and not `updates` show which leaves are all zeros.
        axis_names: The axes along which `fraction` is the same.
    """
    tree = updates if params is None else params
    decays = decay_mask(tree, matrices) if mask is None else for_each_leaf("mask", mask, tree)
    if params is None:
        if any(on is not False for on in jax.tree.leaves(decays)):
            raise ValueError(
                "The weight decay needs the parameters: call update(grads, state, params), or pass weight_decay=0."
            )
        return updates
    # It comes from each worker's own state, so `shard_map` cannot know that it is the same on all. Where the workers
    # hold one copy of the parameters, they exchange it to show that.
    common = {name for p in jax.tree.leaves(params) for name in set(axis_names) - varying_axes(p)}
    if unknown := tuple(name for name in axis_names if name in common & varying_axes(fraction)):
        fraction = lax.pmax(fraction, unknown)

    def one(update: Any, grad: Any, param: Any, on: Any) -> Any:
        if on is False or not is_numeric(update):
            return update
        return _less(update, param, fraction * (_moves(grad) if mask is None else on))

    return jax.tree.map(one, updates, updates if grads is None else grads, params, decays)


@jax.jit
def _moves(update: Array) -> Array:
    """Of a large leaf only an even grid is read, which saves a pass over it."""
    if not update.size:
        return jnp.array(False)
    return with_auto_axes(lambda x: estimated_square((x != 0).astype(jnp.float32)) > 0, jax.P(), update)


@jax.jit
def _less(update: Array, param: Array, fraction: Any) -> Array:
    wide = widen(update)
    return narrow(
        wide - jnp.asarray(fraction, wide.dtype) * param.astype(wide.dtype), update.dtype, saturate=True
    )
