"""Which axes of a leaf are the rows and the columns of a matrix, for the optimizers that need to know."""

import contextlib
import contextvars
import dataclasses
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from optax.contrib import MuonDimensionNumbers

from jaxgrad._optimizers.inputs import require_arrays
from jaxgrad._optimizers.layouts import Axes, Shape, guess_axes
from jaxgrad._optimizers.stacks import Stacked, is_row, leaf_name
from jaxgrad._trees import for_each_leaf, is_function

_PATTERN = re.compile(r"(r+|-)(c+|-)")
_WHOLE_SHAPES: contextvars.ContextVar[Mapping[str, Shape]] = contextvars.ContextVar("whole_shapes")


class Matrices(NamedTuple):
    """A leaf as a stack of matrices: its shape, and the fields of its `Axes`."""

    shape: Shape
    rows: tuple[int, ...]
    columns: tuple[int, ...]
    mixed: tuple[bool, bool]

    @property
    def stack_axes(self) -> tuple[int, ...]:
        """The axes that count separate matrices."""
        return tuple(i for i in range(len(self.shape)) if i not in self.rows + self.columns)

    @property
    def stack(self) -> Shape:
        """The lengths of those."""
        return tuple(self.shape[i] for i in self.stack_axes)

    @property
    def sides(self) -> tuple[int, int]:
        """The numbers of rows and of columns."""
        return math.prod(self.shape[i] for i in self.rows), math.prod(self.shape[i] for i in self.columns)

    @property
    def is_embedding(self) -> bool:
        """Whether just one side lists separate things."""
        return self.mixed[0] != self.mixed[1]


@dataclasses.dataclass(frozen=True)
class _Choice:
    """What `matrices` gives for a leaf. Wrapped, neither None nor optax's tuple counts as a tree."""

    value: Any


def _wrapped(choices: Any) -> Any:
    return jax.tree.map(_Choice, choices, is_leaf=lambda x: x is None or isinstance(x, MuonDimensionNumbers))


def _given_axes(choice: Any, name: str, shape: Shape) -> Axes | None:
    if choice is None or choice == "":
        return None
    rank, fault = len(shape), f"matrices gives {choice!r} for the leaf {name!r} of shape {shape}."
    if isinstance(choice, MuonDimensionNumbers):
        sides = [np.atleast_1d(side).tolist() for side in choice]
        if all(side and all(isinstance(i, int) and -rank <= i < rank for i in side) for side in sides):
            rows, columns = (tuple(sorted(i % rank for i in side)) for side in sides)
            if len({*rows, *columns}) == len(rows + columns):
                return Axes(rows, columns)
        raise ValueError(f"{fault} Each side needs axes that the leaf has, and no axis may come twice.")
    found = _PATTERN.fullmatch(choice) if isinstance(choice, str) else None
    if not found or len(choice) > rank:
        raise ValueError(
            f"{fault} Give a letter for each of its last axes, rows first: 'rc', 'rrrc' or 'rcc'; '-c' or 'r-' for "
            "one side; '' for none; 'auto'; or optax.contrib.MuonDimensionNumbers."
        )
    own, (rows, columns) = tuple(range(rank - len(choice), rank)), found.groups()
    return Axes(own[: len(rows)], own[len(rows) :], (rows != "-", columns != "-"))


def _shapes(tree: Any) -> list[tuple[str, Shape]]:
    return [(leaf_name(path), np.shape(x)) for path, x in jax.tree.leaves_with_path(tree)]


@contextlib.contextmanager
def as_parts_of(whole: Any) -> Iterator[None]:
    """Within this, `"auto"` reads a leaf as it reads the one of that name in `whole`."""
    token = _WHOLE_SHAPES.set(dict(_shapes(whole)))
    try:
        yield
    finally:
        _WHOLE_SHAPES.reset(token)


def check_matrices(matrices: Any) -> None:
    """Raises for a choice that would suit no leaf."""
    for choice in () if is_function(matrices) else (x.value for x in jax.tree.leaves(_wrapped(matrices))):
        is_pattern = isinstance(choice, str) and (choice in ("", "auto") or _PATTERN.fullmatch(choice))
        if matrices is None or not (is_pattern or isinstance(choice, MuonDimensionNumbers | None)):
            raise ValueError(
                "matrices takes 'auto', '', patterns such as 'rc', 'rrrc' and '-c', and "
                f"optax.contrib.MuonDimensionNumbers, got {choice!r}."
            )


