"""Decoded payloads, dense or sparse, and the arithmetic on them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgrad._kernels import platforms
from jaxgrad._kernels.varying import vary_like

# Dense payloads from up to this many workers are decoded and added in one fused pass.
_FUSED_WORKERS = 8
_ENTRIES = lax.ScatterDimensionNumbers(
    update_window_dims=(), inserted_window_dims=(0,), scatter_dims_to_operand_dims=(0,)
)


class Sparse(NamedTuple):
    """Values at distinct indices of a flat array. An index past the end marks an unused slot."""

    indices: Array
    values: Array


Decoded = Array | Sparse


def scaled(decoded: Decoded, factor: Any) -> Decoded:
    """`factor · decoded`."""
    if isinstance(factor, int) and factor == 1:
        return decoded
    if isinstance(decoded, Sparse):
        return Sparse(decoded.indices, factor * decoded.values)
    return factor * decoded


def add(base: Array, decoded: Decoded, factor: Any = 1) -> Array:
    """`base + factor · decoded`. A sparse one touches only its own entries."""
    decoded = scaled(decoded, factor)
    if not isinstance(decoded, Sparse):
        return base + decoded.reshape(base.shape)
    indices, values = decoded.indices.reshape(-1, 1), decoded.values.reshape(-1).astype(base.dtype)
    return lax.scatter_add(base.reshape(-1), indices, values, _ENTRIES, mode="drop").reshape(base.shape)


def add_rows(base: Array, rows: Sparse) -> Array:
    """Adds each worker's row, in the workers' order.

    A fixed order makes the rounding the same wherever this runs, and so the result bit-identical.
    """

    def in_turn() -> Array:
        return lax.scan(lambda total, row: (add(total, row), None), vary_like(base, rows), rows)[0]

    # A CPU scatters in order. An accelerator adds repeated indices in any order, so it takes one worker at a
    # time, whose indices are distinct.
    return platforms.choose(cpu=lambda: add(base, rows), accelerator=in_turn)


def expand_all(decode: Callable[[Array, Any], Decoded], payloads: Any) -> Any:
    """Stacks `decode(worker, payload)` for each row of `payloads`."""
    return jax.vmap(decode)(jnp.arange(len(jax.tree.leaves(payloads)[0]), dtype=jnp.int32), payloads)


def add_all(base: Array, decode: Callable[[Array, Any], Decoded], payloads: Any, factor: Any = 1) -> Array:
    """As `add_rows` of `expand_all`, but dense rows are never held together."""
    everyone = scaled(expand_all(decode, payloads), factor)
    if isinstance(everyone, Sparse):
        return add_rows(base, everyone)

    def add_one(worker: Any, total: Array) -> Array:
        sender = jnp.asarray(worker, jnp.int32)
        return add(total, decode(sender, jax.tree.map(lambda x: x[worker], payloads)), factor)

    if len(everyone) > _FUSED_WORKERS:
        return lax.fori_loop(0, len(everyone), add_one, vary_like(base, (payloads, factor, everyone)))
    for worker in range(len(everyone)):
        base = add_one(worker, base)
    return base


def only_if(condition: Any, decoded: Decoded) -> Decoded:
    """`decoded`, or zeros even in place of NaN."""
    if isinstance(decoded, Sparse):
        return Sparse(decoded.indices, jnp.where(condition, decoded.values, 0))
    return jnp.where(condition, decoded, 0)
