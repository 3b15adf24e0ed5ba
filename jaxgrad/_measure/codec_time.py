"""Times one worker's update on the local device, with no link."""

import functools
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxgrad._dtypes import cast_like
from jaxgrad._measure.named import AXIS, RECIPES, Recipe
from jaxgrad._measure.shapes import Leaves, entries, sample_leaves
from jaxgrad._optimizers.rmsprop import rmsprop

# Enough entries to leave the caches, and on an accelerator to outweigh the launch of each kernel.
_SAMPLE_ON_CPU = 2**23
_SAMPLE_ON_ACCELERATOR = 2**26
_RATE = 1e-3
_WARM_UP = 2
_REPEATS = 5


class _Update(NamedTuple):
    tx: optax.GradientTransformation
    workers: int
    every: int

    def stack(self, tree: Any) -> Any:
        """A step of several workers has a worker axis, which changes what the compiler can do in place."""
        return jax.tree.map(lambda x: x[None], tree) if self.workers > 1 else tree

    def unstack(self, tree: Any) -> Any:
        """Undoes `stack`."""
        return jax.tree.map(lambda x: x[0], tree) if self.workers > 1 else tree


def codec_times(recipes: list[Recipe], leaves: Leaves, workers: int) -> dict[str, float]:
    """The seconds that each recipe's update takes beyond an optimizer alone, scaled up from a sample."""
    if not recipes:
        return {}
    on_cpu = jax.default_backend() == "cpu"
    sample = sample_leaves(leaves, _SAMPLE_ON_CPU if on_cpu else _SAMPLE_ON_ACCELERATOR)
    updates = [_Update(rmsprop(_RATE, momentum=RECIPES["dense"].momentum), 1, 1)]
    for recipe in recipes:
        # By all-to-all, a worker encodes about once and decodes twice, as if it gathered from two.
        peers = 2 if recipe.method(workers) == "all_to_all" else workers
        # The correction for different data does not run on this noise, but would hold buffers for all the peers.
        updates.append(_Update(recipe.build(_RATE, peers, iid=True), peers, recipe.every))
    with ThreadPoolExecutor() as pool:
        # Each compiles while the next is traced, and all are done before any is timed.
        steps = [pool.submit(_lower(update, sample).compile) for update in updates]
    noise = np.random.default_rng(0).standard_normal(2 * sample[0].size, np.float32).astype(sample[0].dtype)
    alone, *times = (
        _time(update, step.result(), sample, noise) for update, step in zip(updates, steps, strict=True)
    )
    scale = entries(leaves) / entries(sample)
    return {recipe.name: scale * max(0.0, each - alone) for recipe, each in zip(recipes, times, strict=True)}


def _lower(update: _Update, sample: Leaves) -> jax.stages.Lowered:
    # Nothing is mapped over, so the work is one worker's, and the others' payloads are copies of its own.
    @functools.partial(jax.vmap, in_axes=None, axis_name=AXIS, axis_size=update.workers)
    def step(carry: Any, grads: Any) -> Any:
        params, state = update.unstack(carry)
        updates, state = update.tx.update(grads, state, params)
        # Returned, so that the gradients can be donated: a real step works in their buffers too.
        return update.stack((optax.apply_updates(params, updates), state)), cast_like(updates, grads)

    def first_worker(carry: Any, grads: Any) -> Any:
        return jax.tree.map(lambda x: x[0], step(carry, grads))

    start = jax.eval_shape(lambda: _start(update, sample))
    return jax.jit(first_worker, donate_argnums=(0, 1)).lower(start, sample)


def _start(update: _Update, sample: Leaves) -> Any:
    params = [jnp.zeros(x.shape, x.dtype) for x in sample]
    return update.stack((params, update.tx.init(params)))


def _time(update: _Update, step: jax.stages.Compiled, sample: Leaves, noise: np.ndarray) -> float:
    carry, rng, times = _start(update, sample), np.random.default_rng(0), []
    for _ in range(_WARM_UP + max(_REPEATS, update.every)):
        # RMSprop turns a gradient that repeats into equal magnitudes, which is a selection's worst case.
        grads = [noise[rng.integers(x.size) :][: x.size].reshape(x.shape) for x in sample]
        grads = jax.block_until_ready([jnp.array(x) for x in grads])
        start = time.perf_counter()
        carry, grads = jax.block_until_ready(step(carry, grads))
        times.append(time.perf_counter() - start)
    # The median of a window would leave out its exchange.
    return (statistics.mean if update.every > 1 else statistics.median)(times[_WARM_UP:])
