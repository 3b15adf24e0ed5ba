"""The plan: which leaves are handled together, and how each travels. It holds no arrays."""

import dataclasses
import math
import re
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgrad import _checks
from jaxgrad._dtypes import is_numeric, wide_dtype
from jaxgrad._exchange import wire
from jaxgrad._exchange.codec import Codec, Leaf
from jaxgrad._exchange.dense import DENSE, Predecoded
from jaxgrad._exchange.parts import InParts
from jaxgrad._exchange.rules import Feedback, Rule, Rules
from jaxgrad._exchange.slices import Slices
from jaxgrad._kernels.platforms import may_be_sharded
from jaxgrad._kernels.sharded import FEW
from jaxgrad._kernels.varying import varying_axes
from jaxgrad._optimizers.stacks import leaf_sizes

METHODS = ("auto", "psum", "all_gather", "all_to_all")
_LARGEST_INDEXED = 2**31 - 2**16  # Indices are int32, with room for padding.
_LARGE = 65536  # Above so many entries, a leaf is worth a collective or a kernel of its own.
_LAYERS = 4


class Unit(NamedTuple):
    """What gets one payload: a leaf, or a pool of small leaves end to end."""

    positions: tuple[int, ...]  # Among the leaves of the tree.
    shapes: tuple[tuple[int, ...], ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Group:
    """Units with the same rule, shape and dtype, which share their compiled code.

    Attributes:
        leaf: Each unit, as the codec sees it.
        dtype: That of the updates or, if they are complex, of their parts.
        collectives: The one in each round. There is none outside `share`.
        slices: How all-to-all cuts a unit.
    """

    codec: Codec
    feedback: Feedback | None
    leaf: Leaf
    dtype: np.dtype
    units: tuple[Unit, ...]
    collectives: tuple[str, ...]
    slices: Slices | None

    @property
    def size(self) -> int:
        """The entries in all its units."""
        return self.leaf.size * len(self.units)

    @property
    def is_plain(self) -> bool:
        """Whether the entries are summed as they are, with no residual. A NaN then shows by itself."""
        return self.codec is DENSE and self.feedback is None and self.collectives == ("psum",)

    @property
    def stays_sharded(self) -> bool:
        """Whether the leaf may be sharded, and each device keeps to its own shard of it and of its payload."""
        leaf, is_cut_flat = self.leaf, self.slices and self.slices.flat and len(self.leaf.shape) > 1
        fits = leaf.is_sharded and leaf.size > FEW and not (leaf.is_pool or is_cut_flat)
        return fits and self.codec.keeps_shape(leaf)

    @property
    def codec_checks(self) -> bool:
        """Whether to save a pass, and let the payloads alone tell if the updates were finite.

        That keeps every update until the exchange, and a model that has to be sharded has no room for that.
        """
        is_large = self.leaf.size > _LARGE and not (self.leaf.is_pool or self.leaf.is_sharded)
        return is_large and self.codec.shows_nonfinite and self.collectives != ("psum", "psum")


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    """The groups of one tree. Leaves that are empty or hold no numbers are in none, and pass through."""

    groups: tuple[Group, ...]
    workers: int

    def bytes_per_worker(self) -> float:
        """What one worker sends by ring algorithms, without each unit's flag and the padding to whole bytes."""
        total = 0.0
        for group in self.groups:
            leaf, slices = group.leaf, group.slices
            sent = [slices.part(leaf), slices.summed(leaf)] if slices else [leaf]
            copies = (self.workers - 1) * (2 / self.workers if "psum" in group.collectives else 1)
            total += copies * len(group.units) * sum(payload_bytes(group.codec, each) for each in sent)
        return total


def wire_shapes(codec: Codec, leaf: Leaf) -> Any:
    """The shapes of one payload, as it travels."""

    def packed(x: Any) -> Any:
        payload, _ = codec.encode(x, jax.tree.map(jnp.array, codec.init(leaf)), leaf)
        return codec.payload_to_wire(payload, leaf)

    return jax.eval_shape(packed, jax.ShapeDtypeStruct(leaf.shape, leaf.dtype))


def payload_bytes(codec: Codec, leaf: Leaf) -> float:
    """The size of one payload on the wire."""
    return wire.size_in_bits(wire_shapes(codec, leaf)) / 8


def check_method(rules: Rules, method: str) -> None:
    """Raises unless every codec in `rules` can travel by `method`."""
    _checks.one_of("method", method, METHODS)
    for rule in rules.by_label.values():
        codec, name = rule.codec, type(rule.codec).__name__
        if method == "psum" and not codec.additive:
            raise ValueError(
                f"method='psum' needs payloads that add, and {name}'s do not. Use method='auto'."
            )
        if method == "all_to_all" and not codec.additive and codec.sparse and rule.feedback is None:
            raise ValueError(
                f"method='all_to_all' compresses twice, and {name} would drop most of the sum the second time. "
                "Wrap the compressor in error_feedback, or use method='all_gather'."
            )


def make_plan(
    rules: Rules, tree: Any, workers: int | None = None, *, method: str = "auto", residual: Any = None
) -> Plan:
    """The plan for a tree of arrays or shapes. With no `workers`, nothing travels."""
    arrays, structure = jax.tree.flatten(tree)
    residuals = [None] * len(arrays) if residual is None else structure.flatten_up_to(residual)
    members: dict[tuple[Rule, Hashable, int | None], list[int]] = {}
    sizes = leaf_sizes(tree)
    rows = zip(rules.for_leaves(tree), sizes, arrays, residuals, strict=True)
    for position, (rule, size, *own) in enumerate(rows):
        if is_numeric(own[0]) and size:
            # Joined or stacked, one array would spread its dtype or its mesh axes to the others.
            kind = tuple((jax.typeof(x).dtype, varying_axes(x)) for x in own if x is not None)
            alone = position if size > rule.codec.pools_up_to else None
            members.setdefault((rule, kind, alone), []).append(position)

    alike: dict[tuple[Rule, Hashable, Leaf], list[Unit]] = {}
    for (rule, kind, alone), positions in members.items():
        unit = Unit(tuple(positions), tuple(jax.typeof(arrays[i]).shape for i in positions))
        first = arrays[positions[0]]
        # A stack of small leaves is a pool by itself.
        is_pool = len(positions) > 1 or (alone is None and jax.typeof(first).size != sizes[positions[0]])
        alike.setdefault((rule, kind, _as_seen(unit, first, is_pool)), []).append(unit)
    groups, paths = [], [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(tree)]
    for (rule, _, leaf), units in alike.items():
        group = _group(rule, leaf, units, jax.typeof(arrays[units[0].positions[0]]).dtype, workers, method)
        kinds = _sharded_alike(units, paths) if group.stays_sharded else [units]
        groups += [dataclasses.replace(group, units=tuple(each)) for each in kinds]
    return Plan(tuple(groups), workers or 1)


def _sharded_alike(units: Sequence[Unit], paths: Sequence[str]) -> list[list[Unit]]:
    """Leaves of one shape may be sharded differently, and stacking their payloads would then move them.

    Their shardings are not known yet. But one name in each of a model's many layers is as good as one sharding.
    Only the first number in a name counts layers, since a second may tell a layer's input from its output.
    """
    kinds: dict[str, list[Unit]] = {}
    for unit in units:
        kinds.setdefault(re.sub(r"\d+(?=.*[A-Za-z])", "", paths[unit.positions[0]], count=1), []).append(unit)
    return [
        each for kind in kinds.values() for each in ([kind] if len(kind) >= _LAYERS else [[x] for x in kind])
    ]


def _as_seen(unit: Unit, first: Any, is_pool: bool) -> Leaf:
    shape = (sum(map(math.prod, unit.shapes)),) if is_pool else unit.shapes[0]
    if jnp.iscomplexobj(first):
        shape = (*shape[:-1], 2 * shape[-1]) if shape else (2,)
    return Leaf(shape, jnp.finfo(wide_dtype(first)).dtype, _pooled=is_pool, _sharded=may_be_sharded(first))


def _group(
    rule: Rule, leaf: Leaf, units: Sequence[Unit], dtype: Any, workers: int | None, method: str
) -> Group:
    codec = rule.codec if rule.codec.applies_to_leaf(leaf) else DENSE
    is_indexed = type(codec).decode_entries is not Codec.decode_entries and not codec.decodes_elementwise
    if is_indexed and leaf.size > _LARGEST_INDEXED:
        codec = InParts(codec, -(-2 * leaf.size // _LARGEST_INDEXED))
    slices = None
    if workers is None:
        collectives = ()
    elif codec.additive and method != "all_gather":  # A psum already is an all-to-all that loses nothing.
        collectives = ("psum", "psum") if codec.in_two_sums else ("psum",)
    elif method == "all_to_all":
        collectives, slices = ("all_to_all", "all_gather"), Slices.of(codec, leaf, workers)
    elif method == "auto" and _gathering_costs_more(codec, leaf, workers):
        codec, collectives = Predecoded(codec, workers), ("psum",)
    else:
        collectives = ("all_gather",)
    real = jnp.finfo(dtype).dtype if jnp.issubdtype(dtype, jnp.complexfloating) else dtype
    return Group(codec, rule.feedback, leaf, real, tuple(units), collectives, slices)


def _gathering_costs_more(codec: Codec, leaf: Leaf, workers: int) -> bool:
    """Than a dense psum of what the payloads stand for, which gives the same sum."""
    dense = leaf.size * leaf.dtype.itemsize
    return leaf.size > _LARGE and workers * payload_bytes(codec, leaf) >= 2 * dense
