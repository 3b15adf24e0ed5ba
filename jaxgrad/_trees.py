"""Finding the parts of an optimizer's state."""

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
