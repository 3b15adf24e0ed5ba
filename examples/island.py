"""A member of a run of islands, which trains a small transformer on Python's help topics.

Run `python examples/island.py my-run` in several shells, and stop or start them whenever you like. In place of the
folder, an `s3://`, `gs://` or `az://` URL joins machines anywhere. The fourth notebook can join the same run.
"""

import argparse
import functools
from pydoc_data.topics import topics
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxgrad

CONTEXT, WIDTH, HEADS = 48, 64, 4
PARAGRAPHS = dict.fromkeys("\n\n".join(topics.values()).split("\n\n"))  # Without repeats.
TEXT = np.frombuffer("\n\n".join(PARAGRAPHS).encode(), np.uint8).astype(np.int32)
ROWS = TEXT[: TEXT.size - TEXT.size % (CONTEXT + 1)].reshape(-1, CONTEXT + 1)
HELD_OUT, TRAIN = ROWS[::64], np.delete(ROWS, np.s_[::64], axis=0).ravel()


def sample(rng: np.random.Generator, size: int = 8) -> np.ndarray:
    return TRAIN[rng.integers(TRAIN.size - CONTEXT, size=(size, 1)) + np.arange(CONTEXT + 1)]


def init() -> dict[str, Any]:
    rng = np.random.default_rng(0)

    def matrix(rows: int, scale: float) -> jax.Array:
        return jnp.asarray(rng.normal(0, scale, (rows, WIDTH)), jnp.float32)

    scales = {"attention": 0.12, "up": 0.12, "down": 0.03}
    layers = [{name: matrix(4 * WIDTH, scale) for name, scale in scales.items()} for _ in range(2)]
    return {"bytes": matrix(256, 0.1), "positions": matrix(CONTEXT, 0.1), "layers": layers}


@jax.jit
def loss_fn(params: dict[str, Any], batch: jax.Array) -> jax.Array:
    x = params["bytes"][batch[:, :-1]] + params["positions"]
    for layer in params["layers"]:
        inward, outward = jnp.split(layer["attention"], [3 * WIDTH])
        heads = (jax.nn.standardize(x) @ inward.T).reshape(len(x), CONTEXT, 3 * HEADS, -1)
        x += jax.nn.dot_product_attention(*jnp.split(heads, 3, 2), is_causal=True).reshape(x.shape) @ outward
        x += jax.nn.relu(jax.nn.standardize(x) @ layer["up"].T) @ layer["down"]
    logits = jax.nn.standardize(x) @ params["bytes"].T
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()


def main(run: str, steps: int) -> None:
    tx = jaxgrad.island_soap(optax.warmup_cosine_decay_schedule(0, 1e-2, steps // 50, steps))

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params: Any, state: Any, batch: jax.Array) -> tuple[Any, Any]:
        updates, state = tx.update(jax.grad(loss_fn)(params, batch), state, params)
        return optax.apply_updates(params, updates), state

    with jaxgrad.Island(run) as island:
        params = init()
        params, state = island.join(params, tx.init(params))
        rng, next_report = np.random.default_rng(island.seed), 0
        while island.step < steps:
            if island.step >= next_report:
                print(f"step {island.step}: held-out loss {loss_fn(params, HELD_OUT):.4f}", flush=True)
                next_report = island.step + steps // 40
            params, state = island.exchange(*step(params, state, sample(rng)))
        params = island.finish(params, state)
        print(f"step {island.step}: held-out loss {loss_fn(params, HELD_OUT):.4f}, finished", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", help="a folder, or a bucket's URL")
    parser.add_argument("--steps", type=int, default=6000, help="of all members together")
    main(**vars(parser.parse_args()))
