"""Leaves that are alike share their compiled code, so that compile time does not grow with a model's depth."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgrad._compress.codec import Leaf
from jaxgrad._compress.intake import Intake, take_in
from jaxgrad._compress.rules import Feedback
from jaxgrad._compress.scheme import Scheme
from jaxgrad._kernels import platforms
from jaxgrad._kernels.schedule import LARGE, after, hidden, is_cpu, stored


def stack(trees: Sequence[Any]) -> Any:
    """Stacks trees of one structure along a new first axis."""
    return jax.tree.map(lambda *rows: jnp.stack(rows), *trees)


def _row_of(x: Array, index: Any) -> Array:
    # Not `dynamic_index_in_dim`, which is a call of its own for the partitioner to work through.
    start = [index] + [np.zeros((), jnp.result_type(index))] * (x.ndim - 1)
    return lax.squeeze(lax.dynamic_slice(x, start, (1, *x.shape[1:]), allow_negative_indices=False), [0])


@jax.jit(inline=True)
def row(tree: Any, index: Any) -> Any:
    """One row of a stacked tree."""
    return jax.tree.map(lambda x: _row_of(x, index), tree)


@dataclasses.dataclass(frozen=True)
class Group:
    """Leaves with the same rule, size and dtype. What belongs to each of them is stacked, a row a leaf.

    Attributes:
        dtype: That of the updates, and so of the outputs.
        totals: Those of `take_in`, flat. Large ones are listed: stacking would copy them.
        finite: Whether each of this worker's updates is finite.
        squares: Their squared norms.
    """

    scheme: Scheme
    feedback: Feedback | None
    leaf: Leaf
    positions: np.ndarray
    dtype: np.dtype
    totals: Array | list[Array]
    states: Any
    finite: Array
    squares: Array

    def _at(self, position: Any) -> Leaf:
        return dataclasses.replace(self.leaf, _position=position)

    def map_rows(self, fn: Callable[..., Any], *stacked: Any) -> Any:
        """Stacks `fn(leaf, *rows)`."""
        if self.positions.size == 1:
            return stack([fn(self._at(self.positions[0]), *row(stacked, 0))])
        return jax.vmap(lambda position, *rows: fn(self._at(position), *rows))(self.positions, *stacked)

    def map_totals(self, fn: Callable[..., Any], *stacked: Any) -> Any:
        """Stacks `fn(leaf, total, *rows)`, and compiles `fn` once."""
        if not isinstance(self.totals, list):
            return self.map_rows(fn, self.totals.reshape(-1, *self.leaf.shape), *stacked)
        totals = [total.reshape(self.leaf.shape) for total in self.totals]
        if len(totals) == 1:
            return self.map_rows(fn, jnp.stack(totals), *stacked)
        # Under `jit`, it is traced once for both platforms.
        one = jax.jit(lambda position, *args: fn(self._at(position), *args))

        def at_once() -> Any:
            return jax.vmap(one)(self.positions, jnp.stack(totals), *stacked)

        def in_turn(args: Any) -> Any:
            # Each leaf in turn lands in one buffer that stays in cache. Stacking would double the memory.
            index, position, rows = args
            return one(position, lax.switch(index, [lambda x=x: x for x in totals]), *rows)

        turns = (np.arange(len(totals), dtype=np.int32), self.positions, stacked)
        return platforms.choose(cpu=lambda: lax.map(in_turn, turns), accelerator=at_once)

    def finish_leaves(self, fn: Callable[..., Any], finite: Array, *stacked: Any) -> list[Any]:
        """Lists `fn(leaf, total, finite, *rows)`, a leaf's output and its residual."""
        indices = hidden(range(self.positions.size))
        if not isinstance(self.totals, list):
            results = self.map_rows(fn, self.totals, finite, *stacked)
            return [row(results, i) for i in indices]

        # A large leaf gets its own code, which can work in place. It is at least traced and compiled once.
        @jax.jit
        def one(index: Array, total: Array, finite: Array, stacked: Any) -> Any:
            position, finite, rows = row((self.positions, finite, stacked), index)
            return fn(self._at(position), total, finite, *rows)

        results, on_cpu = [], is_cpu()
        for index, total in zip(indices, self.totals, strict=True):
            # One after another, so that the caller can apply an output and the next can reuse its buffer.
            ready = after(finite, results[-1][0], on_cpu) if results else finite
            results.append(one(index, total, ready, stacked))
        return results


def make_group(
    scheme: Scheme,
    feedback: Feedback | None,
    leaf: Leaf,
    positions: Sequence[int],
    arrays: Sequence[tuple[Array, Array | None]],
    states: Sequence[Any],
    gain: Array | None,
    active: Any,
) -> Group:
    """Takes in the leaves at `positions`, each given as its update and residual."""

    def one(update: Array, residual: Array | None) -> Intake:
        return take_in(update, residual, gain, feedback and feedback.decay, active, leaf.dtype)

    if leaf.size <= LARGE:
        totals, *facts = jax.vmap(one)(*stack(jax.tree.map(jnp.ravel, arrays)))
    else:
        residuals = stored(jax.tree.map(jnp.ravel, [residual for _, residual in arrays]))
        taken = [one(stored(x).ravel(), e) for (x, _), e in zip(arrays, residuals, strict=True)]
        totals, facts = [each.total for each in taken], stack([each[1:] for each in taken])
    places, dtype = np.array(positions, np.int32), arrays[0][0].dtype
    return Group(scheme, feedback, leaf, places, dtype, totals, stack(states), *facts)
