"""How processes with different data agree on the next few steps.

All processes must run the same program at every step. So once a round, each tells the others the shapes of
its next batches, and one that has run out of data joins in with no examples.
"""

import ast
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxgrad._train.batches import batch_size, place


class Offer(NamedTuple):
    """What one process tells the others before a round.

    Attributes:
        batches: For each of its next batches, what `describe` says of it.
        has_example: Whether it has ever seen a batch.
        lacks_data: Whether its data ended before the step that it resumed from.
        stop: Whether a listener asked to stop.
        signal: The signal that it got, or 0.
        data_error: The text of an exception in its data, or None.
        listener_error: The text of an exception in a listener, or None.
    """

    batches: list[tuple[int, str]]
    has_example: bool
    lacks_data: bool
    stop: bool
    signal: int
    data_error: str | None
    listener_error: str | None


def describe(batch: Any) -> tuple[int, str]:
    """Returns a batch's number of examples, and the rest of its form as a Python literal."""
    leaves = [(str(x.dtype), x.shape[1:] if x.ndim else None) for x in jax.tree.leaves(batch)]
    structure = str(jax.tree.structure(batch))[len("PyTreeDef(") : -1]
    # A library's own node may print its address, which differs between processes.
    return batch_size(batch), repr((leaves, None if "CustomNode" in structure else structure))


def placed_batches(own: list[Any], offers: list[Offer], example: Any, mesh: Mesh) -> Iterator[Any]:
    """Yields the batch on the whole mesh for each step of a round. An error here arises on all processes."""
    if len(offers) == 1:
        yield from (place(batch, {jax.process_index(): batch_size(batch)}, mesh) for batch in own)
        return
    for i in range(max(len(offer.batches) for offer in offers)):
        active = {p: offer.batches[i] for p, offer in enumerate(offers) if i < len(offer.batches)}
        form, *others = {form for _, form in active.values()}
        if others:
            raise ValueError(
                "At each step, the processes' batches may differ only in their number of examples, so pad "
                f"them to one shape. By process, their sizes and forms are {active}."
            )
        leaves, structure = ast.literal_eval(form)
        if structure is None and (idle := [p for p, offer in enumerate(offers) if not offer.has_example]):
            raise ValueError(
                f"Process {idle[0]} has no batches, and cannot guess their type. Give it one with no "
                "examples, or make batches of plain dicts, lists and tuples."
            )
        batch = own[i] if i < len(own) else _no_examples(leaves, structure, example)
        yield place(batch, {p: size for p, (size, _) in active.items()}, mesh)


def _no_examples(leaves: list[Any], structure: str | None, example: Any) -> Any:
    if structure is not None and example is None:
        example = ast.literal_eval(structure.replace("*", "0"))
    empty = [np.zeros(() if shape is None else (0, *shape), jnp.dtype(dtype)) for dtype, shape in leaves]
    return jax.tree.unflatten(jax.tree.structure(example), empty)
