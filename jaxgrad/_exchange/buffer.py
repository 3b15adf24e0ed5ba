"""The unsent buffer: adding updates to it before an exchange, and taking out what was sent afterwards."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxgrad._dtypes import narrow
from jaxgrad._exchange.codec import Leaf
from jaxgrad._exchange.context import EncodeContext, join_units
from jaxgrad._exchange.plan import Group, Plan
from jaxgrad._exchange.routes.payloads import Outcome
from jaxgrad._kernels import adding, batches
from jaxgrad._kernels.fences import fusion_barrier


class Buffer(NamedTuple):
    """One group's part of the unsent buffer. Each array has a row for each unit."""

    rows: Any
    finite: Array  # Whether the last update was. If not, it was not added.
    square: Any = jnp.nan  # That update's squared norm. With NaN, `update_norm` stays as it was.
    # If it was added unchecked: the update, the residual and the `Factors`, with which `adding.confirm` adds it again.
    unconfirmed: tuple[Any, Any, adding.Factors] | None = None


def by_leaf(structure: Any, field: Any) -> list[Any]:
    """A field of the state, as a list beside the leaves."""
    return [None] * structure.num_leaves if field is None else structure.flatten_up_to(field)


def add_updates(
    plan: Plan, updates: Any, residual: Any, gain: Any, active: Any, *, encodes_next: bool
) -> list[Buffer]:
    """Each group's residual plus `gain · updates`. A codec that `encodes_next` may do the checking for NaN."""
    arrays, structure = jax.tree.flatten(updates)
    residuals = by_leaf(structure, residual)
    for array, old in zip(arrays, residuals, strict=True):
        if old is not None and old.shape != jnp.shape(array):
            raise ValueError(
                f"An update has the shape {jnp.shape(array)} and its residual {old.shape}. Call init on "
                "one worker's parameters, and give update one worker's state, without the worker axis."
            )

    def one(group: Group) -> Buffer:
        factors = adding.Factors(gain, group.feedback and group.feedback.decay, active)
        tentative = encodes_next and group.codec_checks
        given = join_units(group, arrays), join_units(group, residuals)
        add = functools.partial(adding.add, factors=factors, dtype=group.leaf.dtype, tentative=tentative)
        rows, finite, square = batches.each(add, *given)
        finite, square = batches.stacked((finite, square))
        if not tentative:
            return Buffer(rows, finite, square)
        return Buffer(rows, finite, adding.squares(square, given[0], gain), (*given, factors))

    return [one(group) for group in plan.groups]


def take_out_sent(context: EncodeContext, buffer: Buffer, outcome: Outcome, part: float) -> tuple[Any, Any]:
    """The outputs in their dtype, and the new residuals. If the exchange does not count, all of the buffer stays.

    All workers see the same rounding error in the output, and each keeps a `part` of it to send again.
    """
    group, feedback, remainder = context.group, context.group.feedback, outcome.remainder
    if feedback is None or remainder is None:
        return batches.each(lambda x: narrow(x, group.dtype, saturate=False), outcome.outputs), None
    rows = buffer.rows
    if buffer.unconfirmed:
        *given, factors = buffer.unconfirmed
        rows = batches.each(
            functools.partial(adding.confirm, factors=factors), rows, *given, outcome.own.finite
        )

    def one(
        leaf: Leaf, exact: Array, unsent: Array, payload: Any, should_commit: Array, codec_state: Any
    ) -> Any:
        output, rest = (
            narrow(exact, group.dtype, saturate=True),
            remainder(leaf, unsent, payload, should_commit),
        )
        if output.dtype != exact.dtype:
            rest += jnp.where(
                should_commit & jnp.isfinite(exact), (exact - output.astype(exact.dtype)) * part, 0
            )
        if feedback.clip is not None:
            due = should_commit & ((jnp.asarray(leaf.step) + 1) % feedback.clip_every == 0)
            bound = jnp.where(due, feedback.clip * group.codec.clip_unit(codec_state), jnp.inf).astype(
                rest.dtype
            )
            rest = jnp.clip(rest, -bound, bound)
        return output, fusion_barrier(rest)

    should_commit = outcome.finite & context.worker.active
    return context.each(one, outcome.outputs, rows, outcome.own.payloads, should_commit, context.codec_states)
