"""Running a case, and storing and comparing what it gave."""

import json
import math
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

from tests.released.cases import AXIS

FIXTURES = Path(__file__).parent / "fixtures"
FILE = FIXTURES / "trajectories.npz"
SMALL = {
    "a": ((6, 8), np.float32),
    "b": ((6, 8), np.float32),
    "c": ((4, 12), np.float32),
    "half": ((11,), jnp.bfloat16),
    "z": ((7,), np.complex64),
}
LARGE = {"a": ((257, 259), np.float32), "b": ((257, 259), np.float32), "c": ((4, 12), np.float32)}
NAMED = {"kernel": ((6, 8), np.float32), "bias": ((8,), np.float32), "embedding": ((8, 4), np.float32)}
MOST_ENTRIES, PROJECTIONS = 4096, 6


def inputs(case, seed):
    """The parameters, and the gradients and extra arguments with leading axes for the worker and the step."""
    rng = np.random.RandomState(seed)  # NumPy promises that this generator's numbers never change.

    def draw(*leading, scale=1.0):
        tree = {}
        for name, (shape, dtype) in (LARGE if case.large else NAMED if case.named else SMALL).items():
            x = scale * rng.standard_t(5, (*leading, *shape))
            tree[name] = (x + 1j * rng.standard_t(5, x.shape) if dtype == np.complex64 else x).astype(dtype)
        return tree

    calls = (case.workers, case.steps)
    params, grads, extra = draw(), draw(*calls, scale=case.gradient_scale), {}
    if case.nan:
        grads["a"][-1, 1, 2, 3] = np.nan
    if case.weighted:
        extra["weight"] = rng.uniform(0.5, 3, calls).astype(np.float32)
        extra["weight"][0, 1] = 0
    if case.flush:
        extra["flush"] = np.broadcast_to(np.arange(case.steps) == case.steps - 1, calls)
    return params, grads, extra


def runner(case):
    """A function from `inputs` to every worker's outputs and last state, by the path of each leaf."""
    tx = case.make()

    def step(carry, given):
        (params, state), (grads, extra) = carry, given
        updates, state = tx.update(grads, state, params, **extra)
        return (optax.apply_updates(params, updates), state), updates

    def worker(start, given):
        (_, state), outputs = jax.lax.scan(step, start, given)
        return {"outputs": outputs, "state": state}

    @jax.jit
    def run(params, *given):
        start = params, tx.init(params)
        if case.workers == 1:
            return worker(start, jax.tree.map(lambda x: x[0], given))
        starts = jax.tree.map(lambda x: jnp.broadcast_to(x, (case.workers, *x.shape)), start)
        return jax.vmap(worker, axis_name=AXIS)(starts, given)

    return lambda given: by_path(run(*given))


def by_path(tree):
    return {jax.tree_util.keystr(path): np.asarray(x) for path, x in jax.tree.leaves_with_path(tree)}


def forms(leaves):
    return {path: f"{x.dtype}{list(x.shape)}" for path, x in leaves.items()}


def digest(x):
    """A leaf as flat float32, with NaN for all that is not finite. A large matrix becomes a few projections."""
    if math.prod(x.shape[-2:]) > MOST_ENTRIES:
        size = math.prod(x.shape[-2:])
        x = x.reshape(-1, size) @ np.random.RandomState(0).normal(0, size**-0.5, (size, PROJECTIONS))
    x = np.stack([x.real, x.imag], axis=-1) if np.iscomplexobj(x) else x
    x = x.astype(np.float32).ravel()
    return np.where(np.isfinite(x), x, np.nan)


def digests(leaves):
    return {path: digest(x) for path, x in leaves.items()}


def differences(actual, expected, tolerance):
    """A line for each leaf whose digests differ by more than `tolerance` of its largest value."""
    found = []
    for path, old in expected.items():
        # A residual is a difference, so its rounding errors are those of the inputs, which are of order 1.
        scale = np.nanmax(np.abs(old), initial=1.0 if "residual" in path else 0.0)
        new = actual[path]
        wrong = np.flatnonzero(~np.isclose(new, old, rtol=0, atol=tolerance * scale, equal_nan=True))
        if wrong.size:
            first = wrong[0]
            found.append(
                f"{path}: {wrong.size} of {old.size} differ; [{first}] is {new[first]}, not {old[first]}"
            )
    return found


def write(recorded, path=FILE):
    """Adds each case's seed and leaves to the file. One array a case keeps it small."""
    index = read_index(path)
    with np.load(path) as file:
        arrays = {name: file[name] for name in index}
    for name, (seed, leaves) in recorded.items():
        values = digests(leaves)
        index[name] = {"seed": seed, "forms": forms(leaves), "sizes": [x.size for x in values.values()]}
        arrays[name] = np.concatenate(list(values.values()))
    np.savez_compressed(path, index=json.dumps(index).encode(), **arrays)


def read_index(path=FILE):
    with np.load(path) as file:
        return json.loads(file["index"].item())


def read(name, path=FILE):
    """A case's seed, and the forms and digests of its leaves."""
    entry = read_index(path)[name]
    with np.load(path) as file:
        values = np.split(file[name], np.cumsum(entry["sizes"])[:-1])
    return entry["seed"], entry["forms"], dict(zip(entry["forms"], values, strict=True))
