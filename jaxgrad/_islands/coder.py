"""Encoding a tree as one message, and adding messages to a tree. The bytes do not depend on devices or sharding."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgrad._dtypes import wide_dtype
from jaxgrad._exchange import calls, wire
from jaxgrad._exchange.codec import Bits, Leaf
from jaxgrad._exchange.context import EncodeContext, WorkerContext, join_units, split_unit, stack_codec_states
from jaxgrad._exchange.plan import Group, Plan, make_plan, wire_shapes
from jaxgrad._exchange.routes.payloads import encode
from jaxgrad._exchange.rules import Rules
from jaxgrad._exchange.state import init_codec_states
from jaxgrad._kernels import batches, sums
from jaxgrad._kernels.magnitudes import all_finite
from jaxgrad._kernels.platforms import may_be_sharded
from jaxgrad._kernels.sharded import whole

# Vectors by the name of their dtype. Floats lie apart from the packed bytes, so that a reader can check them.
Payload = dict[str, Any]
_FLOATS = ("float32", "float64")
_PACKED = "uint8"


class Encoded(NamedTuple):
    """A message as the devices take it, or several along a first axis."""

    payload: Payload
    gain: Any
    sender: Any  # With the message's number, it seeds a codec that draws at random.
    number: Any


class Coder:
    """The codecs of one model.

    Attributes:
        sizes: The length of each vector of a payload.
    """

    def __init__(self, rules: Rules, tree: Any) -> None:
        self._shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, wide_dtype(x)), tree)
        self._plan = make_plan(rules, self._shapes)
        self._fields = functools.cache(_wire_fields)
        packed = jax.eval_shape(
            _pack, [self._fields(g.codec, g.leaf, len(g.units)) for g in self._plan.groups]
        )
        self.sizes: dict[str, int] = {name: x.size for name, x in packed.items()}

    def init(self) -> Any:
        """The codecs' own state."""
        return init_codec_states(self._plan, len(jax.tree.leaves(self._shapes)))

    def encode(self, tree: Any, state: Any, sender: Any, number: Any) -> tuple[Payload, Any, Array]:
        """The payload, the codecs' next state, and whether `tree` was finite."""
        arrays = jax.tree.leaves(tree)
        plan, state = self._plan_for(arrays), list(state)
        payloads, flags = [], []
        for group in plan.groups:
            codec, buffers = group.codec, join_units(group, arrays)
            finite = codec.shows_nonfinite or batches.stacked(batches.each(all_finite, buffers))
            worker = WorkerContext(sender, number)
            context = EncodeContext(group, worker, buffers, finite, stack_codec_states(group, state))
            own = encode(context)
            payloads.append(
                context.once(lambda leaf, x, codec=codec: codec.payload_to_wire(x, leaf), own.payloads)
            )
            flags.append(own.finite)
            for unit, new in zip(group.units, batches.rows(own.codec_states, len(group.units)), strict=True):
                state[unit.positions[0]] = new
        finite = jnp.all(jnp.concatenate(flags))
        # Stored, or each of its uses would find the payload again.
        return lax.optimization_barrier(_pack(payloads)), state, finite

    def add(self, tree: Any, messages: Encoded) -> Any:
        """`tree + Σ gain · decode(payload)`, over the first axis of `messages`."""
        arrays, structure = jax.tree.flatten(tree)
        groups = self._plan_for(arrays).groups
        like = [self._fields(group.codec, group.leaf, len(group.units)) for group in groups]
        unpacked = jax.vmap(functools.partial(_unpack, like), out_axes=1)(messages.payload)
        for group, payloads in zip(groups, unpacked, strict=True):
            _add_group(group, arrays, messages._replace(payload=payloads))
        return structure.unflatten(arrays)

    def _plan_for(self, arrays: list[Any]) -> Plan:
        """The groups are always those of unsharded leaves. Their codecs are told which may be sharded."""

        def marked(group: Group) -> Group:
            is_sharded = any(may_be_sharded(arrays[i]) for unit in group.units for i in unit.positions)
            return dataclasses.replace(group, leaf=dataclasses.replace(group.leaf, _sharded=is_sharded))

        return dataclasses.replace(self._plan, groups=tuple(map(marked, self._plan.groups)))


def _add_group(group: Group, arrays: list[Any], messages: Encoded) -> None:
    """`messages.payload` has a row for each unit, and in it one for each message."""

    def one(position: Array, base: Array, payloads: Any) -> Array:
        def decode(_: Any, message: Encoded) -> sums.Decoded:
            leaf = dataclasses.replace(
                group.leaf, _position=position, _worker=message.sender, _step=message.number
            )
            decoded = calls.decode(group.codec, group.codec.payload_from_wire(message.payload, leaf), leaf)
            return sums.only_if(message.gain != 0, sums.scaled(decoded, message.gain.astype(leaf.dtype)))

        return sums.add_all(base, decode, messages._replace(payload=payloads))

    positions = jnp.array([unit.positions[0] for unit in group.units], jnp.int32)
    # A pool's sum is cut up and then added, which spares joining its leaves.
    is_pool, added = group.leaf.is_pool, list(arrays)
    zeros = [jnp.zeros(group.leaf.shape, group.leaf.dtype) for _ in group.units] if is_pool else []
    base = batches.batch(zeros) if is_pool else join_units(group, arrays)
    results = batches.rows(batches.each(one, positions, base, messages.payload), len(group.units))
    for unit, result in zip(group.units, results, strict=True):
        split_unit(unit, result, added)
        for i in unit.positions:
            arrays[i] = arrays[i] + added[i] if is_pool else added[i]


def _wire_fields(codec: Any, leaf: Leaf, units: int) -> Any:
    """The shapes of a group's payloads, as they travel."""
    shapes = wire_shapes(codec, leaf)
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((units, *x.shape), x.dtype), shapes)


def _by_vector(tree: Any) -> tuple[list[str], dict[str, list[Any]], Any]:
    """The vector that each field goes to, the fields of each vector, and the tree's structure."""
    fields, structure = jax.tree.flatten(tree, is_leaf=lambda x: isinstance(x, Bits))
    dtypes = [_PACKED if isinstance(x, Bits) else np.dtype(x.dtype).name for x in fields]
    names = [name if name in _FLOATS else _PACKED for name in dtypes]
    vectors = {
        name: [x for x, each in zip(fields, names, strict=True) if each == name] for name in sorted(names)
    }
    return names, vectors, structure


def _pack(tree: Any) -> Payload:
    return {
        name: wire.pack(fields).data
        if name == _PACKED
        else jnp.concatenate([whole(x).ravel() for x in fields])
        for name, fields in _by_vector(tree)[1].items()
    }


def _unpack(like: Any, payload: Payload) -> Any:
    def fields_of(name: str, fields: list[Any]) -> list[Any]:
        if name == _PACKED:
            shapes, structure = jax.tree.flatten(fields)
            return wire.unpack(wire.Packed(payload[name], [None] * len(fields), tuple(shapes), structure))
        parts = lax.split(payload[name], [math.prod(x.shape) for x in fields])
        return [part.reshape(x.shape) for part, x in zip(parts, fields, strict=True)]

    names, vectors, structure = _by_vector(like)
    found = {name: iter(fields_of(name, fields)) for name, fields in vectors.items()}
    return structure.unflatten(next(found[name]) for name in names)
