"""The leaves of the models that are measured, as shapes."""

import jax
import jax.numpy as jnp

Shapes = dict[str, jax.ShapeDtypeStruct]


def _float32(shapes: dict[str, tuple[int, ...]]) -> Shapes:
    return {name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, shape in shapes.items()}


def one_leaf(side: int = 4096) -> Shapes:
    """One square matrix."""
    return _float32({"w": (side, side)})


def gpt2(layers: int = 12) -> Shapes:
    """The 148 leaves of GPT-2, 124M parameters."""
    width = 768
    found = {"wte": (50257, width), "wpe": (1024, width), "ln_f.weight": (width,), "ln_f.bias": (width,)}
    widths = {"attn.c_attn": (1, 3), "attn.c_proj": (1, 1), "mlp.c_fc": (1, 4), "mlp.c_proj": (4, 1)}
    for layer in range(layers):
        for name, (rows, columns) in widths.items():
            found[f"h.{layer}.{name}.weight"] = (rows * width, columns * width)
            found[f"h.{layer}.{name}.bias"] = (columns * width,)
        found |= {f"h.{layer}.ln_{i}.{part}": (width,) for i in (1, 2) for part in ("weight", "bias")}
    return _float32(found)


def llama_layer() -> Shapes:
    """One layer of Llama 3 8B, 218M parameters."""
    width, heads, hidden = 4096, 1024, 14336
    attention = {"q": (width, width), "k": (width, heads), "v": (width, heads), "o": (width, width)}
    mlp = {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
    return _float32(attention | mlp | {"attention_norm": (width,), "mlp_norm": (width,)})


MODELS = {"GPT-2": gpt2, "Llama-8B layer": llama_layer}
