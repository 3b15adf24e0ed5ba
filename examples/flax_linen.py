"""Flax Linen: a `TrainState` with a jaxgrad transformation, and batch statistics.

Run it with `python examples/flax_linen.py`. It uses every accelerator, or else four virtual CPU devices.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn
from flax.training import train_state

import jaxgrad

STEPS = 300


class Model(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        x = nn.BatchNorm(use_running_average=not train, momentum=0.9)(nn.Dense(32, use_bias=False)(x))
        return nn.Dense(32)(jnp.tanh(x))


class TrainState(train_state.TrainState):
    batch_stats: Any


@functools.partial(jax.pmap, axis_name="workers", donate_argnums=0)
def step(state: TrainState, x: jax.Array) -> tuple[TrainState, jax.Array]:
    def loss_fn(params: Any) -> tuple[jax.Array, Any]:
        variables = {"params": params, "batch_stats": state.batch_stats}
        y, changed = state.apply_fn(variables, x, train=True, mutable="batch_stats")
        return jnp.mean((y - jnp.tanh(x)) ** 2), changed["batch_stats"]

    (loss, batch_stats), grads = jax.value_and_grad(loss_fn, has_aux=True)(state.params)
    return state.apply_gradients(grads=grads, batch_stats=batch_stats), loss


def main(workers: int) -> Any:
    model, rng = Model(), np.random.default_rng(0)
    variables = model.init(jax.random.key(0), jnp.zeros((1, 32)), train=False)
    tx = jaxgrad.shared_rmsprop(optax.cosine_decay_schedule(1e-2, STEPS), axis_name="workers")
    state = jaxgrad.replicate(TrainState.create(apply_fn=model.apply, tx=tx, **variables), workers)
    for i, x in enumerate(rng.normal(size=(STEPS, workers, 64, 32)), 1):
        state, loss = step(state, x)
        if i == 1 or i % 20 == 0:
            print(f"step {i}: loss {np.mean(np.asarray(loss)):.4f}")

    # Each worker has its own statistics. They are averaged here, once, and do not travel on every step.
    batch_stats = jaxgrad.unreplicate(state.batch_stats, average=True)
    variables = {"params": jaxgrad.unreplicate(state.params), "batch_stats": batch_stats}
    x = rng.normal(size=(256, 32))
    print(f"held out: loss {np.mean((model.apply(variables, x, train=False) - np.tanh(x)) ** 2):.4f}")
    return state.params


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)
    main(jax.device_count())
