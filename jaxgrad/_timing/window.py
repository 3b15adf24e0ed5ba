"""Windows: the steps between two exchanges."""

import contextlib
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxgrad._compress.state import CompressorState
from jaxgrad._trees import nodes


class AccumulateState(NamedTuple):
    """State of `accumulate`."""

    count: Array  # The calls in the open window.
    weight: Array  # Their total weight.
    total: Any  # Their weighted sum. None if the window is one call long.
    inner: Any


class LocalStepsState(NamedTuple):
    """State of `local_steps`."""

    count: Array  # The calls in the open window.
    weight: Array  # Their total weight.
    anchor: Any  # The parameters at the last exchange, the same on every worker.
    inner: Any
    outer: Any
    exchange: CompressorState


def has_window(state: Any) -> bool:
    """Whether an optimizer's state has a window, open or not."""
    return any(nodes(state, (AccumulateState, LocalStepsState)))


def open_window(state: Any) -> Array | None:
    """Whether any window in an optimizer's state holds calls, or None if the state has no window."""
    flags = [window.count > 0 for window in nodes(state, (AccumulateState, LocalStepsState))]
    return functools.reduce(jnp.logical_or, flags) if flags else None


def flush_of(extra: dict[str, Any]) -> Any:
    """A user's `flush=`, as a boolean scalar."""
    flush = extra.get("flush")
    if flush is not None and jnp.ndim(flush):
        raise ValueError(f"flush must be one boolean, got the shape {jnp.shape(flush)}.")
    return False if flush is None else jnp.asarray(flush, bool)


def flushes_inner(extra: dict[str, Any], inner_state: Any) -> Any:
    """Whether this call must reach a window inside, even if it has no weight."""
    is_open = open_window(inner_state)
    return False if is_open is None else is_open & flush_of(extra)


def once_every(every: int) -> contextlib.AbstractContextManager[Any]:
    """Marks the code that ends a window, so that `traffic` can average its collectives."""
    return jax.named_scope(f"jaxgrad_every_{every}")
