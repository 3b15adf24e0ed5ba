"""Bringing a checkpoint of an older format up to the current one, as `restore` reads it.

To change the format, raise `folder.FORMAT_VERSION`, add the step from the last version to `MIGRATIONS`, and run
`python -m tests.train.make_fixture`. The files of a checkpoint are never rewritten.
"""

import dataclasses
import re
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxgrad._train import folder
from jaxgrad._train.layout import TrainState
from jaxgrad._train.replicate import unreplicate
from jaxgrad._train.resize import merge


@dataclasses.dataclass(frozen=True)
class SavedLeaf:
    """One leaf of a checkpoint.

    Attributes:
        path: As `jax.tree_util.keystr` gives it.
        shape: The whole shape, with the axis of the saved workers.
        dtype: The name of the dtype.
        read: Returns the whole value on the host; for a random key, its raw data. A leaf that keeps the `read`
            it came with is still loaded shard by shard.
    """

    path: str
    shape: tuple[int, ...]
    dtype: str
    read: Callable[[], np.ndarray]


@dataclasses.dataclass(frozen=True)
class Saved:
    """What a checkpoint holds.

    Attributes:
        workers: The length of the workers' axis, or None if there is none.
        leaves: In the order of the tree.
    """

    workers: int | None
    leaves: tuple[SavedLeaf, ...]


# Takes what one format holds and the `like` of `restore`, and returns what the next format would hold. It may rename,
# reorder, add and drop leaves, and give one a `read` that computes new values from any old ones. It runs on every
# process, and before a change in the number of workers. Reading is collective, so all must read the same leaves.
Migration = Callable[[Saved, Any], Saved]


def _one_state_a_worker(saved: Saved, like: Any) -> Saved:
    """With `shard_params`, format 1 held an optimizer state for each device, made for its shards of the parameters."""
    workers, rows = (
        saved.workers,
        {x.shape[0] for x in saved.leaves if x.path.startswith(".opt_state") and x.shape},
    )
    if not isinstance(like, TrainState) or not workers or rows <= {workers}:
        return saved
    devices, old = max(rows) // workers, {leaf.path: leaf for leaf in saved.leaves}

    def joined(leaf: SavedLeaf, shape: tuple[int, ...]) -> SavedLeaf:
        shard = leaf.shape[1:]
        widened = [(*shard[:i], n * devices, *shard[i + 1 :]) for i, n in enumerate(shard)]
        axis = widened.index(shape) if shape != shard and shape in widened else None

        def read() -> np.ndarray:
            value = leaf.read()
            parts = np.moveaxis(value.reshape(workers, devices, *value.shape[1:]), 1, 0)
            if axis is not None:
                return np.concatenate(parts, axis + 1)
            # The first device's copy of a whole parameter was the one that counted.
            return parts[0] if len(shard) else merge(parts, None)

        return SavedLeaf(leaf.path, (workers, *(shard if axis is None else shape)), leaf.dtype, read)

    def fresh(path: str, x: Any) -> SavedLeaf:
        shape = (workers, *x.shape[1:])
        return SavedLeaf(path, shape, str(x.dtype), lambda: np.broadcast_to(unreplicate(x), shape))

    wanted = {jax.tree_util.keystr(path): x for path, x in jax.tree.leaves_with_path(like)}
    leaves = []
    for path, x in wanted.items():
        if path in old:
            leaves.append(joined(old[path], x.shape[1:]) if path.startswith(".opt_state") else old[path])
        elif ".codec" in path:  # `low_rank` takes some leaves whose shards were too small for it.
            leaves.append(fresh(path, x))
    return Saved(workers, (*leaves, *(leaf for path, leaf in old.items() if path not in wanted)))


def _muloco_by_role(saved: Saved, like: Any) -> Saved:
    """In format 1, `muloco` gave Muon just the leaves with two axes. One that changes optimizer keeps its momentum."""
    old = {leaf.path: leaf for leaf in saved.leaves}
    wanted = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(like)]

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


# By the version that each starts from.
MIGRATIONS: dict[int, Migration] = {
    1: lambda saved, like: _one_state_a_worker(_muloco_by_role(saved, like), like)
}


def migrate(saved: Saved, version: int, like: Any) -> Saved:
    """Returns what was saved in format `version` as the current format would hold it."""
    for old in range(version, folder.FORMAT_VERSION):
        saved = MIGRATIONS[old](saved, like)
    return saved
