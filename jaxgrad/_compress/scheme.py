"""What the library needs of a codec beyond the public interface, with defaults that suit any codec."""

import abc
import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxgrad._compress.codec import Codec, Leaf
from jaxgrad._compress.decoded import Decoded, Sparse, add


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Bits:
    """Unsigned integers below `2**width`, which travel at `width` bits each."""

    values: Array
    width: int = dataclasses.field(metadata={"static": True})


class Scheme(Codec):
    """A codec with the hooks that make it fast."""

    # Whether the codec takes leaves as vectors. Leaves of one size, and not only of one shape, then share code.
    flat: bool = True
    # Leaves of at most this many entries are compressed as one vector. The codec must keep no state.
    pool: int = 0

    @property
    def codec(self) -> Codec:
        """The codec as its user knows it."""
        return self

    def for_leaf(self, leaf: Leaf) -> "Scheme":
        """The scheme that handles this leaf."""
        return self

    @abc.abstractmethod
    def compress(self, x: Array, state: Any, leaf: Leaf) -> tuple[Any, Any]:
        """As `encode`, given a vector if the scheme is flat."""

    @abc.abstractmethod
    def expand(self, payload: Any, leaf: Leaf) -> Decoded:
        """As `decode`, but the result may be sparse. It takes what `compress` or `unpack` returns."""

    def kept(self, payload: Any, leaf: Leaf) -> Array | int:
        """How many entries the payload carries."""
        return leaf.size

    def tau_of(self, state: Any) -> Any:
        """The threshold that `error_feedback(clip=...)` refers to. Without one, nothing is clipped."""
        return jnp.inf

    def pack(self, payload: Any, leaf: Leaf) -> Any:
        """The payload as it travels. Packing loses nothing, so it is skipped where nothing travels."""
        return payload

    def unpack(self, packed: Any, leaf: Leaf) -> Any:
        """Undoes `pack`, for payloads that may be stacked along leading axes."""
        return packed

    def encode(self, x: Array, state: Any, leaf: Leaf) -> tuple[Any, Any]:
        return self.compress(x.reshape(-1) if self.flat else x, state, leaf)

    def decode(self, payload: Any, leaf: Leaf) -> Array:
        decoded = self.expand(payload, leaf)
        if isinstance(decoded, Sparse):
            return add(jnp.zeros(leaf.shape, leaf.dtype), decoded)
        return decoded.reshape(leaf.shape)


class Dense(Scheme):
    """Sends every entry as it is."""

    additive = True

    def compress(self, x: Array, state: None, leaf: Leaf) -> tuple[Array, None]:
        return x, state

    def expand(self, payload: Array, leaf: Leaf) -> Array:
        return payload


DENSE = Dense()


class Custom(Scheme):
    """A user's codec, with its results checked."""

    flat = False

    def __init__(self, codec: Codec) -> None:
        self._codec = codec
        self._name = type(codec).__name__
        self.additive = codec.additive
        self.sparse = codec.sparse

    @property
    def codec(self) -> Codec:
        return self._codec

    def init(self, leaf: Leaf) -> Any:
        return jax.tree.map(jnp.array, self._codec.init(leaf))

    def compress(self, x: Array, state: Any, leaf: Leaf) -> tuple[Any, Any]:
        result = self._codec.encode(x, state, leaf)
        if not (type(result) is tuple and len(result) == 2 and jax.tree.leaves(result[0])):
            raise TypeError(f"{self._name}.encode must return (payload, state), with arrays in the payload.")
        payload, new_state = jax.tree.map(jnp.asarray, result)
        if jax.tree.map(jnp.shape, new_state) != jax.tree.map(jnp.shape, state):
            raise TypeError(f"{self._name}.encode must return a state of the same shapes as init gave it.")
        if self.additive and not all(jnp.issubdtype(x.dtype, jnp.floating) for x in jax.tree.leaves(payload)):
            raise TypeError(f"{self._name} is additive, so its payload must hold floats only.")
        return payload, new_state

    def expand(self, payload: Any, leaf: Leaf) -> Array:
        x = jnp.asarray(self._codec.decode(payload, leaf), leaf.dtype)
        if x.shape != leaf.shape:
            raise TypeError(f"{self._name}.decode must return leaf.shape, {leaf.shape}, not {x.shape}.")
        return x
