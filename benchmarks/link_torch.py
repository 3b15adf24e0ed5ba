"""One of two PyTorch DDP processes that train the MLP. Prints the ms of a step under each hook as JSON."""

import functools
import json
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

from benchmarks import mlp

_RMSPROP = functools.partial(torch.optim.RMSprop, lr=mlp.RATE, alpha=0.9)


class Model(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weights = torch.nn.ParameterList(torch.tensor(w) for w in mlp.weights())

    def forward(self, batch: torch.Tensor) -> torch.Tensor:
        return mlp.loss(self.weights, batch, torch.tanh)


def trainer(
    hook: Any = None, state: Any = None, bucket_mb: int = 4, optimize: Any = _RMSPROP
) -> Callable[[np.ndarray], float]:
    """With a bucket for each layer, DDP overlaps the exchange with the backward pass."""
    model = torch.nn.parallel.DistributedDataParallel(
        Model(), bucket_cap_mb=bucket_mb, gradient_as_bucket_view=True, init_sync=False
    )
    if hook:
        model.register_comm_hook(state, hook)
    optimizer = optimize(model.parameters())

    def train(batch: np.ndarray) -> float:
        optimizer.zero_grad()
        (loss := model(torch.from_numpy(batch))).backward()
        optimizer.step()
        return loss.item()

    return train


def powersgd(rank: int, optimize: Any = _RMSPROP) -> Callable[[np.ndarray], float]:
    """In one bucket: on Gloo, the hook's chained all-reduces of several buckets can cross and hang."""
    state = powerSGD_hook.PowerSGDState(None, matrix_approximation_rank=rank, start_powerSGD_iter=2)
    state.iter = state.start_powerSGD_iter  # Skips the dense warm-up.
    return trainer(powerSGD_hook.powerSGD_hook, state, bucket_mb=100, optimize=optimize)


def start() -> None:
    """Joins the other process."""
    torch.set_num_threads(1)
    dist.init_process_group("gloo")


def main(dense_steps: int) -> None:
    start()
    steps = {
        "no hook": (trainer(), dense_steps),
        "fp16 hook": (trainer(default_hooks.fp16_compress_hook), dense_steps),
        "PowerSGD rank 1": (powersgd(1), 6),
        "PowerSGD rank 4": (powersgd(4), 6),
    }
    print(json.dumps(mlp.time_steps(steps, dist.get_rank())))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]))
