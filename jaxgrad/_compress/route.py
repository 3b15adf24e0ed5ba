"""What every route has in common, and the route on which nothing travels.

A route takes a group of leaves to its outcome. Those between workers are in `jaxgrad._share`.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgrad._compress.codec import Leaf
from jaxgrad._compress.decoded import Decoded, Sparse, add, only_if
from jaxgrad._compress.groups import Group
from jaxgrad._dtypes import narrow
from jaxgrad._kernels.magnitudes import all_finite
from jaxgrad._kernels.schedule import stored


class Outcome(NamedTuple):
    """What a route gives for one group."""

    leaves: list[tuple[Array, Array | None]]  # Each leaf's output and new residual.
    states: Any
    commit: Array  # For each leaf, whether its new codec state is to be kept.
    kept: Array | int  # The entries that the payloads carried.


def is_sound(payload: Any) -> Array:
    """Whether a payload's floats are finite, which a codec that overflows can spoil."""
    floats = [x for x in jax.tree.leaves(payload) if jnp.issubdtype(x.dtype, jnp.floating) and x.size]
    return jnp.all(jnp.array([all_finite(x) for x in floats], bool))


def encode(group: Group) -> tuple[Any, Any, Array]:
    """Each leaf's payload, its new codec state, and whether it and its payload are finite."""

    def one(leaf: Leaf, total: Array, state: Any) -> tuple[Any, Any, Array]:
        payload, state = group.scheme.compress(total, state, leaf)
        return payload, state, is_sound(payload)

    payloads, states, sound = group.map_totals(one, group.states)
    return payloads, states, group.finite & sound


def count_kept(group: Group, payloads: Any) -> Array:
    """The entries that a group's payloads carry."""
    return jnp.sum(
        group.map_rows(lambda leaf, payload: jnp.asarray(group.scheme.kept(payload, leaf), float), payloads)
    )


def background(total: Array, finite: Array) -> Array:
    """What the received values are added to: zeros, or NaN if any sender's leaf was not finite."""
    zero, nan = np.array([0, np.nan], total.dtype)
    return lax.broadcast(lax.select(finite, zero, nan), total.shape)


def less(total: Array, sent: Decoded, commit: Array) -> Array:
    """What remains of `total` once `sent` has gone. If the exchange does not count, all of it remains."""
    return add(total, only_if(commit, sent), -1)


def settle(
    group: Group, state: Any, exact: Array, residual: Array, commit: Array, part: float = 1.0
) -> tuple[Array, Array | None]:
    """Rounds a leaf's output to its dtype, and finishes its residual.

    Args:
        group: The leaf's group.
        state: The codec's state when it encoded the leaf.
        exact: The output before rounding.
        residual: What was not sent. It is dropped if there is no feedback.
        commit: Whether the exchange counts.
        part: How much of what rounding loses falls to this worker.
    """
    feedback = group.feedback
    output = narrow(exact, group.dtype, saturate=feedback is not None)
    if feedback is None:
        return output, None
    if output.dtype != exact.dtype:
        residual += jnp.where(commit, (exact - output.astype(exact.dtype)) * part, 0)
    if feedback.clip is not None:
        due = commit & ((jnp.asarray(group.leaf._step) + 1) % feedback.clip_every == 0)
        bound = jnp.where(due, feedback.clip * group.scheme.tau_of(state), jnp.inf)
        residual = jnp.clip(residual, -bound, bound)
    return output, residual


def alone(group: Group) -> Outcome:
    """The route on which each payload is decoded where it was made."""
    payloads, states, finite = encode(group)

    def finish(leaf: Leaf, total: Array, finite: Array, payload: Any, state: Any) -> Any:
        sent = group.scheme.expand(payload, leaf)
        exact = add(background(total, finite), sent)
        if not isinstance(sent, Sparse):
            sent = exact = stored(exact)  # Decoded once, for the output and the residual.
        return settle(group, state, exact, less(total, sent, finite), finite)

    leaves = group.finish_leaves(finish, finite, payloads, group.states)
    return Outcome(leaves, states, finite, count_kept(group, payloads))
