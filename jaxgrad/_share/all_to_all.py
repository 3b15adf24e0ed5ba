"""The route whose traffic stays flat: each worker reduces one slice, compresses it again and shares that."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgrad._compress.codec import Leaf
from jaxgrad._compress.decoded import Decoded, Sparse, add, add_all, only_if
from jaxgrad._compress.groups import Group
from jaxgrad._compress.route import Outcome, background, is_sound
from jaxgrad._kernels.magnitudes import pad_to_multiple
from jaxgrad._share.rounds import Gather, Route, Scatter
from jaxgrad._share.routes import Team, unpack_all


def slice_of(leaf: Leaf, workers: int, index: Any = 0, sender: Any = 0) -> Leaf:
    """One slice of a leaf."""
    return dataclasses.replace(
        leaf, shape=(-(-leaf.size // workers),), _slices=workers, _slice=index, _worker=sender
    )


def sum_of(leaf: Leaf, workers: int, owner: Any = 0) -> Leaf:
    """The workers' sum of one slice. Its index follows those of the slices, so its random numbers are its own."""
    return dataclasses.replace(slice_of(leaf, workers, workers + owner, owner), _summed=True)


def _columns(x: Array, workers: int) -> Array:
    """A column for each slice. Interleaved, the slices are alike even if the leaf's regions are not."""
    return pad_to_multiple(x.reshape(-1), workers).reshape(-1, workers)


def _whole(columns: Array, leaf: Leaf) -> Array:
    return columns.reshape(-1)[: leaf.size]


def _interleave(slices: Decoded, leaf: Leaf) -> Decoded:
    """Joins decoded slices, a row each, into one decoded leaf."""
    if not isinstance(slices, Sparse):
        return _whole(slices.T, leaf)
    workers = len(slices.indices)
    return Sparse(slices.indices * workers + jnp.arange(workers, dtype=jnp.int32)[:, None], slices.values)


def by_all_to_all(group: Group, team: Team) -> Route[Outcome]:
    """A worker's own slice does not travel, so it enters the sum uncompressed."""
    scheme, n, me = group.scheme, team.size, group.leaf._worker
    everyone = jnp.arange(n, dtype=jnp.int32)
    if any(x.ndim > 1 or not jnp.issubdtype(x.dtype, jnp.floating) for x in jax.tree.leaves(group.states)):
        raise ValueError(
            f"method='all_to_all' averages a codec's state over the slices, so the state of "
            f"{type(scheme.codec).__name__} must hold only float scalars. Use method='all_gather'."
        )

    def compress(x: Array, state: Any, leaf: Leaf) -> tuple[Any, Any, Array]:
        payload, state = scheme.compress(x, state, leaf)
        return payload, state, is_sound(payload)

    def compress_slices(leaf: Leaf, total: Array, state: Any) -> Any:
        slices = _columns(total, n).T
        payloads, states, finite = jax.vmap(lambda x, i: compress(x, state, slice_of(leaf, n, i, me)))(
            slices, everyone
        )
        packed = jax.vmap(lambda payload: scheme.pack(payload, slice_of(leaf, n)))(payloads)
        # Averaged as a change, a state that no slice moved stays exactly as it was.
        state = jax.tree.map(lambda new, old: old + jnp.mean(new - old, axis=0), states, state)
        return payloads, (packed, finite), state

    own, message, states = group.map_totals(compress_slices, group.states)
    incoming, flags = yield Scatter(jax.tree.map(lambda x: jnp.swapaxes(x, 0, 1), message))
    incoming, _ = unpack_all(group, incoming, slice_of(group.leaf, n))

    def reduce_slice(leaf: Leaf, total: Array, payloads: Any, state: Any) -> Any:
        def decode(sender: Any, payload: Any) -> Decoded:
            return only_if(sender != me, scheme.expand(payload, slice_of(leaf, n, me, sender)))

        # The sum is compressed, and not the mean, whose entries would never reach `threshold`'s τ.
        summed = add_all(
            lax.dynamic_index_in_dim(_columns(total, n), me, 1, keepdims=False), decode, payloads
        )
        second = sum_of(leaf, n, me)
        payload, _, finite = compress(summed, state, second)
        return scheme.pack(payload, second), finite, add(summed, scheme.expand(payload, second), -1)

    packed, finite, errors = group.map_totals(reduce_slice, incoming, group.states)
    gathered, flags = yield Gather((packed, finite & group.finite & jnp.all(flags, axis=0)))
    finite = jnp.all(flags, axis=0)
    results, kept = unpack_all(group, gathered, sum_of(group.leaf, n))

    def finish(
        leaf: Leaf, total: Array, finite: Array, own: Any, error: Array, results: Any, state: Any
    ) -> Any:
        commit = finite & team.active
        slices = jax.vmap(lambda p, i: scheme.expand(p, sum_of(leaf, n, i)))(results, everyone)
        exact = add(background(total, finite), _interleave(slices, leaf), team.factor)
        # This worker's slice now holds the second error. The others lose what was sent of them.
        columns = jnp.where(commit & (everyone == me), error[:, None], _columns(total, n))
        sent = jax.vmap(lambda p, i: only_if(commit & (i != me), scheme.expand(p, slice_of(leaf, n, i, me))))
        residual = add(_whole(columns, leaf), _interleave(sent(own, everyone), leaf), -1)
        return team.settle(group, state, exact, residual, commit)

    leaves = group.finish_leaves(finish, finite, own, errors, results, group.states)
    return Outcome(leaves, states, finite & team.active, kept)
