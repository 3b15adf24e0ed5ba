"""The model that trains over a link: eight layers of 1024 × 1024, and 64 examples a worker."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np

LAYERS, WIDTH, BATCH = 8, 1024, 64
RATE = 1e-4
WINDOW, LONG_WINDOW = 16, 128


def weights() -> list[np.ndarray]:
    """The first parameters, the same on every worker."""
    rng = np.random.default_rng(0)
    return [rng.normal(0, WIDTH**-0.5, (WIDTH, WIDTH)).astype(np.float32) for _ in range(LAYERS)]


def loss(params: Any, batch: Any, tanh: Callable[[Any], Any]) -> Any:
    """The squared error of reproducing the input, in JAX or PyTorch."""
    x = batch
    for matrix in params:
        x = tanh(x @ matrix)
    return ((x - batch) ** 2).mean()


def time_steps(steps: dict[str, tuple[Callable[[np.ndarray], Any], int]], rank: int) -> dict[str, float]:
    """The median ms of each step, given how often to run it. Both processes must call this alike.

    The steps take turns in three rounds, each of which starts with untimed steps.
    """
    rng = np.random.default_rng(rank)
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(3):
        for name, (step, count) in steps.items():
            for number in range(1 + count):
                batch = rng.standard_normal((BATCH, WIDTH), np.float32)
                start = time.perf_counter()
                step(batch)
                times[name] += [1e3 * (time.perf_counter() - start)] if number else []
    return {name: statistics.median(values) for name, values in times.items()}
