"""One of two processes that train the MLP through `fit`. Prints the figures of each named run as JSON."""

import functools
import itertools
import json
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.experimental import multihost_utils

import jaxgrad
from benchmarks import mlp
from benchmarks.mlp import LONG_WINDOW, WINDOW

_ON_AXIS: Any = {"axis_name": "workers", "iid": True}
_ADAMW = optax.adamw(mlp.RATE)
_WARM_UP = 10
RECIPES = {
    "adamw": _ADAMW,
    "shared_rmsprop": jaxgrad.shared_rmsprop(mlp.RATE, **_ON_AXIS),
    "delay": jaxgrad.shared_rmsprop(mlp.RATE, delay=1, **_ON_AXIS),
    "between": jaxgrad.local_steps(_ADAMW, 10**6, **_ON_AXIS, compressor=jaxgrad.best_of(64)),
    "muloco": jaxgrad.muloco(mlp.RATE, every=WINDOW, fragments=2, delay=1, **_ON_AXIS),
    "diloco": jaxgrad.diloco(
        _ADAMW, LONG_WINDOW, compressor=jaxgrad.error_feedback(jaxgrad.best_of(64)), **_ON_AXIS
    ),
}


class _Clock(jaxgrad.Listener):
    """The time and this process's examples between two steps, at which it waits for the device."""

    def __init__(self, first: int, last: int) -> None:
        self._steps, self.readings = (first, last), []

    def on_step(self, report: jaxgrad.Report) -> None:
        if report.step in self._steps:
            jax.block_until_ready(report.state)
            self.readings.append(
                (time.perf_counter(), float(report.state.model_state.addressable_data(0)[0]))
            )


def _batches(size: int) -> Iterator[np.ndarray]:
    return itertools.cycle(
        np.random.default_rng(jax.process_index()).standard_normal((8, size, mlp.WIDTH), "f4")
    )


def _loss(params: Any, batch: jax.Array, *, model_state: jax.Array) -> Any:
    return mlp.loss(params, batch, jnp.tanh), model_state + len(batch)


@functools.cache
def trainer(recipe: str, alone: bool) -> Any:
    """`init` and `step` on both machines, or on this one."""
    mesh = jax.sharding.Mesh(np.array(jax.local_devices() if alone else jax.devices()), ("workers",))
    return jaxgrad.data_parallel(_loss, RECIPES[recipe], mesh)


def _run(recipe: str, alone: bool, size: int, steps: int, first: int, balance: bool) -> list[float]:
    """The ms of a step, and this process's examples a second."""
    (init, step), clock = trainer(recipe, alone), _Clock(first, first + steps)
    state = init(mlp.weights(), model_state=0.0)
    jaxgrad.fit(
        step, state, _batches(size), steps=first + steps, listeners=[clock], progress=False, balance=balance
    )
    seconds, examples = np.diff(clock.readings, axis=0)[0]
    return [1e3 * seconds / steps, examples / seconds]


def _plain(size: int, steps: int) -> list[float]:
    """The same for AdamW under plain `jit`, with no jaxgrad in it."""

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params: Any, state: Any, batch: jax.Array) -> Any:
        updates, state = _ADAMW.update(jax.grad(mlp.loss)(params, batch, jnp.tanh), state, params)
        return optax.apply_updates(params, updates), state

    carry, times = (jax.device_put(mlp.weights()), _ADAMW.init(mlp.weights())), []
    for batch in itertools.islice(_batches(size), _WARM_UP + steps):
        carry = jax.block_until_ready(step(*carry, batch))
        times.append(time.perf_counter())
    seconds = (times[-1] - times[-1 - steps]) / steps
    return [1e3 * seconds, size / seconds]


def main(size: int, runs: list[str]) -> None:
    """A run is `recipe:steps`, and then any of `:alone`, `:slow` (a busy loop on the second core) and `:balance`."""
    jaxgrad.initialize()
    # Gloo waits only 30 seconds for a first exchange, and runs alone can end further apart.
    multihost_utils.sync_global_devices("start")
    found = []
    for recipe, steps, *flags in (run.split(":") for run in runs):
        hog = (
            subprocess.Popen([sys.executable, "-c", "while 1: pass"])
            if "slow" in flags and jax.process_index()
            else None
        )
        # The first step that a process sits out compiles another program.
        first = LONG_WINDOW if "balance" in flags else _WARM_UP
        alone, balance = "alone" in flags, "balance" in flags
        found.append(
            _plain(size, int(steps))
            if recipe == "plain"
            else _run(recipe, alone, size, int(steps), first, balance)
        )
        print(recipe, *flags, f"{found[-1][0]:.0f} ms, {found[-1][1]:.0f} examples/s", file=sys.stderr)
        if hog:
            hog.kill()
            hog.wait()
        multihost_utils.sync_global_devices(f"run {len(found)}")
    print(json.dumps(multihost_utils.process_allgather(np.float32(found)).swapaxes(0, 1).tolist()))


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
