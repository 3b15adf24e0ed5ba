"""Running a transformation alone, or on several workers under each of JAX's three maps."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

AXIS = "workers"
MAPS = ("shard_map", "pmap", "vmap")


def mesh_of(workers):
    return Mesh(np.array(jax.devices()[:workers]), (AXIS,))


def row(tree, index=0):
    return jax.tree.map(lambda x: x[index], tree)


def stacked(tree, workers):
    return jax.tree.map(lambda x: jnp.stack([x] * workers), tree)


def on_workers(fn, workers, how="shard_map", mesh=None):
    """`fn` of one worker's values, as a function of arrays with a leading worker axis."""
    if how == "pmap":
        return jax.pmap(fn, AXIS, devices=jax.devices()[:workers])
    if how == "vmap" or (mesh is None and workers > jax.device_count()):  # As on one GPU.
        return jax.jit(jax.vmap(fn, axis_name=AXIS))

    def one(*args):
        return jax.tree.map(lambda x: x[None], fn(*row(args)))

    return jax.jit(jax.shard_map(one, mesh=mesh or mesh_of(workers), in_specs=P(AXIS), out_specs=P(AXIS)))


class Team:
    """Workers that each hold a state of `tx`. Inputs and outputs have a leading worker axis."""

    def __init__(self, tx, params, workers, how="shard_map"):
        self.workers = workers
        self.params = to_numpy(stacked(params, workers))
        self.state = to_numpy(stacked(tx.init(params), workers))
        self.step = on_workers(lambda g, s, p, extra: tx.update(g, s, p, **extra), workers, how)

    def __call__(self, grads, **extra):
        extra = {name: np.broadcast_to(value, self.workers) for name, value in extra.items()}
        out, self.state = to_numpy(self.step(grads, self.state, self.params, extra))
        return out

    def train(self, grads, **extra):
        out = self(grads, **extra)
        self.params = jax.tree.map(lambda p, u: (p + u).astype(p.dtype), self.params, out)
        return self.params


def to_numpy(tree):
    return jax.tree.map(np.asarray, tree)


def run_alone(tx, inputs):
    """The outputs for a sequence of inputs, stacked on the first axis, and the last state."""

    def step(state, x):
        return tx.update(x, state)[::-1]

    inputs = jax.tree.map(jnp.asarray, inputs)
    state, outputs = jax.jit(lambda xs: jax.lax.scan(step, tx.init(row(xs)), xs))(inputs)
    return to_numpy(outputs), to_numpy(state)


def once(tx, x):
    x = jnp.asarray(x)
    return np.asarray(tx.update(x, tx.init(x))[0])


def heavy_tailed(seed, *shape):
    return np.random.default_rng(seed).standard_t(3, shape).astype(np.float32)
