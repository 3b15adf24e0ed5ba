"""The time by the clock to reach a dense run's final loss on the MLP. Run as a module, this is one of two processes."""

import functools
import json
import math
import os
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks import link, mlp, overlap
from benchmarks.report import Row

DENSE_STEPS = 48
RATE = 1e-3  # Of 3e-4, 1e-3 and 3e-3, the best for the dense run.
SMOOTHED = 4  # The last steps, whose mean loss counts.
_OURS = {"shared_rmsprop": "`shared_rmsprop`", "delay": "`shared_rmsprop(delay=1)`"}
RANKS = (4, 32)

Train = Callable[[np.ndarray], float]


def jax_trainer(name: str) -> Train:
    import jax
    import jax.numpy as jnp
    import optax

    import jaxgrad

    jaxgrad.initialize()
    pmean = optax.stateless(lambda grads, _: jax.lax.pmean(grads, "workers"))
    ours = jaxgrad.shared_rmsprop(
        RATE, axis_name="workers", weight_decay=0, iid=True, delay=int(name == "delay")
    )
    tx = optax.chain(pmean, optax.adam(RATE)) if name == "dense" else ours
    init, step = jaxgrad.data_parallel(functools.partial(mlp.loss, tanh=jnp.tanh), tx)
    state = [init(mlp.weights())]
    rows = jax.NamedSharding(state[0].step.sharding.mesh, jax.P("workers"))

    def train(batch: np.ndarray) -> float:
        state[0], metrics = step(state[0], jax.make_array_from_process_local_data(rows, batch), average=False)
        return float(metrics.loss.addressable_data(0)[0])

    return train


def torch_trainer(rank: int) -> Train:
    import torch

    from benchmarks import link_torch

    link_torch.start()
    return link_torch.powersgd(rank, functools.partial(torch.optim.Adam, lr=RATE, fused=True))


def _trained(name: str, size: int, steps: int) -> list[tuple[float, float]]:
    """After each step, the seconds since before the first was compiled, and this process's loss."""
    train = torch_trainer(int(name)) if name.isdigit() else jax_trainer(name)
    rng, start = np.random.default_rng(int(os.environ["RANK"])), time.perf_counter()
    losses = (train(rng.standard_normal((size, mlp.WIDTH), np.float32)) for _ in range(steps))
    return [(time.perf_counter() - start, loss) for loss in losses]


def rows() -> list[Row]:
    """The others get three times the dense run's steps. One that does not get there shows as infinite."""
    size = overlap.batch_size()

    def run(name: Any, steps: int = 3 * DENSE_STEPS) -> list[tuple[float, float]]:
        found = link.run_pair(
            overlap.RATE, __name__, name, size, steps, round_trip_ms=50, env=link.KEEP_MEMORY
        )
        windows = (found[end - SMOOTHED : end] for end in range(SMOOTHED, steps + 1))
        return [(each[-1][0], statistics.fmean(loss for _, loss in each)) for each in windows]

    dense_seconds, goal = run("dense", DENSE_STEPS)[-1]

    def seconds(name: Any) -> float:
        return next((at for at, loss in run(name) if loss <= goal), math.inf)

    hook_seconds, rank = min((seconds(rank), rank) for rank in RANKS)
    peers = {"dense `pmean`": dense_seconds, f"PyTorch DDP, PowerSGD rank {rank}": hook_seconds}
    ours = {f"50 ms: {title}, to dense's final loss": seconds(name) for name, title in _OURS.items()}
    return [Row(work, own, *peer, "s") for work, own in ours.items() for peer in peers.items()]


if __name__ == "__main__":
    print(json.dumps(_trained(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))))
