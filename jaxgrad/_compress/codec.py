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
        shape: The array's shape. Under `method="all_to_all"` the array is one flat slice of a leaf.
        dtype: float32, or float64 for a leaf that wide. A complex leaf is its real and imaginary parts in turn.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    _step: ArrayLike = 0
    _position: ArrayLike = 0  # Among the leaves of the tree.
    _worker: ArrayLike = 0  # The sender.
    _slice: ArrayLike = 0
    _slices: int = 1
    _summed: bool = False  # Whether the slice is the workers' sum, on its way to the second compression.

    @property
    def size(self) -> int:
        """The number of entries."""
        return math.prod(self.shape)

    def key(self, seed: ArrayLike = 0, *, per_worker: bool = True) -> Array:
        """A random key that is new for every leaf and step and, if `per_worker`, for every sender."""
        words = [stream(self, seed, per_worker=per_worker, salt=salt) for salt in (1, 2)]
        return jax.random.wrap_key_data(jnp.stack(words), impl="threefry2x32")


def stream(leaf: Leaf, seed: ArrayLike, *, per_worker: bool, salt: int = 0) -> Array:
    """As `Leaf.key`, for the counter hash."""
    worker = leaf._worker if per_worker else 0
    return random_bits.stream(seed, salt, leaf._step, leaf._position, leaf._slice, worker)


class Codec(abc.ABC):
    """Turns one array into a payload and back. `Compressor.from_codec` makes a transformation of it.

    A codec sees only non-empty float32 or float64 arrays, and need not care for NaN or inf. Its methods are
    traced, also under `vmap`, so the payload's shapes may depend on `leaf` but not on the values.

    Attributes:
        additive: Set it if decoding a sum of payloads gives the sum of the decoded payloads. They then travel by
            `psum`, and must hold floats only.
        sparse: Set it if most entries are dropped, so that compressing twice needs `error_feedback`.
    """

    additive: bool = False
    sparse: bool = False

    def init(self, leaf: Leaf) -> Any:
        """The state that the codec keeps for a leaf: a pytree of arrays, or None."""
        return None

    @abc.abstractmethod
    def encode(self, x: Array, state: Any, leaf: Leaf) -> tuple[Any, Any]:
        """Returns the payload and the next state.

        The payload is a pytree of arrays. Each travels at the width of its dtype, and booleans at one bit.
        """

    @abc.abstractmethod
    def decode(self, payload: Any, leaf: Leaf) -> Array:
        """Returns the array that `payload` stands for, of `leaf.shape`."""
