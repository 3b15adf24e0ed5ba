"""Which axes of a leaf are the rows and the columns of a matrix, for the optimizers that need to know."""

import math
import re
from typing import Any, NamedTuple

import jax

from jaxgrad._trees import for_each_leaf

_PATTERN = re.compile(r"(r+|-)(c+|-)")
_LAST_NAME = r"(\.(weight|kernel|w))?$"
_VECTOR = re.compile(rf"(bias(es)?|scales?|gains?|gamma|beta|(norms?|\bln)(_?(\d+|f))?){_LAST_NAME}")
_TABLE = re.compile(rf"((\b|_)emb\w*|\bwte|\bwpe|table){_LAST_NAME}")
_FROM_HEADS = re.compile(rf"\b(out|w?o)(_proj)?{_LAST_NAME}")
_VOCABULARY = 30_000  # Few layers are this wide, and few vocabularies are smaller.
_WINDOWS = (1, 3, 5, 7)


class Matrices(NamedTuple):
    """A leaf as a stack of matrices. A side that is not `mixed` lists separate things, as an embedding's rows do."""

    stack: tuple[int, ...]
    sides: tuple[int, int]
    mixed: tuple[bool, bool]
    row_axes: int


def _guess(name: str, shape: tuple[int, ...]) -> str:
    def is_window(height: int, width: int) -> bool:
        return height == width and (width in _WINDOWS or "conv" in name or "patch" in name)

    if len(shape) < 2 or not math.prod(shape) or _VECTOR.search(name):
        return ""
    if shape[-2] >= _VOCABULARY or (_TABLE.search(name) and math.prod(shape[:-2]) == 1):
        return "-c"
    if shape[-1] >= _VOCABULARY:
        return "r-"
    # Flax holds a convolution's window first, and Equinox last. In both, it is shorter than the channels.
    if len(shape) >= 4 and is_window(*shape[-4:-2]) and shape[-4] <= shape[-1]:
        return "rrrc"
    if len(shape) >= 4 and is_window(*shape[-2:]):
        return "rccc"
    if len(shape) >= 3 and shape[-3] % (shape[-2] * shape[-1]) == 0:  # Width, heads, and the size of a head.
        return "rcc"
    if len(shape) >= 3 and shape[-1] == shape[-3] * shape[-2] and _FROM_HEADS.search(name):
        return "rrc"
    return "rc"


def _read(pattern: Any, name: str, shape: tuple[int, ...]) -> Matrices | None:
    if pattern == "":
        return None
    found = _PATTERN.fullmatch(pattern) if isinstance(pattern, str) else None
    if not found or len(pattern) > len(shape):
        raise ValueError(
            f"matrices gives {pattern!r} for the leaf {name!r} of shape {shape}. Give a letter for each of its last "
            "axes, rows first: 'rc', 'rrrc' or 'rcc'; '-c' or 'r-' for one side; '' for none; or 'auto'."
        )
    rows, columns = found.groups()
    stack, own = shape[: -len(pattern)], shape[-len(pattern) :]
    sides = math.prod(own[: len(rows)]), math.prod(own[len(rows) :])
    return Matrices(stack, sides, (rows != "-", columns != "-"), len(rows))


def _name(path: Any) -> str:
    """NNX adds an attribute to the end of every path."""
    return re.sub(r"\.+(raw_)?value$", "", jax.tree_util.keystr(path, simple=True, separator="."))


def check_matrices(matrices: Any) -> None:
    """Raises for a pattern that would suit no leaf."""
    for pattern in (
        () if callable(matrices) else jax.tree.leaves(matrices, is_leaf=lambda x: x is matrices is None)
    ):
        if pattern not in ("", "auto") and not (isinstance(pattern, str) and _PATTERN.fullmatch(pattern)):
            raise ValueError(
                f"matrices takes 'auto', '' and patterns such as 'rc', 'rrrc' and '-c', got {pattern!r}."
            )


def map_matrices(rule: Any, matrices: Any, tree: Any, *rest: Any) -> Any:
    """`rule(its Matrices or None, leaf, *others)` for each leaf of `tree`.

    `matrices` is a pattern, a tree of them that is a prefix of `tree`, or a function from `tree` to either.
    """
    leaves = [(_name(path).lower(), jax.typeof(x).shape) for path, x in jax.tree.leaves_with_path(tree)]
    depths = {shape[0] for name, shape in leaves if len(shape) > max(len(_guess(name, shape)), 2)}

    def one(path: Any, leaf: Any, pattern: Any, *others: Any) -> Any:
        name, shape = _name(path), jax.typeof(leaf).shape
        if pattern == "auto":  # Beside stacked layers, a leaf with one row for each holds their vectors.
            stacks_vectors = len(shape) == 2 and shape[0] in depths and shape[0] < shape[1]
            pattern = "" if stacks_vectors else _guess(name.lower(), shape)
        return rule(_read(pattern, name, shape), leaf, *others)

    return jax.tree.map_with_path(one, tree, for_each_leaf("matrices", matrices, tree), *rest)
