"""Finding the parts of an optimizer's state, and choosing by leaf."""

from collections.abc import Callable, Iterator
from typing import Any

import jax


def nodes(
    tree: Any, matches: type | tuple[type, ...] | Callable[[Any], bool], *, nested: bool = True
) -> Iterator[Any]:
    """Every node of a type, or that passes a test, outermost first. With `nested`, also those inside another."""

    def is_match(node: Any) -> bool:
        return isinstance(node, matches) if isinstance(matches, type | tuple) else matches(node)

    for node in filter(is_match, jax.tree.leaves(tree, is_leaf=is_match)):
        yield node
        if nested:
            yield from nodes(list(node), matches)


def is_function(choice: Any) -> bool:
    """Whether to call it. An Equinox module is callable, and so is a tree of choices that has its shape."""
    return callable(choice) and all(map(callable, jax.tree.leaves(choice)))


def for_each_leaf(name: str, choice: Any, tree: Any) -> Any:
    """Spreads a prefix of `tree`, or what a function of `tree` returns, over its leaves."""
    prefix = choice(tree) if is_function(choice) else choice
    try:
        return jax.tree.map(lambda value, part: jax.tree.map(lambda _: value, part), prefix, tree)
    except ValueError as error:
        raise ValueError(f"{name} must have the parameters' structure, or a prefix of it. {error}") from error


def unzip(like: Any, results: Any, count: int) -> list[Any]:
    """From a tree with a tuple of `count` results in the place of each leaf of `like`, a tree for each result."""
    return [jax.tree.map(lambda _, own, i=i: own[i], like, results) for i in range(count)]
