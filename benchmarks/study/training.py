"""One training run, as one compiled program in which the workers are an axis of `vmap`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.study.task import Task, take
from jaxgrad._measure.named import AXIS

_EVALUATION_BATCH = 64


def schedule(peak: Any, steps: int) -> optax.Schedule:
    """Rises from zero over a sixteenth of the steps, and falls to zero along a cosine."""
    shape = optax.warmup_cosine_decay_schedule(0.0, 1.0, steps // 16, steps)
    return lambda count: peak * shape(count)


def loss(task: Task, params: Any, frozen: Any, batch: Any) -> jax.Array:
    """The mean cross-entropy, in nats."""
    return optax.softmax_cross_entropy_with_integer_labels(*task.predict(params, frozen, batch)).mean()


def evaluator(task: Task) -> Callable[[Any, Any], tuple[float, float]]:
    """A function from parameters and examples to their loss and their accuracy in percent."""
    frozen = jax.device_put(task.frozen)

    @jax.jit
    def score(params: Any, frozen: Any, batch: Any) -> jax.Array:
        logits, labels = task.predict(params, frozen, batch)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        return jnp.stack([losses, 100.0 * (logits.argmax(-1) == labels)])

    def evaluate(params: Any, examples: Any) -> tuple[float, float]:
        starts = range(0, len(jax.tree.leaves(examples)[0]), _EVALUATION_BATCH)
        scores = [score(params, frozen, take(examples, slice(i, i + _EVALUATION_BATCH))) for i in starts]
        mean_loss, accuracy = np.concatenate(scores, axis=1).mean(axis=1, dtype=float)
        return float(mean_loss), float(accuracy)

    return evaluate


def trainer(
    task: Task, build: Callable[[Any], Any], *, workers: int, batch_size: int, steps: int
) -> Callable[[Any, int], tuple[Any, jax.Array]]:
    """A function from a rate and a seed to the trained parameters and each step's training loss.

    `build` makes the transformation from the rate. Both are traced, so all of a recipe's runs compile once.
    The seed sets the first parameters and the batches, which are the same for every recipe.
    """

    @jax.jit
    @functools.partial(jax.vmap, in_axes=(0, None, None, None, None), axis_name=AXIS)
    def run(key: jax.Array, rate: Any, params: Any, frozen: Any, train: Any) -> Any:
        tx = build(rate)

        def step(carry: Any, key: jax.Array) -> Any:
            params, state = carry
            batch = task.draw(train, key, batch_size)
            value, grads = jax.value_and_grad(loss, argnums=1)(task, params, frozen, batch)
            updates, state = tx.update(grads, state, params)
            return (optax.apply_updates(params, updates), state), value

        (params, _), losses = jax.lax.scan(step, (params, tx.init(params)), jax.random.split(key, steps))
        return params, losses

    data = jax.device_put((task.frozen, task.train))

    def train(rate: Any, seed: int) -> tuple[Any, jax.Array]:
        keys = jax.random.split(jax.random.key(seed), workers)
        params, losses = run(keys, rate, task.init(np.random.default_rng(seed)), *data)
        return take(params, 0), losses.mean(axis=0)

    return train
