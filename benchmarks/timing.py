"""Timing several contenders side by side."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax

# Does its untimed preparation, and returns the call to time.
Contender = Callable[[], Callable[[], Any]]


def race(contenders: Mapping[str, Contender], rounds: int) -> dict[str, float]:
    """Each contender's median time in ms, after a warm-up. They take turns, so that noise hits all alike."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(1 + rounds):
        for name, prepare in contenders.items():
            call = prepare()
            start = time.perf_counter()
            result = jax.block_until_ready(call())
            times[name].append(1e3 * (time.perf_counter() - start))
            del result  # Only now: returning its pages takes as long as a pass over them.
    return {name: statistics.median(values[1:]) for name, values in times.items()}


def donating(update: Callable[..., Any], inputs: Callable[[], Any], state: Any, *params: Any) -> Contender:
    """A contender that donates a new input and its last state to `update`, as a train step would."""
    step, held = jax.jit(update, donate_argnums=(0, 1)), [state]

    def prepare() -> Callable[[], Any]:
        grads = jax.block_until_ready(inputs())

        def call() -> Any:
            out, held[0] = step(grads, held[0], *params)
            return out, held[0]

        return call

    return prepare
