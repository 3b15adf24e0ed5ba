"""One of two JAX processes that train the MLP. Prints the ms of each kind of step as JSON."""

import functools
import json
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

import jaxgrad
from benchmarks import mlp


def trainer(tx: optax.GradientTransformation) -> Callable[[np.ndarray], Any]:
    """A function that trains on this process's batch, and waits for the result."""
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("workers",))
    init, step = jaxgrad.data_parallel(functools.partial(mlp.loss, tanh=jnp.tanh), tx, mesh, allow_drift=True)
    state = [init(mlp.weights())]

    def train(batch: np.ndarray) -> None:
        rows = jax.make_array_from_process_local_data(jax.NamedSharding(mesh, jax.P("workers")), batch)
        state[0], _ = jax.block_until_ready(step(state[0], rows))

    return train


def main(dense_steps: int) -> None:
    jaxgrad.initialize()
    pmean = optax.stateless(lambda grads, _: lax.pmean(grads, "workers"))
    steps = {
        "none": (trainer(jaxgrad.rmsprop(mlp.RATE)), 12),
        "shared_rmsprop": (trainer(jaxgrad.shared_rmsprop(mlp.RATE, axis_name="workers", iid=True)), 12),
        "pmean": (trainer(optax.chain(pmean, jaxgrad.rmsprop(mlp.RATE))), dense_steps),
    }
    print(json.dumps(mlp.time_steps(steps, jax.process_index())))


if __name__ == "__main__":
    main(int(sys.argv[1]))
