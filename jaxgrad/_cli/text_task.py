"""The built-in task: a two-layer transformer that predicts the next byte of a text."""

import json
import os
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxgrad._cli.errors import UsageError
from jaxgrad._cli.task import Task

_CONTEXT = 48
_WIDTH = 64
_HEADS = 4
_LAYERS = 2
_EXAMPLE = _CONTEXT + 1
_MIN_BYTES = 10 * _EXAMPLE
_MAX_HELD_OUT = 768


def default_text() -> bytes:
    """Python's own help topics. They quote each other, so repeats are dropped: held out means unseen."""
    try:
        from pydoc_data.topics import topics
    except ImportError as error:
        raise UsageError("this Python has no pydoc_data, the default text; pass --text FILE") from error
    paragraphs = (paragraph for topic in topics.values() for paragraph in topic.split("\n\n"))
    return "\n\n".join(dict.fromkeys(paragraphs)).encode()


def read_text(path: str) -> bytes:
    """A file's bytes, with UTF-16 and UTF-32 turned into UTF-8 and every line ending into `\\n`."""
    try:
        saved = Path(os.path.expanduser(path)).read_bytes()
        # The escapes carry the bytes of any other encoding through unchanged.
        text = saved.decode(json.detect_encoding(saved), "surrogateescape").encode(errors="surrogateescape")
    except OSError as error:
        raise UsageError(f"--text {path!r}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise UsageError(f"--text {path!r} is damaged, or is not a text: {error}") from error
    text = text.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    if not text.strip():
        raise UsageError(f"--text {path!r} is empty")
    if len(text) < _MIN_BYTES:
        raise UsageError(f"--text {path!r} is too short: it has {len(text)} bytes and needs {_MIN_BYTES}")
    return text


def text_task(text: bytes, seed: int) -> Task:
    """Trains on nine tenths of `text`. The rest is held out in about ten stretches, spread through it."""
    rows = np.frombuffer(text, np.uint8, len(text) // _EXAMPLE * _EXAMPLE).reshape(-1, _EXAMPLE)
    is_held_out = np.arange(len(rows)) // max(1, len(rows) // 100) % 10 == 9
    held_out = rows[is_held_out]
    chosen = np.linspace(0, len(held_out) - 1, min(len(held_out), _MAX_HELD_OUT)).astype(int)
    return Task(
        params=_init(np.random.default_rng(seed)),
        loss_fn=_loss,
        train=np.lib.stride_tricks.sliding_window_view(rows[~is_held_out].ravel(), _EXAMPLE),
        held_out=held_out[chosen],
        batch_size=8,
        learning_rate=1.5e-2,
    )


def _init(rng: np.random.Generator) -> dict[str, Any]:
    # All matrices but one are 256 x 64, so that a compressor compiles once for them.
    def matrix(rows: int, scale: float) -> np.ndarray:
        return rng.normal(0, scale, (rows, _WIDTH)).astype(np.float32)

    scales = {"attention": _WIDTH**-0.5, "up": _WIDTH**-0.5, "down": (8 * _LAYERS * _WIDTH) ** -0.5}
    return {
        "bytes": matrix(256, 0.1),
        "positions": matrix(_CONTEXT, 0.1),
        "layers": [
            {name: matrix(4 * _WIDTH, scale) for name, scale in scales.items()} for _ in range(_LAYERS)
        ],
    }


def _loss(params: dict[str, Any], batch: jax.Array) -> jax.Array:
    """Cross-entropy of the next byte, in nats."""
    tokens = batch.astype(jnp.int32)
    predicted = logits(params, tokens[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(predicted, tokens[:, 1:].ravel()).mean()


def logits(params: dict[str, Any], tokens: jax.Array) -> jax.Array:
    """One row of 256 for each token, which scores the byte after it."""
    x = (params["bytes"][tokens] + params["positions"]).reshape(-1, _WIDTH)
    for layer in params["layers"]:
        x += _attend(layer["attention"], _normalize(x))
        x += jax.nn.relu(_normalize(x) @ layer["up"].T) @ layer["down"]
    return _normalize(x) @ params["bytes"].T


def _attend(weights: jax.Array, x: jax.Array) -> jax.Array:
    """Causal self-attention. `weights` stacks the query, key, value and output matrices."""
    inward, outward = jnp.split(weights, [3 * _WIDTH])
    heads = (x @ inward.T).reshape(-1, _CONTEXT, 3, _HEADS, _WIDTH // _HEADS)
    query, key, value = heads.transpose(2, 0, 3, 1, 4)
    scores = query @ key.mT * (_WIDTH // _HEADS) ** -0.5
    attention = jax.nn.softmax(jnp.where(np.tri(_CONTEXT, dtype=bool), scores, -jnp.inf))
    return (attention @ value).transpose(0, 2, 1, 3).reshape(x.shape) @ outward


def _normalize(x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + 1e-6)
