"""The text task by the clock, on two real processes. Run as a module, this is one of the two."""

import functools
import json
import sys
import time
from typing import Any

import jax
import numpy as np

import jaxgrad
from benchmarks import link
from benchmarks.study import training
from benchmarks.study.results import Results
from benchmarks.study.settings import SEEDS, SETTINGS
from benchmarks.study.task import Task
from jaxgrad._measure.named import AXIS, RECIPES

BITS_PER_SECOND = 1e8
_SETTING = SETTINGS["text"]
_WORKERS = 2
_EVALUATIONS = 16


def complete(results: Results, recipe: str) -> None:
    """Times one recipe, at the rate that it was given on 4 workers with the same total batch."""
    if not results.find("clock", recipe=recipe):
        rate = results.find("tuned", setting="text", recipe=recipe)[0]["rate"]
        timed = link.run_pair(BITS_PER_SECOND, "benchmarks.study.clock", recipe, rate)
        results.add("clock", recipe=recipe, rate=rate, **timed)


def _own_batches(task: Task) -> np.ndarray:
    size = _SETTING.workers * _SETTING.batch_size // _WORKERS
    keys = jax.random.split(jax.random.key(SEEDS[0]), (_WORKERS, _SETTING.steps))[jax.process_index()]
    return np.asarray(
        jax.jit(jax.vmap(lambda key, data: task.draw(data, key, size), (0, None)))(keys, task.train)
    )


def _train(recipe: str, rate: float) -> dict[str, Any]:
    """The clock runs from before compilation. Evaluations wait until it has stopped."""
    task = _SETTING.load()
    batches = _own_batches(task)
    jax.block_until_ready(jax.pmap(lambda x: jax.lax.psum(x, AXIS), AXIS)(np.ones(1)))  # Both are ready.

    start, seconds, kept = time.perf_counter(), [], []
    mesh = jax.sharding.Mesh(np.array(jax.devices()), (AXIS,))
    tx = RECIPES[recipe].build(training.schedule(rate, _SETTING.steps), _WORKERS)
    init, step = jaxgrad.data_parallel(
        lambda params, batch: training.loss(task, params, None, batch), tx, mesh
    )
    place = functools.partial(jax.make_array_from_process_local_data, jax.NamedSharding(mesh, jax.P(AXIS)))
    state = init(task.init(np.random.default_rng(SEEDS[0])))
    for number, batch in enumerate(batches, 1):
        state, _ = jax.block_until_ready(step(state, place(batch)))
        if number == 1 or number % (_SETTING.steps // _EVALUATIONS) == 0:
            kept.append(jax.tree.map(lambda x: np.array(x.addressable_data(0))[0], state.params))
            seconds.append(round(time.perf_counter() - start, 2))

    evaluate = training.evaluator(task)
    return {"seconds": seconds, "test": [round(evaluate(params, task.test)[0], 4) for params in kept]}


if __name__ == "__main__":
    jaxgrad.initialize()
    print(json.dumps(_train(sys.argv[1], float(sys.argv[2]))))
