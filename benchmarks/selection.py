"""Exact top-k against `torch.topk` and `lax.top_k`."""

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import lax

from benchmarks import inputs
from benchmarks.report import Row
from benchmarks.timing import race
from benchmarks.torch_device import DEVICE, finished
from jaxgrad._kernels.select import largest as select


def _compare(name: str, values: np.ndarray, density: float) -> Row:
    k, x = round(density * values.size), jnp.asarray(values)
    # The peers are handed the magnitudes for free, and need not sort their result.
    magnitudes, tensor = jnp.abs(x), torch.tensor(np.abs(values), device=DEVICE)
    ours = jax.jit(lambda x: select.largest(x, k))
    theirs = jax.jit(lambda x: lax.top_k(x, k))

    expected = np.asarray(theirs(magnitudes)[1])
    found = np.asarray(ours(x)[0])
    np.testing.assert_array_equal(found[found < values.size], np.sort(expected[values[expected] != 0]))

    times = race(
        {
            "jaxgrad": lambda: lambda: ours(x),
            "lax.top_k": lambda: lambda: theirs(magnitudes),
            "torch.topk": lambda: lambda: finished(torch.topk(tensor, k, sorted=False)),
        },
        rounds=5,
    )
    own = times.pop("jaxgrad")
    peer = min(times, key=times.__getitem__)
    return Row(f"Top {100 * density:g}%, {name}", own, f"`{peer}`", times[peer])


def _against_one_read(name: str, values: np.ndarray, density: float) -> Row:
    """No exact selection can take less than one read of its input."""
    k, x = round(density * values.size), jnp.asarray(values)
    ours, read = jax.jit(lambda x: select.largest(x, k)), jax.jit(jnp.max)
    times = race({"jaxgrad": lambda: lambda: ours(x), "read": lambda: lambda: read(x)}, rounds=15)
    work = f"Top {100 * density:g}%, {name}"
    return Row(work, times["jaxgrad"], "one read, `x.max()`", times["read"], as_cost=True)


def rows() -> list[Row]:
    """Each row but the last shows the faster of the two peers."""
    realistic = inputs.realistic()
    cases = [(name, values, 0.01) for name, values in (realistic | inputs.hard()).items()]
    against_peers = [_compare(*case) for case in [*cases, ("heavy tails", realistic["heavy tails"], 0.001)]]
    return [*against_peers, _against_one_read("heavy tails", realistic["heavy tails"], 0.001)]
