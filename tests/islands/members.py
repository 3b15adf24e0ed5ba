"""A small problem for whole islands: least squares, whose optimum is known."""

import functools
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxgrad as jg

TARGET = {"b": np.linspace(-1, 1, 8, dtype=np.float32), "w": np.eye(16, 8, dtype=np.float32)}
SGD = jg.outbox(optax.identity(), 0.05)
COMPRESSOR = jg.best_of(4, pool=1000)


def first_params(seed=0, dtype=np.float32):
    rng = np.random.default_rng(seed)
    return {name: jnp.asarray(rng.normal(size=x.shape), dtype) for name, x in TARGET.items()}


def distance(params):
    return max(np.abs(np.asarray(params[name], np.float32) - x).max() for name, x in TARGET.items())


@functools.partial(jax.jit, static_argnums=0, donate_argnums=(1, 2))
def step(tx, params, state):
    updates, state = tx.update(
        jax.tree.map(lambda p, x: p - x.astype(p.dtype), params, TARGET), state, params
    )
    return optax.apply_updates(params, updates), state


class Trainer:
    """An island with its parameters and state."""

    def __init__(self, run, params=None, tx=SGD, **options):
        self.run, self.tx, params = run, tx, first_params() if params is None else params
        self.island = jg.Island(run, **{"compressor": COMPRESSOR, "fewer_bytes": 0, **options})
        self.params, self.state = self.island.join(params, tx.init(params))

    def train(self, steps=1):
        for _ in range(steps):
            self.params, self.state = self.island.exchange(*step(self.tx, self.params, self.state))
            time.sleep(0.001)
        return self

    def finish(self, **options):
        self.params = self.island.finish(self.params, self.state, **options)
        return self.params


def until(condition, then=lambda: time.sleep(0.01)):
    """The limit only keeps a failure from hanging."""
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline
        then()
