"""Bringing a checkpoint of an older format up to the current one, as `restore` reads it.

To change the format, raise `folder.FORMAT_VERSION`, add the step from the last version to `MIGRATIONS`, and run
`python -m tests.train.make_fixture`. The files of a checkpoint are never rewritten.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxgrad._train import folder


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

# By the version that each starts from.
MIGRATIONS: dict[int, Migration] = {}


def migrate(saved: Saved, version: int, like: Any) -> Saved:
    """Returns what was saved in format `version` as the current format would hold it."""
    for old in range(version, folder.FORMAT_VERSION):
        saved = MIGRATIONS[old](saved, like)
    return saved
