"""Real gradients from `distilbert/distilgpt2`."""

from typing import Any

import jax
import numpy as np
import optax

_MODEL = "distilbert/distilgpt2"
_HEADS, _TOKENS = 12, 256


def _loss(params: dict[str, Any], tokens: jax.Array) -> jax.Array:
    def norm(name: str, x: jax.Array) -> jax.Array:
        return jax.nn.standardize(x, epsilon=1e-5) * params[f"{name}.weight"] + params[f"{name}.bias"]

    def dense(name: str, x: jax.Array) -> jax.Array:
        return x @ params[f"{name}.weight"] + params[f"{name}.bias"]

    x = params["wte.weight"][tokens[:-1]] + params["wpe.weight"][: tokens.size - 1]
    for block in (f"h.{layer}" for layer in range(6)):
        heads = dense(f"{block}.attn.c_attn", norm(f"{block}.ln_1", x)).reshape(len(x), 3, _HEADS, -1)
        attended = jax.nn.dot_product_attention(*heads.swapaxes(0, 1), is_causal=True)
        x += dense(f"{block}.attn.c_proj", attended.reshape(x.shape))
        x += dense(f"{block}.mlp.c_proj", jax.nn.gelu(dense(f"{block}.mlp.c_fc", norm(f"{block}.ln_2", x))))
    logits = norm("ln_f", x) @ params["wte.weight"].T
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[1:]).mean()


def gradients(size: int) -> np.ndarray:
    """The first `size` entries of the blocks' weight gradients, on a passage of Python's help topics."""
    from pydoc_data.topics import topics

    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file
    from tokenizers import Tokenizer

    stored = load_file(hf_hub_download(_MODEL, "model.safetensors"))
    params = {name.removeprefix("transformer."): value for name, value in stored.items()}
    tokenizer = Tokenizer.from_file(hf_hub_download(_MODEL, "tokenizer.json")).compile()
    tokens = np.array(tokenizer.encode(topics["assignment"]).ids[: _TOKENS + 1])
    grads = jax.jit(jax.grad(_loss))(params, tokens)
    matrices = [g for name, g in sorted(grads.items()) if name.startswith("h.") and g.ndim == 2]
    return np.concatenate([np.ravel(g) for g in matrices])[:size]
