"""Adding decoded payloads, dense or sparse, to an array. The reference is a loop of dense additions."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgrad._kernels import platforms, sharded
from jaxgrad._kernels.varying import vary_like

# On a CPU, dense payloads from up to this many workers are decoded and added in one elementwise pass.
_UNROLLED = 8
_ENTRIES = lax.ScatterDimensionNumbers(
    update_window_dims=(), inserted_window_dims=(0,), scatter_dims_to_operand_dims=(0,)
)


class Sparse(NamedTuple):
    """Values at distinct indices of a flat array. An index past the end marks an unused slot."""

    indices: Array
    values: Array
    # The same as a whole array, if that is elementwise work. An accelerator takes it.
    dense: Array | None = None


Decoded = Array | Sparse


def only_if(condition: Any, decoded: Decoded) -> Decoded:
    """`decoded`, or zeros even in place of NaN."""
    if isinstance(decoded, Sparse):
        return Sparse(decoded.indices, *jax.tree.map(lambda x: jnp.where(condition, x, 0), decoded[1:]))
    return jnp.where(condition, decoded, 0)


def scaled(decoded: Decoded, factor: Any) -> Decoded:
    """`factor · decoded`."""
    if isinstance(decoded, Sparse):
        return Sparse(decoded.indices, *jax.tree.map(lambda x: factor * x, decoded[1:]))
    return factor * decoded


def add(base: Array, decoded: Decoded, factor: Any = 1) -> Array:
    """`base + factor · decoded`. A sparse one touches only its own entries."""
    if not isinstance(decoded, Sparse):
        return base + factor * decoded
    if (dense := decoded.dense) is not None:
        entries = Sparse(decoded.indices, decoded.values)
        return platforms.choose(
            cpu=lambda: add(base, entries, factor), accelerator=lambda: add(base, dense, factor), on=base
        )
    indices, values = decoded.indices.reshape(-1, 1), (factor * decoded.values).ravel().astype(base.dtype)
    # If the entries' computation were fused in, it could read `base`, which XLA on GPU would then copy.
    indices, values = lax.optimization_barrier((indices, values))

    def added_to(x: Array) -> Array:
        return lax.scatter_add(x.ravel(), indices, values, _ENTRIES, mode="drop").reshape(x.shape)

    if platforms.may_be_sharded(base):  # Every device has all the entries, so nothing needs to move.
        return base + sharded.whole(added_to(sharded.whole(jnp.zeros_like(base))))
    return added_to(base)


def to_dense(entries: tuple[Array, Array], shape: tuple[int, ...]) -> Array:
    """Zeros, but for these indices and values."""
    return add(jnp.zeros(shape, entries[1].dtype), Sparse(*entries))


def add_all(base: Array, decode: Callable[[Any, Any], Decoded], payloads: Any, factor: Any = 1) -> Array:
    """Adds `factor · decode(i, payloads[i])` for each `i`, with the same rounding wherever one program runs."""
    indices = jnp.arange(len(jax.tree.leaves(payloads)[0]), dtype=jnp.int32)
    rows = jax.vmap(decode)(indices, payloads)  # Dense ones are never stored: they fuse, or go unused.
    if len(indices) == 1:
        return add(base, jax.tree.map(lambda x: x[0], rows), factor)

    def in_turn() -> Array:
        def one(total: Array, row: Any) -> tuple[Array, None]:
            return add(total, decode(*row), factor), None

        start = vary_like(base, (payloads, factor, rows))
        return lax.scan(
            one, start, (indices, payloads), unroll=not isinstance(rows, Sparse) and len(indices) <= _UNROLLED
        )[0]

    def at_once(dense: Array) -> Callable[[], Array]:
        return lambda: base + jnp.sum(factor * dense, axis=0)

    if not isinstance(rows, Sparse):  # A CPU would store all the rows before it summed them.
        return platforms.choose(cpu=in_turn, accelerator=at_once(rows))
    # A CPU scatters in order. An accelerator adds repeated indices in any order, so it takes one payload at a time.
    return platforms.choose(
        cpu=lambda: add(base, Sparse(rows.indices, rows.values), factor),
        accelerator=in_turn if rows.dense is None else at_once(rows.dense),
        on=base,
    )