def matrix_views(matrices: Any, tree: Any) -> list[Matrices | None]:
    """How each leaf of `tree` is read. `matrices` is as for `scale_by_soap`."""
    if isinstance(tree, Stacked):
        return _stacked_views(matrices, tree)
    choices = for_each_leaf(
        "matrices", lambda _: _wrapped(matrices(tree) if is_function(matrices) else matrices), tree
    )
    leaves, whole = _shapes(tree), _WHOLE_SHAPES.get({})
    guesses = guess_axes([name for name, _ in leaves], [whole.get(*leaf) for leaf in leaves])

    def view(name: str, shape: Shape, choice: Any, guess: Axes | None) -> Matrices | None:
        axes = guess if choice == "auto" else _given_axes(choice, name, shape)
        return Matrices(shape, *axes) if axes and math.prod(shape) else None

    rows = zip(leaves, jax.tree.leaves(choices), guesses, strict=True)
    return [view(*leaf, choice.value, guess) for leaf, choice, guess in rows]


def _stacked_views(matrices: Any, tree: Stacked) -> list[Matrices | None]:
    """A stack is read as its leaves are, with one axis more that counts them."""
    entries = jax.tree.leaves(tree.leaves, is_leaf=is_row)
    views = list(zip(entries, matrix_views(matrices, tree.shapes()), strict=True))

    def of_stack(name: str) -> Matrices | None:
        found = {view for entry, view in views if is_row(entry) and entry.stack == name}
        if len(found) > 1:
            raise ValueError(
                f"The leaves that are stacked with {name!r} are not read alike. "
                "Give stack_small_leaves the same matrices=."
            )
        if (view := next(iter(found), None)) is None:
            return None
        rows, columns = (tuple(axis + 1 for axis in side) for side in (view.rows, view.columns))
        return Matrices(tree.stacks[name].shape, rows, columns, view.mixed)

    return [view for entry, view in views if not is_row(entry)] + list(map(of_stack, sorted(tree.stacks)))


def map_matrices(rule: Any, matrices: Any, tree: Any, *rest: Any) -> Any:
    """`rule(its Matrices or None, leaf, *others)` for each leaf of `tree`."""
    views = iter(matrix_views(matrices, tree))
    return jax.tree.map(lambda leaf, *others: rule(next(views), leaf, *others), tree, *rest)


def decay_mask(params: Any, matrices: Any = "auto") -> Any:
    """A tree of booleans: true for matrices, filters and embeddings, and false for vectors, stacked or not."""
    return map_matrices(lambda view, _: view is not None, matrices, params)


def embedding_mask(params: Any, matrices: Any = "auto") -> Any:
    """A tree of booleans: true for embeddings and output heads."""
    return map_matrices(lambda view, _: view is not None and view.is_embedding, matrices, params)


def _description(view: Matrices | None) -> tuple[str, str]:
    if view is None:
        return "vector", ""
    if not any(view.mixed):
        return "depthwise filter", ""
    size = " x ".join(map(str, view.sides)) + (f", {math.prod(view.stack)} stacked" if view.stack else "")
    kind = "matrix" if all(view.mixed) else f"embedding in {'columns' if view.mixed[0] else 'rows'}"
    return f"{kind}, {size}", f"{view.rows} x {view.columns}"


def describe_matrices(params: Any, matrices: Any = "auto") -> str:
    """Tells how SOAP, `muloco` and the default weight decay read each leaf.

    Args:
        params: The parameters, or their shapes from `jax.eval_shape`.
        matrices: As for `scale_by_soap`.

    Returns:
        A table to print, with a line for each leaf. Its last column has the axes of the rows and of the columns.

    Example:
        >>> params = {"query": {"kernel": jnp.ones((32, 3, 4, 8))}, "norm": {"scale": jnp.ones((32, 3))}}
        >>> print(jaxgrad.describe_matrices(params))
        leaf          shape          read as                     axes
        norm.scale    (32, 3)        vector
        query.kernel  (32, 3, 4, 8)  matrix, 32 x 32, 3 stacked  (0,) x (2, 3)
    """
    check_matrices(matrices)
    require_arrays(params)
    views = matrix_views(matrices, params)
    lines = [("leaf", "shape", "read as", "axes")]
    lines += [(n, str(shape), *_description(v)) for (n, shape), v in zip(_shapes(params), views, strict=True)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
