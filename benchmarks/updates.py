"""Whole updates: error feedback against one pass over memory, and RMSprop against optax and PyTorch."""

import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch

import jaxgrad
from benchmarks import inputs
from benchmarks.report import Row
from benchmarks.schemes import SCHEMES
from benchmarks.timing import Contender, donating, race
from benchmarks.torch_device import DEVICE, finished

_PASS = "`e += g`"
_ROUNDS = 15


def _matrix(values: np.ndarray) -> jax.Array:
    """As a layer's weights. A vector would hide what reshaping costs."""
    return jnp.asarray(values).reshape(4096, -1)


def _shifting(values: np.ndarray) -> Callable[[], jax.Array]:
    """New inputs, so that a residual does not just grow along one gradient."""
    x, shifts, roll = _matrix(values), itertools.count(step=100_003), jax.jit(jnp.roll)
    return lambda: roll(x, next(shifts))


def _updating(tx: optax.GradientTransformation, values: np.ndarray) -> Contender:
    return donating(tx.update, _shifting(values), tx.init(_matrix(values)))


def feedback_rows() -> list[Row]:
    """`error_feedback` of each compressor."""
    values = inputs.heavy_tailed()
    one_pass = donating(lambda g, e: (g, e + g), _shifting(values), 0 * _matrix(values))
    times = race({_PASS: one_pass, **{name: _updating(tx, values) for name, tx in SCHEMES.items()}}, _ROUNDS)
    return [Row(f"`{name}`", times[name], _PASS, times[_PASS], as_cost=True) for name in SCHEMES]


def _torch_step(values: np.ndarray, *, compiled: bool, foreach: bool) -> Contender:
    weights = torch.zeros(values.size, device=DEVICE, requires_grad=True)
    grads = torch.tensor(values, device=DEVICE)
    optimizer = torch.optim.RMSprop([weights], 0.01, centered=True, momentum=0.9, foreach=foreach)
    step = torch.compile(optimizer.step) if compiled else optimizer.step

    def prepare() -> Callable[[], None]:
        weights.grad = grads.clone()
        return lambda: finished(step())

    return prepare


def _jax_step(tx: optax.GradientTransformation, values: np.ndarray) -> Contender:
    """As PyTorch's step does, this also applies the update."""

    def step(grads: jax.Array, carry: tuple[jax.Array, optax.OptState]) -> tuple[jax.Array, object]:
        updates, state = tx.update(grads, carry[1])
        return grads, (optax.apply_updates(carry[0], updates), state)

    params = 0 * _matrix(values)
    return donating(step, _shifting(values), (params, tx.init(params)))


def rmsprop_rows() -> list[Row]:
    """Centered RMSprop with momentum. Eager PyTorch is shown in the faster of its two forms."""
    values, work = inputs.heavy_tailed(), "Centered RMSprop with momentum"
    times = race(
        {
            "jaxgrad": _jax_step(jaxgrad.rmsprop(0.01, centered=True, momentum=0.9), values),
            "optax": _jax_step(optax.rmsprop(0.01, centered=True, momentum=0.9), values),
            "PyTorch": _torch_step(values, compiled=False, foreach=False),
            "PyTorch, `foreach`": _torch_step(values, compiled=False, foreach=True),
            "PyTorch, `torch.compile`": _torch_step(values, compiled=True, foreach=True),
        },
        _ROUNDS,
    )
    ours, eager = times["jaxgrad"], min("PyTorch", "PyTorch, `foreach`", key=times.__getitem__)
    return [
        Row(work, ours, "optax", times["optax"], as_cost=True),
        *(Row(work, ours, peer, times[peer]) for peer in (eager, "PyTorch, `torch.compile`")),
    ]
