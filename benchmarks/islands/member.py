"""One process of a benchmark. It does what the last line on its standard input says, and prints JSON for each step.

The lines are `alone`, to train outside the run; `join`, to train in it; `enter`, to join it and wait; and `finish`.
"""

import functools
import hashlib
import json
import os
import queue
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxgrad
from benchmarks import mlp
from benchmarks.islands.site import Work
from examples import island as transformer

_compilations = []


def _note_compilation(event: str, seconds: float, **_: Any) -> None:
    if event.endswith("backend_compile_duration"):
        _compilations.append(seconds)


def _print(phase: str, **fields: Any) -> None:
    memory = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    common = {"phase": phase, "at": time.monotonic(), "compilations": len(_compilations), "memory": memory}
    print(json.dumps(common | fields), flush=True)


def _task(work: Work) -> tuple[Any, Callable[..., Any], Callable[[np.random.Generator], np.ndarray]]:
    """The first parameters, the loss, and a function that draws a batch."""
    if work.model == "transformer":
        return transformer.init(), transformer.loss_fn, functools.partial(transformer.sample, size=work.batch)
    return (
        jax.device_put(mlp.weights()),
        functools.partial(mlp.loss, tanh=jnp.tanh),
        lambda rng: rng.standard_normal((work.batch, mlp.WIDTH), np.float32),
    )


def _optimizer(work: Work) -> optax.GradientTransformation:
    if work.optimizer == "soap":
        return jaxgrad.island_soap(work.learning_rate)
    return jaxgrad.outbox(optax.scale_by_rms(bias_correction=True), work.learning_rate)


def main(run: str, work: Work) -> None:
    jax.monitoring.register_event_duration_secs_listener(_note_compilation)
    (params, loss_fn, sample), tx = _task(work), _optimizer(work)
    orders, rng = queue.SimpleQueue(), np.random.default_rng()
    threading.Thread(target=lambda: [orders.put(line.strip()) for line in sys.stdin], daemon=True).start()

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params: Any, state: Any, batch: jax.Array) -> Any:
        loss, grads = jax.value_and_grad(loss_fn)(params, batch)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss

    state = tx.init(params)
    _print("ready")
    step.lower(params, state, sample(rng)).compile()
    _print("compiled")
    phase, island = None, None
    while True:
        if phase in (None, "enter") or not orders.empty():
            if (phase := orders.get()) == "finish":
                break
            if island and phase == "alone":
                island.close()
                island = None
            elif not island and phase != "alone":
                island = jaxgrad.Island(run)
                params, state = island.join(params, state)
                _print("joined")
            continue
        began = time.monotonic()
        params, state, loss = step(params, state, sample(rng))
        if work.step_seconds:
            loss.block_until_ready()
            time.sleep(max(began + work.step_seconds - time.monotonic(), 0))
        if island:
            params, state = island.exchange(params, state)
        _print(phase, loss=float(loss), **({"step": island.step, **island.traffic} if island else {}))
    params = island.finish(params, state, timeout=300)
    digest = hashlib.sha256(b"".join(np.asarray(x).tobytes() for x in jax.tree.leaves(params))).hexdigest()
    loss = loss_fn(params, transformer.HELD_OUT if work.model == "transformer" else sample(rng))
    _print("finished", step=island.step, loss=float(loss), digest=digest)


if __name__ == "__main__":
    main(sys.argv[1], Work(**json.loads(sys.argv[2])))
