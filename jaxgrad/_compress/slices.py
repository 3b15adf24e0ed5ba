"""How `method="all_to_all"` cuts a leaf into a slice for each worker."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgrad._compress import calls
from jaxgrad._compress.codec import Codec, Leaf
from jaxgrad._kernels.magnitudes import pad_to_multiple
from jaxgrad._kernels.sums import Decoded, Sparse

_MOST_PADDING = 1 / 64  # Of a leaf's columns.


@dataclasses.dataclass(frozen=True)
class Slices:
    """Blocks of a leaf's columns, or else flat and interleaved, so that they are alike even if its regions are not."""

    count: int
    by_columns: bool

    @classmethod
    def of(cls, codec: Codec, leaf: Leaf, workers: int) -> "Slices":
        """By columns, if the codec allows it and the leaf has enough of them."""
        fits = leaf.shape and -leaf.shape[-1] % workers <= _MOST_PADDING * leaf.shape[-1]
        return cls(workers, bool(fits) and codec.slices_by_columns(leaf))

    def part(self, leaf: Leaf, index: Any = 0, sender: Any = 0) -> Leaf:
        """One slice, as a worker sends it."""
        *rows, columns = leaf.shape if self.by_columns else (leaf.size,)
        shape = (*rows, -(-columns // self.count))
        return dataclasses.replace(leaf, shape=shape, _slices=self.count, _slice=index, _worker=sender)

    def summed(self, leaf: Leaf, owner: Any = 0) -> Leaf:
        """The workers' sum of one slice. Its index follows those of the slices, so its random numbers are its own."""
        return dataclasses.replace(self.part(leaf, self.count + owner, owner), _summed=True)

    def _view(self, x: Array) -> tuple[Array, int]:
        """The array with an axis of slices, and that axis."""
        if self.by_columns:
            return pad_to_multiple(x, self.count).reshape(*x.shape[:-1], self.count, -1), -2
        return pad_to_multiple(x.ravel(), self.count).reshape(-1, self.count), -1

    def split(self, x: Array) -> Array:
        """The slices, along a new first axis."""
        return jnp.moveaxis(*self._view(x), 0)

    def take(self, x: Array, index: Any) -> Array:
        """One slice."""
        view, axis = self._view(x)
        return lax.dynamic_index_in_dim(view, index, view.ndim + axis, False, allow_negative_indices=False)

    def join(self, slices: Array, shape: tuple[int, ...]) -> Array:
        """Undoes `split`."""
        if self.by_columns:
            return jnp.moveaxis(slices, 0, -2).reshape(*slices.shape[1:-1], -1)[..., : shape[-1]]
        return slices.T.ravel()[: math.prod(shape)].reshape(shape)

    def spread(self, values: Array, leaf: Leaf) -> Array:
        """One value for each slice, at each of its entries."""
        return self.join(lax.broadcast_in_dim(values, (self.count, *self.part(leaf).shape), [0]), leaf.shape)

    def side_by_side(self, payloads: Any, leaf: Leaf) -> Any:
        """The slices' payloads as `decode` takes them."""
        if not self.by_columns:
            return payloads
        columns = self.part(leaf).shape[-1]
        return jax.tree.map(
            lambda x: self.join(jnp.broadcast_to(x, (*x.shape[:-1], columns)), leaf.shape), payloads
        )

    def decode(self, codec: Codec, payloads: Any, leaf: Leaf, *, summed: bool) -> Decoded:
        """The whole leaf, from this worker's payloads of its slices or from the payloads of their sums."""
        if self.by_columns:
            return calls.decode(
                codec, payloads, dataclasses.replace(leaf, _slices=self.count, _summed=summed)
            )

        def one(index: Array, payload: Any) -> Decoded:
            part = self.summed(leaf, index) if summed else self.part(leaf, index, leaf._worker)
            return calls.decode(codec, payload, part)

        indices = jnp.arange(self.count, dtype=jnp.int32)
        decoded = jax.vmap(one)(indices, payloads)
        if isinstance(decoded, Sparse):
            dense = None if decoded.dense is None else self.join(decoded.dense, leaf.shape)
            return Sparse(decoded.indices * self.count + indices[:, None], decoded.values, dense)
        return self.join(decoded, leaf.shape)
