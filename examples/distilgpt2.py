"""Fine-tunes distilgpt2, as a Flax NNX model under plain `jit`, with dense AdamW and then with jaxgrad.

Each of two workers shards the model over its own devices. Run it with `python examples/distilgpt2.py`, after
`pip install flax huggingface-hub safetensors tokenizers`. It downloads 350 MB, and uses every accelerator, or with
fewer than two, four virtual CPU devices.
"""

import argparse
import functools
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from huggingface_hub import hf_hub_download
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import jaxgrad

NAME = "distilbert/distilgpt2"
LAYERS, WIDTH, HEADS, VOCABULARY, POSITIONS = 6, 768, 12, 50257, 1024
WORKERS = 2


class Block(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.ln_1, self.ln_2 = (nnx.LayerNorm(WIDTH, epsilon=1e-5, rngs=rngs) for _ in range(2))
        linear = functools.partial(nnx.Linear, rngs=rngs)
        self.attn = nnx.Dict(c_attn=linear(WIDTH, 3 * WIDTH), c_proj=linear(WIDTH, WIDTH))
        self.mlp = nnx.Dict(c_fc=linear(WIDTH, 4 * WIDTH), c_proj=linear(4 * WIDTH, WIDTH))

    def __call__(self, x: jax.Array) -> jax.Array:
        heads = self.attn.c_attn(self.ln_1(x)).reshape(*x.shape[:2], 3, HEADS, -1)
        attended = jax.nn.dot_product_attention(*jnp.unstack(heads, axis=2), is_causal=True)
        x += self.attn.c_proj(attended.reshape(x.shape))
        return x + self.mlp.c_proj(jax.nn.gelu(self.mlp.c_fc(self.ln_2(x))))


class GPT2(nnx.Module):
    """Its parts have the names that the published weights have."""

    def __init__(self, layers: int, rngs: nnx.Rngs) -> None:
        self.wte, self.wpe = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs), nnx.Embed(POSITIONS, WIDTH, rngs=rngs)
        self.h = nnx.List(Block(rngs) for _ in range(layers))
        self.ln_f = nnx.LayerNorm(WIDTH, epsilon=1e-5, rngs=rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = self.wte(tokens) + self.wpe(np.arange(tokens.shape[1]))
        for block in self.h:
            x = block(x)
        return self.wte.attend(self.ln_f(x))


def load_model(layers: int = LAYERS) -> tuple[nnx.GraphDef, nnx.State]:
    stored = load_file(hf_hub_download(NAME, "model.safetensors"))
    graphdef, params = nnx.split(nnx.eval_shape(lambda: GPT2(layers, nnx.Rngs(0))))
    for (*module, name), param in nnx.to_flat_state(params):
        key = ".".join(map(str, ["transformer", *module, "bias" if name == "bias" else "weight"]))
        param.set_value(stored[key])
    return graphdef, params


def encode(text: str) -> np.ndarray:
    tokenizer = Tokenizer.from_file(hf_hub_download(NAME, "tokenizer.json")).compile()
    return np.array(tokenizer.encode(text).ids)


def train(
    grad_fn: Callable, tx: optax.GradientTransformation, params: Any, batches: list
) -> tuple[Any, float]:
    """The trained parameters, and the bytes that a worker sends to the other in a step."""
    state = tx.init(params)
    shardings = jax.tree.map(lambda x: x.sharding, (params, state))

    # Left to itself, the compiler may shard the results in another way, and compile the second step again.
    @functools.partial(jax.jit, out_shardings=(*shardings, None), donate_argnums=1)
    def step(params: Any, state: Any, batch: jax.Array) -> tuple[Any, Any, jax.Array]:
        loss, grads = grad_fn(params, batch)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss

    sent = jaxgrad.traffic(step, params, state, batches[0]).between_workers("workers")
    for i, batch in enumerate(batches, 1):
        params, state, loss = step(params, state, batch)
        print(f"step {i}: loss {loss:.3f}", flush=True)
    return params, sent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="a UTF-8 file to learn (default: Python's help topics)")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--tokens", type=int, default=64, help="in each device's example")
    parser.add_argument("--layers", type=int, default=LAYERS, choices=range(1, LAYERS + 1))
    parser.add_argument("--rate", type=float, default=1e-4, help="AdamW's; jaxgrad gets twice that")
    args = parser.parse_args()

    jax.config.update("jax_num_cpu_devices", 4)
    devices = jax.devices() if jax.device_count() > 1 else jax.devices("cpu")
    mesh = Mesh(np.reshape(devices, (WORKERS, -1)), ("workers", "fsdp"))
    jax.set_mesh(mesh)
    graphdef, params = load_model(args.layers)
    params = jax.device_put(params, jax.tree.map(lambda x: P(None, "fsdp") if x.ndim > 1 else P(), params))

    tokens = encode(args.text.read_text(encoding="utf-8") if args.text else "\n".join(topics.values()))
    examples = tokens[: tokens.size // (args.tokens + 1) * (args.tokens + 1)].reshape(-1, args.tokens + 1)
    np.random.default_rng(0).shuffle(examples)
    rows = P(("workers", "fsdp"))
    held_out = jax.device_put(examples[: 4 * mesh.size], rows)
    draws = np.random.default_rng(0).choice(examples[4 * mesh.size :], (args.steps, mesh.size))
    batches = [jax.device_put(batch, rows) for batch in draws]

    def loss_fn(params: Any, tokens: jax.Array) -> jax.Array:
        logits = nnx.merge(graphdef, params)(tokens[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    shared = jaxgrad.shared_rmsprop(2 * args.rate, axis_name="workers")
    recipes = {
        "dense AdamW": (jax.value_and_grad(loss_fn), optax.adamw(args.rate, weight_decay=0.1)),
        "shared_rmsprop": (
            jaxgrad.value_and_grad(loss_fn, mesh, axis_name="workers"),
            jaxgrad.on_mesh(shared, mesh, axis_name="workers"),
        ),
    }
    evaluate = jax.jit(loss_fn)
    lines = [f"{'not trained':16}{evaluate(params, held_out):14.3f}"]
    for name, (grad_fn, tx) in recipes.items():
        print(name)
        trained, sent = train(grad_fn, tx, params, batches)
        lines.append(f"{name:16}{evaluate(trained, held_out):14.3f}{sent:32,.0f}")
    print(f"\n{'':16}{'held-out loss':>14}{'bytes a step between workers':>32}", *lines, sep="\n")
    # Dense can send more than this, where the compiler sums the two gradients of the tied embedding apart.
    print(f"\nThe parameters take {sum(x.nbytes for x in jax.tree.leaves(params)):,} bytes.")


if __name__ == "__main__":
    main()
