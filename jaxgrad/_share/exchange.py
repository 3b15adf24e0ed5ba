"""Step 3, the exchange: one collective of each kind carries the parts of all groups."""

from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgrad._compress.plan import Plan
from jaxgrad._compress.send import Message
from jaxgrad._kernels.fences import joined
from jaxgrad._kernels.varying import vary_like, varying_axes
from jaxgrad._share import axes


def exchange(plan: Plan, message: Message, axis_name: Hashable, *, second: bool = False) -> Message:
    """What each group gets: the sum of the workers' floats, or their packed payloads with a row for each sender."""
    buffers: dict[tuple[str, Hashable], Message] = {}
    for index, part in message.items():
        # In one buffer, a leaf that is sharded over another axis would make the rest vary over that axis too.
        others = varying_axes(part) - set(axes.names(axis_name))
        buffers.setdefault((plan.groups[index].collectives[second], others), {})[index] = part
    messages = {}
    for (collective, _), parts in buffers.items():
        arrays, structure = jax.tree.flatten(parts)
        received = _psum(arrays, axis_name) if collective == "psum" else _carry(collective, arrays, axis_name)
        messages |= structure.unflatten(received)
    return messages


def _psum(arrays: list[Array], axis_name: Hashable) -> list[Array]:
    dtype = jnp.result_type(jnp.float32, *(x.dtype for x in arrays if x.dtype.itemsize > 4))
    buffer = jnp.concatenate([x.astype(dtype).ravel() for x in arrays])
    parts = lax.split(
        lax.psum(vary_like(buffer, lax.axis_index(axis_name)), axis_name), [x.size for x in arrays]
    )
    # Sums stay at least float32, where they cannot overflow a narrow payload's dtype.
    dtypes = [x.dtype if x.dtype.itemsize >= 4 else jnp.float32 for x in arrays]
    return [part.reshape(x.shape).astype(to) for part, x, to in zip(parts, arrays, dtypes, strict=True)]


def _carry(collective: str, arrays: list[Array], axis_name: Hashable) -> Any:
    """For all-to-all, the bytes already have a row for each receiver."""
    buffer = joined(arrays)
    rows = (
        axes.all_gather(buffer, axis_name)
        if collective == "all_gather"
        else axes.all_to_all(buffer, axis_name)
    )
    return lax.split(rows, [x.shape[-1] for x in arrays], axis=1)
