"""Each recipe's bytes. This is a process of its own, because virtual devices would slow the training down."""

import functools
import subprocess
import sys
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxgrad
from benchmarks.study.results import Results
from benchmarks.study.settings import SETTINGS, Setting
from jaxgrad._measure.named import AXIS, RECIPES, Recipe


def complete(results: Results) -> None:
    """Adds the bytes of every recipe that has been tuned."""
    if _missing(results):
        subprocess.run([sys.executable, "-m", "benchmarks.study.sent", results.path], check=True)


def _missing(results: Results) -> list[tuple[str, str]]:
    def pairs(kind: str) -> set[tuple[str, str]]:
        return {(record["setting"], record["recipe"]) for record in results.find(kind)}

    return sorted(pairs("tuned") - pairs("bytes"))


def _bytes_per_step(recipe: Recipe, params: Any, setting: Setting) -> float:
    """Read from the update as it compiles for real devices, one a worker."""
    tx = recipe.build(1.0, setting.workers)
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")[: setting.workers]), (AXIS,))

    @jax.shard_map(mesh=mesh, in_specs=jax.P(AXIS), out_specs=jax.P(AXIS))
    def update(*stacked: Any) -> Any:
        return jax.tree.map(lambda x: x[None], tx.update(*jax.tree.map(lambda x: x[0], stacked)))

    arguments = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((setting.workers, *x.shape), x.dtype),
        (params, jax.eval_shape(tx.init, params), params),
    )
    # It never runs, so its machine code need not be fast.
    compiled = jax.jit(update).lower(*arguments).compile({"xla_backend_optimization_level": 0})
    return recipe.mean_bytes(jaxgrad.traffic(compiled), setting.steps)


def _main(results: Results) -> None:
    jax.config.update("jax_num_cpu_devices", max(SETTINGS[name].workers for name, _ in _missing(results)))
    params = functools.cache(lambda load: load().init(np.random.default_rng(0)))
    for name, recipe in _missing(results):
        sent = _bytes_per_step(RECIPES[recipe], params(SETTINGS[name].load), SETTINGS[name])
        results.add("bytes", setting=name, recipe=recipe, per_step=round(sent, 1))


if __name__ == "__main__":
    _main(Results(Path(sys.argv[1])))
