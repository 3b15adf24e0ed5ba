"""Which codec and which feedback each leaf gets."""

import dataclasses
from collections.abc import Hashable, Mapping
from typing import Any

import jax

from jaxgrad._exchange.codec import Codec
from jaxgrad._exchange.dense import DENSE
from jaxgrad._trees import is_function


@dataclasses.dataclass(frozen=True, eq=False)
class Feedback:
    """The arguments of `error_feedback`."""

    decay: Any
    clip: Any
    clip_every: int


@dataclasses.dataclass(frozen=True, eq=False)
class Rule:
    """A codec, and the feedback around it if any."""

    codec: Codec
    feedback: Feedback | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Rules:
    """A rule for each label. Without `labels` there is one, under None."""

    by_label: Mapping[Hashable, Rule]
    labels: Any = None

    def for_leaves(self, tree: Any) -> list[Rule]:
        """The rule of each leaf of `tree`, in the order of `jax.tree.leaves`."""
        if self.labels is None:
            return [self.by_label[None]] * len(jax.tree.leaves(tree))
        if not jax.tree.leaves(tree):
            return []
        labels = self.labels(tree) if is_function(self.labels) else self.labels
        try:
            names = jax.tree.leaves(jax.tree.broadcast(labels, tree))
        except ValueError as error:
            raise ValueError(
                f"labels must have the structure of the parameters, or of a prefix of them: {error}"
            ) from error
        for name, (path, _) in zip(names, jax.tree.leaves_with_path(tree), strict=True):
            if name not in self.by_label:
                raise ValueError(
                    f"The leaf {jax.tree_util.keystr(path)} has the label {name!r}, "
                    f"but compressors has only {list(self.by_label)}. Add it there."
                )
        return [self.by_label[name] for name in names]


ALL_DENSE = Rules({None: Rule(DENSE)})
