"""From format 1: moving `muloco`'s leaves to the optimizer that their role gives them."""

import dataclasses
import re
from typing import Any

import numpy as np

from jaxgrad._train.migrations.saved import Saved, leaves_by_path


def muloco_by_role(saved: Saved, like: Any) -> Saved:
    """In format 1, `muloco` gave Muon just the leaves with two axes. One that changes optimizer keeps its momentum."""
    old = {leaf.path: leaf for leaf in saved.leaves}
    wanted = list(leaves_by_path(like))

    def square(mean: np.ndarray) -> np.ndarray:
        """At a decay of 0.9, the running mean of noise has a nineteenth of its square."""
        return np.broadcast_to(19 * np.mean(np.abs(mean) ** 2), mean.shape)

    for path in [path for path in wanted if path not in old]:
        if found := re.fullmatch(r"(.*inner_states\[')(adam|muon)('\]\.inner_state\[0\]\.)(mu|nu)(.*)", path):
            start, optimizer, middle, moment, name = found.groups()
            other = f"{start}{'muon' if optimizer == 'adam' else 'adam'}{middle}"
            if source := next((x for x in saved.leaves if x.path == f"{other}mu{name}"), None):
                read = source.read if moment == "mu" else lambda source=source: square(source.read())
                old[path] = dataclasses.replace(source, path=path, read=read)
                for each in ("mu", "nu"):
                    old.pop(f"{other}{each}{name}", None)
    if old.keys() == {leaf.path for leaf in saved.leaves}:
        return saved
    return Saved(saved.workers, (*(old.pop(path) for path in wanted if path in old), *old.values()))
