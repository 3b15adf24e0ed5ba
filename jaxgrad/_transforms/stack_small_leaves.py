"""`stack_small_leaves`: one array, and so one piece of compiled code, for the small leaves of many layers."""

import re
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxgrad import _checks
from jaxgrad._optimizers.inputs import require_arrays, with_gradients
from jaxgrad._optimizers.matrices import check_matrices, matrix_views
from jaxgrad._optimizers.stacks import Row, Stacked, leaf_name
from jaxgrad._trees import nodes

SMALL = 65536  # The most entries of a leaf that is stacked.
_FEWEST = 4  # Leaves in a stack.


def _choose_rows(params: Any, matrices: Any) -> dict[str, Row]:
    """Of the leaves with one shape and one name but for its numbers, those that are like the first."""
    alike: dict[Hashable, list[tuple[str, Hashable]]] = {}
    for (path, x), view in zip(
        jax.tree.leaves_with_path(params), matrix_views(matrices, params), strict=True
    ):
        aval, name = jax.typeof(x), leaf_name(path)
        if 0 < aval.size <= SMALL and jnp.issubdtype(aval.dtype, jnp.floating):
            alike.setdefault((re.sub(r"\d+", "", name), aval.shape), []).append((name, (aval.dtype, view)))
    rows = {}
    for (_, shape), leaves in alike.items():  # pyright: ignore[reportGeneralTypeIssues]
        names = [name for name, kind in leaves if kind == leaves[0][1]]
        if len(set(names)) == len(names) >= _FEWEST:
            rows |= {name: Row(names[0], index, shape) for index, name in enumerate(names)}
    return rows


def _sharded_as(spec: jax.P, x: Any) -> Any:
    """Over a mesh's Explicit axes, only arrays that are sharded alike can be stacked."""
    return jax.sharding.reshard(x, jax.typeof(x).sharding.update(spec=spec)) if any((*spec, *_spec(x))) else x


def _spec(x: Any) -> jax.P:
    return jax.typeof(x).sharding.spec


def _stack(tree: Any, rows: dict[str, Row]) -> Stacked:
    given = {leaf_name(path): x for path, x in jax.tree.leaves_with_path(tree)}
    members: dict[str, list[Any]] = {}
    for name, row in sorted(rows.items(), key=lambda item: item[1].index):
        members.setdefault(row.stack, []).append(given.get(name))

    def stack(name: str, leaves: list[Any]) -> Any:
        """A leaf that has no gradient, as Equinox's frozen ones, counts as zeros."""
        first = next(
            (x for x in leaves if x is not None), jax.ShapeDtypeStruct(rows[name].shape, jnp.float32)
        )
        shape, dtype = jax.typeof(first).shape, jax.typeof(first).dtype
        if any(isinstance(x, jax.ShapeDtypeStruct) for x in leaves):
            return jax.ShapeDtypeStruct((len(leaves), *shape), dtype)
        return jnp.stack([jnp.zeros(shape, dtype) if x is None else _sharded_as(jax.P(), x) for x in leaves])

    leaves = jax.tree.map_with_path(lambda path, x: rows.get(leaf_name(path), x), tree)
    return Stacked(leaves, {name: stack(name, each) for name, each in members.items()})


def stack_small_leaves(
    inner: optax.GradientTransformation, *, matrices: Any = "auto"
) -> optax.GradientTransformationExtraArgs:
    """Runs `inner` with the small leaves of a model's layers stacked, so that it compiles once for all layers.

    A stack takes four or more leaves of at most 65,536 entries that have one shape, one dtype, and one name but for
    its numbers, such as `layers.0.bias` and `layers.1.bias`. `inner` sees a stack as it sees scanned layers: as
    one array with a first axis more. Its state holds them so too, in nodes whose `unstack()` gives
    a tree like the parameters.

    Args:
        inner: Elementwise transformations, SOAP, `correct_drift`, and the exchanges. A compressor's labels must be a
            function, which is given the stacked tree.
        matrices: As `inner` reads the leaves. Those that are read differently are not stacked together.

    Returns:
        A transformation whose output is `inner`'s, with each leaf back in its place.

    Example:
        >>> tx = jaxgrad.stack_small_leaves(jaxgrad.scale_by_soap())
        >>> state = tx.init([jnp.ones((8, 8))] * 100)
        >>> state.nu.stacks["0"].shape, len(state.nu.unstack())
        ((100, 8, 8), 100)
    """
    _checks.transformation("inner", inner)
    check_matrices(matrices)
    tx: Any = optax.with_extra_args_support(inner)

    def init(params: Any) -> Any:
        require_arrays(params)
        rows = _choose_rows(params, matrices)
        return tx.init(_stack(params, rows) if rows else params)

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        if (first := next(nodes(state, Stacked, nested=False), None)) is None:
            return tx.update(updates, state, params, **extra)
        rows = first.rows()
        params = None if params is None else _stack(with_gradients(params, updates), rows)
        out, state = tx.update(_stack(updates, rows), state, params, **extra)
        return jax.tree.map(lambda x, given: _sharded_as(_spec(given), x), out.unstack(), updates), state

    return optax.GradientTransformationExtraArgs(init, update)
