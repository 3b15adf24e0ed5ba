"""From format 2: giving each fragment the compressor state of its whole leaf's label."""

import re
from typing import Any

from jaxgrad._train.migrations.saved import Saved, fresh, leaves_by_path

_FOR_ONE_LEAF = re.compile(r"\.exchange\[\d+\]\.common\.exchange\.(residual|codec)")


def relabel_fragments(saved: Saved, like: Any) -> Saved:
    """Format 2 labelled a fragment by its own shape. State that only its new compressor has starts afresh."""
    wanted = leaves_by_path(like)
    if not any(map(_FOR_ONE_LEAF.search, wanted)):
        return saved
    leaves = {x.path: x for x in saved.leaves if x.path in wanted or not _FOR_ONE_LEAF.search(x.path)}
    for path, x in wanted.items():
        if _FOR_ONE_LEAF.search(path):
            new = fresh(path, x, saved.workers)
            if path not in leaves or leaves[path].shape != new.shape:
                leaves[path] = new
    return Saved(saved.workers, (*(leaves.pop(path) for path in wanted if path in leaves), *leaves.values()))
