"""One small network in each framework, as the trees that its users hand to an optimizer."""

import functools
from typing import Any, NamedTuple

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp

from tests.ecosystem.flax_support import skip_if_nnx_lags_behind_jax
from tests.workers import heavy_tailed

FRAMEWORKS = ("plain", "linen", "nnx", "equinox")


class Model(NamedTuple):
    params: Any  # What `init` gets.
    arrays: Any  # What has a gradient.
    given: Any = lambda arrays: arrays  # What `update` gets as the parameters.


class _Counted(eqx.Module):
    layer: eqx.nn.Linear
    calls: jax.Array
    activation: Any


@functools.cache
@jax.ensure_compile_time_eval()
def model(framework):
    """Each has a 6 × 8 matrix and a vector."""
    if framework == "plain":
        params = {"w": jnp.asarray(heavy_tailed(0, 6, 8)), "b": [jnp.ones(8), None]}
        return Model(params, params)
    if framework == "linen":
        kernel = nn.with_partitioning(nn.initializers.normal(1), (None, None))
        params = nn.Dense(8, kernel_init=kernel).init(jax.random.key(0), jnp.ones(6))
        return Model(params, params)
    if framework == "equinox":  # Its integers get a state but no gradient, and its function is no array.
        whole = _Counted(eqx.nn.Linear(8, 6, key=jax.random.key(0)), jnp.zeros(3, int), jax.nn.relu)
        arrays, rest = eqx.partition(whole, eqx.is_inexact_array)
        return Model(eqx.filter(whole, eqx.is_array), arrays, lambda arrays: eqx.combine(arrays, rest))
    skip_if_nnx_lags_behind_jax()
    from flax import nnx

    params = nnx.state(nnx.Linear(6, 8, rngs=nnx.Rngs(0)), nnx.Param)
    return Model(params, params)
