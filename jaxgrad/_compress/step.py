"""One update of a compressor: from a tree to groups of leaves, and from their results back to a tree."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxgrad._compress import pools
from jaxgrad._compress.codec import Leaf
from jaxgrad._compress.groups import Group, make_group, row
from jaxgrad._compress.route import Outcome
from jaxgrad._compress.rules import Feedback, Rules
from jaxgrad._compress.scheme import Scheme
from jaxgrad._dtypes import cast_like, is_numeric, wide_dtype, wide_zeros
from jaxgrad._kernels.schedule import stored
from jaxgrad._kernels.varying import vary_like

_LARGEST_LEAF = 2**31 - 2**16  # Indices are int32, with room for padding.


class CompressorState(NamedTuple):
    """State of a compressor, alone or inside `share`. A field that does not apply is None."""

    count: Array
    residual: Any  # What each leaf has not sent yet.
    codec: Any  # The codec's own state for each leaf.
    update_norm: Array | None  # The norm of the last input.
    density: Array | None  # The share of the entries that the last payloads carried.


def describe(array: Any, scheme: Scheme) -> tuple[Scheme, Leaf] | None:
    """The scheme that handles an array and how it sees it, or None if there is nothing to compress."""
    shape = jax.typeof(array).shape
    if not is_numeric(array) or 0 in shape:
        return None
    if jnp.iscomplexobj(array):
        shape = (*shape[:-1], 2 * shape[-1]) if shape else (2,)
    leaf = Leaf(shape, jnp.finfo(wide_dtype(array)).dtype)
    scheme = scheme.for_leaf(leaf)
    if scheme.sparse and leaf.size > _LARGEST_LEAF:
        raise ValueError(f"A leaf of {leaf.size:,} entries is too large to index: split it into several.")
    return scheme, dataclasses.replace(leaf, shape=(leaf.size,)) if scheme.flat else leaf


def _as_real(x: Any) -> Array:
    return jnp.stack([x.real, x.imag], axis=-1) if jnp.iscomplexobj(x) else jnp.asarray(x)


def _as_leaf(x: Array, model: Any) -> Array:
    if not jnp.iscomplexobj(model):
        return x.reshape(jnp.shape(model))
    pairs = x.reshape(*jnp.shape(model), 2)
    return jax.lax.complex(pairs[..., 0], pairs[..., 1])


_seen: contextvars.ContextVar[list[tuple[Rules, Any]] | None] = contextvars.ContextVar("seen", default=None)


@contextlib.contextmanager
def record_inits() -> Iterator[list[tuple[Rules, Any]]]:
    """Collects the rules and parameters of every `init` inside it: a chain shows its parts in no other way."""
    seen: list[tuple[Rules, Any]] = []
    token = _seen.set(seen)
    try:
        yield seen
    finally:
        _seen.reset(token)


def init_state(rules: Rules, params: Any) -> CompressorState:
    """The state before the first update."""
    if (seen := _seen.get()) is not None:
        seen.append((rules, params))
    arrays, structure = jax.tree.flatten(params)
    residuals, states = [], []
    for position, (array, (scheme, feedback)) in enumerate(
        zip(arrays, rules.for_leaves(params), strict=True)
    ):
        residuals.append(wide_zeros(array) if feedback and is_numeric(array) else None)
        found = describe(array, scheme)
        states.append(found and found[0].init(dataclasses.replace(found[1], _position=position)))
    schemes, feedbacks = zip(*rules.by_label.values(), strict=True)
    return CompressorState(
        count=jnp.zeros((), jnp.int32),
        residual=structure.unflatten(residuals) if any(feedbacks) else None,
        codec=structure.unflatten(states) if any(type(s).init is not Scheme.init for s in schemes) else None,
        update_norm=jnp.zeros((), jnp.float32) if any(feedbacks) else None,
        density=jnp.zeros((), jnp.float32) if any(s.sparse for s in schemes) else None,
    )


def _per_leaf(structure: Any, tree: Any) -> list[Any]:
    return [None] * structure.num_leaves if tree is None else structure.flatten_up_to(tree)


def _check(array: Any, residual: Array | None) -> None:
    if residual is not None and residual.shape != jnp.shape(array):
        raise ValueError(
            f"An update has the shape {jnp.shape(array)} and its residual {residual.shape}. Call init on "
            "one worker's parameters, and give update one worker's state, without the worker axis."
        )
    aval = jax.typeof(array)
    if is_numeric(array) and aval.size and any(axis is not None for axis in aval.sharding.spec):
        raise ValueError(
            f"An update of type {aval} is sharded over an Explicit mesh axis, so it cannot be "
            "flattened into a payload. Call update inside a jax.shard_map over every axis of the mesh, which "
            "handles each shard apart, or build the mesh with axis_types of jax.sharding.AxisType.Auto."
        )


def _groups(
    rules: list[tuple[Scheme, Feedback | None]],
    arrays: list[Any],
    residuals: list[Any],
    states: list[Any],
    count: Array,
    worker: Any,
    gain: Any,
    active: Any,
) -> list[Group]:
    alike: dict[tuple[Scheme, Feedback | None, Leaf, Hashable], list[int]] = {}
    for position, (array, residual, (scheme, feedback)) in enumerate(
        zip(arrays, residuals, rules, strict=True)
    ):
        if array is not None and (found := describe(array, scheme)):
            kind = pools.kind_of(array, residual)
            alike.setdefault((found[0], feedback, found[1], kind), []).append(position)

    return [
        make_group(
            scheme,
            feedback,
            dataclasses.replace(leaf, _step=count, _worker=worker),
            positions,
            jax.tree.map(_as_real, [(arrays[i], residuals[i]) for i in positions]),
            [states[i] for i in positions],
            gain,
            active,
        )
        for (scheme, feedback, leaf, _), positions in alike.items()
    ]


def apply(
    rules: Rules,
    updates: Any,
    state: CompressorState,
    route: Callable[[list[Group]], list[Outcome]],
    *,
    worker: Any = 0,
    gain: Array | None = None,
    active: Any = True,
) -> tuple[Any, CompressorState]:
    """Runs one update.

    Args:
        rules: The scheme and feedback of each leaf.
        updates: The input.
        state: The state before the update.
        route: Takes the groups to their outcomes.
        worker: This worker's index.
        gain: Multiplies the input. Zero ignores it even if it is not finite.
        active: Whether the update counts. If not, the route must commit nothing.
    """
    leaves, structure = jax.tree.flatten(updates)
    residuals, states = _per_leaf(structure, state.residual), _per_leaf(structure, state.codec)
    for array, residual in zip(leaves, residuals, strict=True):
        _check(array, residual)
    by_leaf = rules.for_leaves(updates)
    pooled = pools.find_pools(by_leaf, leaves, residuals)
    arrays, residuals = pools.join(pooled, leaves), pools.join(pooled, residuals)
    outputs = list(arrays)
    groups = _groups(by_leaf, arrays, residuals, states, state.count, worker, gain, active)
    outcomes = route(groups)
    for group, outcome in zip(groups, outcomes, strict=True):
        new_states = jax.vmap(optax.tree.where)(outcome.commit, outcome.states, group.states)
        new_residuals = stored([residual for _, residual in outcome.leaves])
        for i, (position, (output, _), residual) in enumerate(
            zip(group.positions, outcome.leaves, new_residuals, strict=True)
        ):
            outputs[position] = _as_leaf(output, arrays[position])
            residuals[position] = None if residual is None else _as_leaf(residual, residuals[position])
            states[position] = row(new_states, i)
    pools.split(pooled, leaves, outputs, residuals)

    size = sum(group.leaf.size * group.positions.size for group in groups)
    norm = jnp.sqrt(sum(jnp.sum(group.squares) for group in groups))
    density = sum(outcome.kept for outcome in outcomes) / float(max(size, 1))

    def measured(new: Any, old: Array | None) -> Array | None:
        return None if old is None else jnp.where(active & jnp.isfinite(new), new, old)

    new_state = CompressorState(
        count=jnp.where(active, optax.safe_increment(state.count), state.count),
        residual=None if state.residual is None else structure.unflatten(residuals),
        codec=None if state.codec is None else structure.unflatten(states),
        update_norm=measured(norm, state.update_norm),
        density=measured(density, state.density),
    )
    return structure.unflatten(outputs), jax.tree.map(vary_like, cast_like(new_state, state), state)
