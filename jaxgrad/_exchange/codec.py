"""The interface that a compression scheme implements."""

import abc
import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxgrad._kernels import random_bits


@dataclasses.dataclass(frozen=True)
class Leaf:
    """What a codec knows of the array it works on. Sender and receiver see the same `Leaf`.

    Attributes:
        shape: The array's shape. Under `method="all_to_all"` the array is one slice of a leaf.
        dtype: float32, or float64 for a leaf that wide. A complex leaf is its real and imaginary parts in turn.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    _step: ArrayLike = 0
    _position: ArrayLike = 0  # Among the leaves of the tree.
    _worker: ArrayLike = 0  # The sender.
    _slice: ArrayLike = 0
    _slices: int = 1
    _summed: bool = False
    _pooled: bool = False
    _sharded: bool = False

    @property
    def size(self) -> int:
        """The number of entries."""
        return math.prod(self.shape)

    @property
    def step(self) -> ArrayLike:
        """The number of the exchange or, between islands, of the sender's message."""
        return self._step

    @property
    def slices(self) -> int:
        """How many slices `method="all_to_all"` has cut the leaf into, and otherwise 1."""
        return self._slices

    @property
    def is_sum(self) -> bool:
        """Whether this is the workers' sum of a slice, which `method="all_to_all"` compresses again."""
        return self._summed

    @property
    def is_pool(self) -> bool:
        """Whether this is several small leaves end to end, or a slice of them."""
        return self._pooled

    @property
    def is_sharded(self) -> bool:
        """Whether the compiler may have spread the array over several devices. It must not change a result."""
        return self._sharded

    def key(self, seed: ArrayLike = 0, *, per_worker: bool = True) -> Array:
        """A random key that is new for every leaf and step and, if `per_worker`, for every sender."""
        words = [self._word(seed, per_worker, salt) for salt in (1, 2)]
        return jax.random.wrap_key_data(jnp.stack(words), impl="threefry2x32")

    def random_word(self, seed: ArrayLike = 0, *, per_worker: bool = True) -> Array:
        """As `key`, but one uint32, to start a cheaper generator from."""
        return self._word(seed, per_worker, 0)

    def _word(self, seed: ArrayLike, per_worker: bool, salt: int) -> Array:
        worker = self._worker if per_worker else 0
        return random_bits.stream(seed, salt, self._step, self._position, self._slice, worker)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Bits:
    """A part of a payload that travels at `width` bits a value.

    Attributes:
        values: Unsigned integers below `2**width`.
        width: From 0 to 32.
    """

    values: Array
    width: int = dataclasses.field(metadata={"static": True})


class Codec(abc.ABC):
    """Turns one array into a payload and back. `Compressor.from_codec` makes a transformation of it.

    Only `encode` and `decode` are needed. The rest saves time or bytes, and is all that the built-in schemes use.

    A codec sees only non-empty float32 or float64 arrays, and need not care for NaN or inf. Its methods are
    traced, also under `vmap`, so the payload's shapes may depend on `leaf` but not on the values.

    Attributes:
        additive: Set it if decoding a sum of payloads gives the sum of the decoded payloads. They then travel by
            `psum`, and must hold floats only.
        sparse: Set it if most entries are dropped, so that compressing twice needs `error_feedback`.
        stateless: Set it if `init` returns None, and the compressor's state then has no tree for it.
        pools_up_to: Leaves of at most this many entries are joined into one vector. Needs `stateless`.
        decodes_elementwise: Set it if `decode` needs no scatter. Only a CPU then uses `decode_entries`.
        shows_nonfinite: Set it if the payload holds a NaN or inf exactly when the array does. That saves a pass
            over the update, whose norm is then estimated from a sample if it is large.
        in_two_sums: Set it, with `additive`, to travel by `first_sum`, `second_sum` and `from_sums`.
        refuses_feedback: If `error_feedback` around this codec would diverge, the message that says why.
    """

    additive: bool = False
    sparse: bool = False
    stateless: bool = False
    pools_up_to: int = 0
    decodes_elementwise: bool = False
    shows_nonfinite: bool = False
    in_two_sums: bool = False
    refuses_feedback: str | None = None

    def init(self, leaf: Leaf) -> Any:
        """The state that the codec keeps for a leaf: a pytree of arrays, or None."""
        return None

    @abc.abstractmethod
    def encode(self, x: Array, state: Any, leaf: Leaf) -> tuple[Any, Any]:
        """Returns the payload and the next state.

        The payload is a pytree of arrays and `Bits`. An array travels at the width of its dtype, and booleans at
        one bit.
        """

    @abc.abstractmethod
    def decode(self, payload: Any, leaf: Leaf) -> Array:
        """Returns the array that `payload` stands for, of `leaf.shape`."""

    def applies_to_leaf(self, leaf: Leaf) -> bool:
        """False sends this leaf dense."""
        return True

    def keeps_shape(self, leaf: Leaf) -> bool:
        """Whether the codec works on this leaf without flattening it, so that each shard can stay on its device.

        Otherwise a sharded leaf is gathered inside its worker to be encoded.
        """
        return False

    def decode_entries(self, payload: Any, leaf: Leaf) -> tuple[Array, Array] | None:
        """In place of `decode`: distinct int32 indices into the flat array, and their values.

        Many payloads are then summed without a dense copy of each. An index past the end marks an unused slot.
        """
        return None

    def entries_sent(self, payload: Any, leaf: Leaf) -> Array | int:
        """How many entries the payload carries, for `health`."""
        return leaf.size

    def payload_to_wire(self, payload: Any, leaf: Leaf) -> Any:
        """A shorter form of the payload that loses nothing. It is made only if the payload is gathered."""
        return payload

    def payload_from_wire(self, packed: Any, leaf: Leaf) -> Any:
        """Undoes `payload_to_wire`."""
        return packed

    def clip_unit(self, state: Any) -> Array:
        """What `error_feedback(clip=...)` is a multiple of. Without it, nothing is clipped."""
        return jnp.array(jnp.inf)

    def condense_leaf(self, x: Array, leaf: Leaf) -> Any:
        """The first part of `encode`, which reads the array and returns something far smaller.

        It is compiled for each leaf and so fuses with the optimizer. The rest is compiled once for each shape.
        """
        return x

    def encode_condensed(self, condensed: Any, state: Any, leaf: Leaf) -> tuple[Any, Any]:
        """The rest of `encode`."""
        return self.encode(condensed, state, leaf)

    def slices_by_columns(self, leaf: Leaf) -> bool:
        """Whether `method="all_to_all"` may cut this leaf along its last axis, and not into flat slices.

        The last axis of each array from `condense_leaf` must then be those columns, and that of each in the
        payload the columns or 1. `decode` is given the slices' payloads side by side, with every column filled in.
        """
        return False

    def first_sum(self, x: Array, state: Any, leaf: Leaf) -> Any:
        """The floats that the workers sum first."""
        raise NotImplementedError(f"{type(self).__name__} is in_two_sums, so it needs first_sum.")

    def second_sum(self, x: Array, first: Any, leaf: Leaf) -> tuple[Any, Any]:
        """Given the first sum: what all workers make of it alike, and the floats that they sum next."""
        raise NotImplementedError(f"{type(self).__name__} is in_two_sums, so it needs second_sum.")

    def from_sums(self, common: Any, second: Any, state: Any, leaf: Leaf) -> tuple[Any, Any]:
        """The payload and the next state, given the second sum or one worker's part of it."""
        raise NotImplementedError(f"{type(self).__name__} is in_two_sums, so it needs from_sums.")
