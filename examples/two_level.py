"""Two levels: gradients are averaged densely within a machine, and travel compressed between machines.

Alone, it divides its devices into two pretend machines. For real ones, start one process on each, as
`jaxgrad launch --nproc-per-node 2 examples/two_level.py` does on this one. With only one GPU, set
`JAX_PLATFORMS=cpu`.
"""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh

import jaxgrad

STEPS = 300

Batch = tuple[np.ndarray, np.ndarray]


def loss_fn(params: list[jax.Array], batch: Batch) -> jax.Array:
    x, y = batch
    return jnp.mean((jnp.tanh(x @ params[0]) @ params[1] - y) ** 2)


def batches(seed: int) -> Iterator[Batch]:
    teacher = np.random.default_rng(0).normal(size=(64, 8)) / 8
    rng = np.random.default_rng([1, seed])
    while True:
        x = rng.normal(size=(64, 64))
        yield x, np.tanh(x @ teacher)


def main() -> None:
    jax.config.update("jax_num_cpu_devices", 4)
    jaxgrad.initialize()
    # A row of the mesh is one machine, and one worker.
    devices = sorted(jax.devices(), key=lambda device: device.process_index)
    mesh = Mesh(np.reshape(devices, (max(jax.process_count(), 2), -1)), ("machines", "local"))

    tx = jaxgrad.shared_rmsprop(optax.cosine_decay_schedule(3e-3, STEPS), axis_name="machines")
    init, step = jaxgrad.data_parallel(loss_fn, tx, mesh, axis_name="machines")
    rng = np.random.default_rng(0)
    state = init([rng.normal(size=(64, 256)) / 8, np.zeros((256, 8))])

    state = jaxgrad.fit(step, state, batches(seed=jax.process_index()), steps=STEPS)
    loss = loss_fn(jaxgrad.unreplicate(state.params), next(batches(seed=jax.process_count())))
    if jax.process_index() == 0:
        print(f"held-out loss: {loss:.4f}")
        print(
            f"each device holds {state.params[0].addressable_data(0).size} of the first layer's 16384 weights"
        )


if __name__ == "__main__":
    main()
