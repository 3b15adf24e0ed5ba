"""How a group of leaves reaches the other workers by `psum` or `all_gather`."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxgrad._compress.codec import Leaf
from jaxgrad._compress.decoded import Decoded, Sparse, add, add_all, add_rows, expand_all, only_if, scaled
from jaxgrad._compress.groups import Group
from jaxgrad._compress.low_rank import Factors, LowRank
from jaxgrad._compress.route import Outcome, background, count_kept, encode, less, settle
from jaxgrad._dtypes import narrow
from jaxgrad._kernels.orthonormal import orthonormal_columns
from jaxgrad._share.rounds import Gather, Route, Sum


@dataclasses.dataclass(frozen=True)
class Team:
    """The workers of one exchange."""

    size: int
    mean: bool  # Whether the result is their mean, and not their sum.
    active: Any  # False if all their weights are zero. The result is then zeros, and no state moves.

    @property
    def factor(self) -> Any:
        """What multiplies the sum of the payloads."""
        factor = 1 / self.size if self.mean else 1
        return factor if self.active is True else jnp.where(self.active, factor, 0)

    def settle(
        self, group: Group, state: Any, exact: Array, residual: Array, commit: Array
    ) -> tuple[Array, Array | None]:
        """Every worker sees the same rounding error in the output, and keeps its part of it."""
        return settle(group, state, exact, residual, commit, 1.0 if self.mean else 1 / self.size)


def sent_by(leaf: Leaf, worker: Any) -> Leaf:
    """The leaf as `worker` saw it."""
    return dataclasses.replace(leaf, _worker=worker)


def dense(group: Group, team: Team) -> Route[Outcome]:
    """Leaves with no codec and no feedback. A NaN shows by itself, so nothing but the entries travels."""
    totals = yield Sum(list(group.totals))
    leaves = [
        (narrow(x / (team.size if team.mean else 1), group.dtype, saturate=False), None) for x in totals
    ]
    return Outcome(list(leaves), None, jnp.ones(len(leaves), bool), group.leaf.size * len(leaves))


def _summed(group: Group, team: Team, own: Any, sums: Any, states: Any, finite: Array) -> Outcome:
    def finish(leaf: Leaf, total: Array, finite: Array, own: Any, sums: Any, state: Any) -> Any:
        commit = finite & team.active
        exact = add(background(total, finite), group.scheme.expand(sums, sent_by(leaf, 0)), team.factor)
        residual = less(total, group.scheme.expand(own, leaf), commit)
        return team.settle(group, state, exact, residual, commit)

    leaves = group.finish_leaves(finish, finite, own, sums, group.states)
    return Outcome(leaves, states, finite & team.active, count_kept(group, sums))


def by_psum(group: Group, team: Team) -> Route[Outcome]:
    """Payloads that add."""
    payloads, states, finite = encode(group)
    sums, faults = yield Sum((payloads, (~finite).astype(jnp.float32)))
    return _summed(group, team, payloads, sums, states, faults == 0)


def by_power_iteration(group: Group, team: Team, scheme: LowRank) -> Route[Outcome]:
    """PowerSGD's two sums. Both factors are linear in the input, so the result is that of the summed input."""
    sketches = group.map_totals(lambda _, total, state: scheme.sketch(total, state), group.states)
    left = jax.vmap(orthonormal_columns)((yield Sum(sketches)))
    own = group.map_totals(lambda _, total, left: scheme.project(total, left), left)
    right = yield Sum(jnp.where(group.finite[:, None, None], own, jnp.nan))
    states = jax.vmap(scheme.next_state)(right, group.states)
    finite = jnp.all(jnp.isfinite(right), axis=(1, 2))
    return _summed(group, team, Factors(left, own), Factors(left, right), states, finite)


def by_all_gather(group: Group, team: Team) -> Route[Outcome]:
    """Any payload: every worker decodes all of them."""
    scheme = group.scheme
    own, states, finite = encode(group)
    gathered, flags = yield Gather(
        (group.map_rows(lambda leaf, payload: scheme.pack(payload, leaf), own), finite)
    )
    finite = jnp.all(flags, axis=0)
    payloads, kept = unpack_all(group, gathered, group.leaf)

    def decoder(leaf: Leaf) -> Callable[[Any, Any], Decoded]:
        return lambda sender, payload: scheme.expand(payload, sent_by(leaf, sender))

    def changes(leaf: Leaf, finite: Array, own: Any, payloads: Any) -> tuple[Decoded, Decoded]:
        gained = scaled(expand_all(decoder(leaf), payloads), team.factor)
        return gained, scaled(only_if(finite & team.active, scheme.expand(own, leaf)), -1)

    def finish_sparse(_: Leaf, total: Array, finite: Array, gained: Any, lost: Any, state: Any) -> Any:
        exact = add_rows(background(total, finite), gained)
        return team.settle(group, state, exact, add(total, lost), finite & team.active)

    def finish_dense(leaf: Leaf, total: Array, finite: Array, own: Any, payloads: Any, state: Any) -> Any:
        commit = finite & team.active
        exact = add_all(background(total, finite), decoder(leaf), payloads, team.factor)
        residual = less(total, scheme.expand(own, leaf), commit)
        return team.settle(group, state, exact, residual, commit)

    # Sparse payloads are decoded for the whole group, which leaves each leaf little code of its own. Dense ones
    # would take a copy of the model for each worker, so theirs is only traced. `scheme.sparse` cannot tell the
    # two apart: a codec that drops most entries may still decode to a dense array.
    gained, lost = group.map_rows(changes, finite, own, payloads)
    if isinstance(gained, Sparse):
        leaves = group.finish_leaves(finish_sparse, finite, gained, lost, group.states)
    else:
        leaves = group.finish_leaves(finish_dense, finite, own, payloads, group.states)
    return Outcome(leaves, states, finite & team.active, kept / team.size)


def unpack_all(group: Group, received: Any, leaf: Leaf) -> tuple[Any, Array]:
    """Unpacks payloads stacked by worker and leaf. Gives them by leaf and worker, and the entries they carry."""
    payloads = group.scheme.unpack(jax.tree.map(lambda x: jnp.swapaxes(x, 0, 1), received), leaf)
    kept = jax.vmap(jax.vmap(lambda payload: jnp.asarray(group.scheme.kept(payload, leaf), jnp.float32)))
    return payloads, jnp.sum(kept(payloads))
