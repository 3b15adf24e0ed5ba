"""Makes all workers skip a step together under `optax.apply_if_finite`."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax

from jaxgrad._mesh.workers import Workers


def sync_apply_if_finite(
    tx: optax.GradientTransformation, workers: Workers
) -> optax.GradientTransformationExtraArgs:
    """`tx`. If it is an `optax.apply_if_finite`, one worker's NaN makes all skip the step."""
    inner = optax.with_extra_args_support(tx)

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> Any:
        if isinstance(state, optax.ApplyIfFiniteState) and workers.count > 1:
            updates = finite_on_all_or_none(updates, workers.names)
        return inner.update(updates, state, params, **extra)

    return optax.GradientTransformationExtraArgs(inner.init, update)


@jax.jit(static_argnums=1)
def finite_on_all_or_none(grads: Any, axis_names: tuple[str, ...]) -> Any:
    """The gradients, or only NaN if any worker has a NaN or inf. `agreement` knows this by its name."""
    is_finite = jnp.array([jnp.isfinite(x).all() for x in jax.tree.leaves(grads)]).all()
    all_are = lax.pmin(is_finite.astype(jnp.int32), axis_names) == 1
    return jax.tree.map(
        lambda x: jnp.where(all_are, x, jnp.nan) if jnp.issubdtype(x.dtype, jnp.inexact) else x, grads
    )
