"""A decoder of Llama's form, with float32 parameters and each layer recomputed for the gradient."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, P, lax

_HEAD = 128


@dataclasses.dataclass(frozen=True)
class Llama:
    """By default Llama 3 8B."""

    stacked: bool
    dtype: str = "bfloat16"  # Of the activations. A dense step's gradients travel in it too.
    layers: int = 32
    width: int = 4096
    key_width: int = 1024
    hidden: int = 14336
    vocabulary: int = 128256

    def shapes(self, mesh: Any, axis: str) -> Any:
        """The parameters, each sharded over `axis` along the model's width."""
        d, k, h = self.width, self.key_width, self.hidden
        layer = {
            "q": (d, d),
            "k": (d, k),
            "v": (d, k),
            "o": (d, d),
            "gate": (d, h),
            "up": (d, h),
            "down": (h, d),
        }
        layer |= {"attention_norm": (d,), "mlp_norm": (d,)}

        def leaves(shapes: dict[str, tuple[int, ...]], *leading: int) -> dict[str, jax.ShapeDtypeStruct]:
            def one(name: str, shape: tuple[int, ...]) -> jax.ShapeDtypeStruct:
                spec = P(*[None] * (len(leading) + (name in ("o", "down", "embedding"))), axis)
                return jax.ShapeDtypeStruct(
                    (*leading, *shape), jnp.float32, sharding=jax.NamedSharding(mesh, spec)
                )

            return {name: one(name, shape) for name, shape in shapes.items()}

        layers = leaves(layer, self.layers) if self.stacked else [leaves(layer) for _ in range(self.layers)]
        ends = {"embedding": (self.vocabulary, d), "norm": (d,), "head": (d, self.vocabulary)}
        return {"layers": layers, **leaves(ends)}

    def loss(self, params: Any, tokens: Array, *, batch_axes: tuple[str, ...]) -> Array:
        """The mean loss on each next token. Activations are sharded by example."""

        def by_example(x: Array) -> Array:
            return lax.with_sharding_constraint(x, P(batch_axes))

        def times(x: Array, w: Array) -> Array:
            return by_example(x @ w.astype(self.dtype))

        def normed(x: Array, gain: Array) -> Array:
            x = x.astype(jnp.float32)
            return (x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-5) * gain).astype(self.dtype)

        @jax.checkpoint
        def layer(x: Array, w: Any) -> tuple[Array, None]:
            y = normed(x, w["attention_norm"])
            q, k, v = (times(y, w[name]).reshape(*y.shape[:2], -1, _HEAD) for name in "qkv")
            x += times(jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape), w["o"])
            y = normed(x, w["mlp_norm"])
            return x + times(jax.nn.silu(times(y, w["gate"])) * times(y, w["up"]), w["down"]), None

        x = by_example(
            lax.with_sharding_constraint(params["embedding"].astype(self.dtype), P())[tokens[:, :-1]]
        )
        if self.stacked:
            x, _ = lax.scan(layer, x, params["layers"])
        for w in () if self.stacked else params["layers"]:
            x, _ = layer(x, w)
        logits = times(normed(x, params["norm"]), params["head"]).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()
