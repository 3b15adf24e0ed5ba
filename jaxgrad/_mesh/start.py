"""The check that all workers start from the same parameters, which no exchange of updates would bring about."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgrad._checks import is_traced
from jaxgrad._kernels import sharded
from jaxgrad._mesh.workers import Workers

# Of a leaf's norm. Other hardware may round the same seed's values in another way.
_TOLERANCE = 1e-3


def require_equal(params: Any, workers: Workers, per_worker: bool) -> None:
    """Raises on all processes if the workers' values differ. It cannot look at shapes or tracers."""
    if workers.count == 1 or not (per_worker or workers.mesh.is_multi_process):
        return
    leaves = {
        jax.tree_util.keystr(path): x
        for path, x in jax.tree.leaves_with_path(params)
        if isinstance(x, jax.Array | np.ndarray)
        and not is_traced(x)
        and x.size
        and jnp.issubdtype(x.dtype, jnp.inexact)
    }
    if not leaves:
        return
    differs = _differs(list(leaves.values()), workers, per_worker)
    if not is_traced(differs) and (found := np.flatnonzero(differs.addressable_data(0))).size:
        raise ValueError(
            f"The workers start from different values of params{list(leaves)[found[0]]}, and would never meet. "
            "Give every process the same seed and weights, or make the copies by jaxgrad.replicate."
        )


@jax.jit(static_argnums=(1, 2))
def _differs(leaves: list[jax.Array], workers: Workers, per_worker: bool) -> jax.Array:
    def on_worker(leaves: list[jax.Array]) -> jax.Array:
        wide = [x.real.astype(jnp.float32) for x in leaves]
        own = jnp.array([[x.sum(), jnp.sqrt(jnp.sum(x * x))] for x in wide])
        everyone = lax.all_gather(own, workers.names)
        return (jnp.ptp(everyone, axis=0) > _TOLERANCE * everyone[:, :, 1:].max(axis=0)).any(axis=1)

    run = workers.auto.map(on_worker, (per_worker,), False)
    return sharded.with_auto_axes(run, jax.P(), leaves, mesh=workers.mesh.abstract_mesh)
