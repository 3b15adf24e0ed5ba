"""Codecs as a user would write them, with the public interface alone."""

import jax
import jax.numpy as jnp

import jaxgrad


class RunningScale(jaxgrad.Codec):
    """Signs, at a scale that follows the mean magnitude from step to step."""

    def init(self, leaf):
        return {"scale": jnp.ones((), leaf.dtype)}

    def encode(self, x, state, leaf):
        scale = 0.7 * state["scale"] + 0.3 * jnp.mean(jnp.abs(x))
        return (x < 0, scale), {"scale": scale}

    def decode(self, payload, leaf):
        negative, scale = payload
        return jnp.where(negative, -scale, scale)


class RowMeans(jaxgrad.Codec):
    """The mean along the last axis. The payloads add, and depend on the leaf's shape."""

    additive = True

    def encode(self, x, state, leaf):
        return jnp.mean(x, axis=-1, keepdims=True), state

    def decode(self, payload, leaf):
        return jnp.broadcast_to(payload, leaf.shape)


class Dithered(jaxgrad.Codec):
    """Integers, rounded after a shift that the receiver draws again: one part the sender's, one common."""

    def shift(self, leaf):
        own, common = leaf.key(3), leaf.key(4, per_worker=False)
        return jax.random.uniform(own, leaf.shape) + 0.25 * jax.random.uniform(common)

    def encode(self, x, state, leaf):
        return jnp.round(x + self.shift(leaf)).astype(jnp.int16), state

    def decode(self, payload, leaf):
        return payload.astype(leaf.dtype) - self.shift(leaf)
