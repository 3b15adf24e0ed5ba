"""Bytes by calculation, from shapes alone."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import optax

from jaxgrad._compress import step
from jaxgrad._compress.codec import Leaf
from jaxgrad._compress.compressor import Compressor, rules_of
from jaxgrad._compress.pools import Pool, find_pools
from jaxgrad._compress.rules import Rules
from jaxgrad._compress.scheme import Scheme
from jaxgrad._share import wire
from jaxgrad._share.all_to_all import slice_of, sum_of
from jaxgrad._share.exchange import collective_for


def _payload_bytes(scheme: Scheme, leaf: Leaf) -> float:
    def packed(x: Any) -> Any:
        return scheme.pack(scheme.compress(x, scheme.init(leaf), leaf)[0], leaf)

    return wire.size_in_bits(jax.eval_shape(packed, jax.ShapeDtypeStruct(leaf.shape, leaf.dtype))) / 8


def _compressed(rules: Rules, params: Any) -> Iterator[tuple[Scheme, Leaf, Pool]]:
    """Everything that gets a payload, with the positions of the leaves that it holds."""
    arrays, by_leaf = jax.tree.leaves(params), rules.for_leaves(params)
    pools = find_pools(by_leaf, arrays)
    alone = sorted(set(range(len(arrays))).difference(*pools))
    for positions in [*pools, *([i] for i in alone)]:
        array = arrays[positions[0]]
        if len(positions) > 1:
            size = sum(jax.typeof(arrays[i]).size for i in positions)
            array = jax.ShapeDtypeStruct((size,), jax.typeof(array).dtype)
        if found := step.describe(array, by_leaf[positions[0]][0]):
            yield *found, positions


def leaf_payloads(tx: optax.GradientTransformation, params: Any) -> list[tuple[str, int, float]]:
    """The path, entries and payload bytes of every leaf that a compressor or `share` inside `tx` handles.

    The leaves of a pool divide its bytes by their entries.
    """
    rows = []
    payload_bytes = functools.cache(_payload_bytes)

    def init(params: Any) -> None:
        with step.record_inits() as seen:
            tx.init(params)
        for rules, tree in seen:
            leaves, found = jax.tree.leaves_with_path(tree), {}
            for scheme, leaf, positions in _compressed(rules, tree):
                sizes = {i: jax.typeof(leaves[i][1]).size for i in positions}
                whole = sum(sizes.values())
                for i, size in sizes.items():
                    found[i] = leaf.size * size // whole, payload_bytes(scheme, leaf) * size / whole
            rows.extend((jax.tree_util.keystr(leaves[i][0]), *found[i]) for i in sorted(found))

    jax.eval_shape(init, params)
    return rows


def bytes_per_worker(compressor: Compressor | None, params: Any, workers: int, method: str = "auto") -> float:
    """What one worker sends in one exchange, without the flag on each leaf and the padding of a message."""
    total = 0.0
    payload_bytes = functools.cache(_payload_bytes)
    for scheme, leaf, _ in _compressed(rules_of(compressor), params):
        collective = collective_for(scheme, method)
        sent = [slice_of(leaf, workers), sum_of(leaf, workers)] if collective == "all_to_all" else [leaf]
        copies = (workers - 1) * (2 / workers if collective == "psum" else 1)
        total += copies * sum(payload_bytes(scheme, each) for each in sent)
    return total
