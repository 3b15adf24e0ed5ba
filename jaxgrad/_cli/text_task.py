"""The built-in task: a two-layer transformer that predicts the next byte of a text."""

import errno
import io
import json
import mmap
import os
import tempfile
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
_CHUNK = 2**16


def default_text() -> bytes:
    """Python's own help topics. They quote each other, so repeats are dropped: held out means unseen."""
    try:
        from pydoc_data.topics import topics
    except ImportError as error:
        raise UsageError("this Python has no pydoc_data, the default text; pass --text FILE") from error
    paragraphs = (paragraph for topic in topics.values() for paragraph in topic.split("\n\n"))
    return "\n\n".join(dict.fromkeys(paragraphs)).encode()


def read_text(path: str) -> mmap.mmap:
    """A file's bytes, with UTF-16 and UTF-32 turned into UTF-8 and every line ending into `\\n`.

    They lie in a temporary file, so memory holds only the pages that a run reads.
    """
    try:
        with open(os.path.expanduser(path), "rb") as saved, tempfile.TemporaryFile() as copy:
            # The escapes carry the bytes of any other encoding through unchanged.
            text = io.TextIOWrapper(saved, json.detect_encoding(saved.peek(4)[:4]), "surrogateescape")
            is_blank = True
            while chunk := text.read(_CHUNK).encode(errors="surrogateescape"):
                is_blank = is_blank and chunk.isspace()
                copy.write(chunk)
            if is_blank:
                raise UsageError(f"--text {path!r} is empty")
            if (size := copy.tell()) < _MIN_BYTES:
                raise UsageError(f"--text {path!r} is too short: it has {size} bytes and needs {_MIN_BYTES}")
            copy.flush()
            return mmap.mmap(copy.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        room = f" in {tempfile.gettempdir()}, for a copy; set TMPDIR" * (error.errno == errno.ENOSPC)
        raise UsageError(f"--text {path!r}: {error.strerror}{room}") from error
    except UnicodeError as error:
        raise UsageError(f"--text {path!r} is damaged, or is not a text: {error}") from error


def text_task(text: bytes | mmap.mmap, seed: int) -> Task:
    """Trains on nine tenths of `text`. The rest is held out in about ten stretches, spread through it."""
    data, rows = np.frombuffer(text, np.uint8), len(text) // _EXAMPLE
    stretch = max(1, rows // 100)  # In rows. Every tenth stretch is held out.
    held_out = rows // (10 * stretch) * stretch + max(rows % (10 * stretch) - 9 * stretch, 0)
    chosen = np.linspace(0, held_out - 1, min(held_out, _MAX_HELD_OUT)).astype(int)
    chosen += (chosen // stretch + 1) * 9 * stretch

    def train(rng: np.random.Generator, size: int) -> np.ndarray:
        """Windows that start anywhere in what is left when the held-out stretches are cut out."""
        places = rng.integers((rows - held_out - 1) * _EXAMPLE + 1, size=(size, 1)) + np.arange(_EXAMPLE)
        return data[places + places // (9 * stretch * _EXAMPLE) * stretch * _EXAMPLE]

    return Task(
        params=_init(np.random.default_rng(seed)),
        loss_fn=_loss,
        train=train,
        held_out=data[: rows * _EXAMPLE].reshape(rows, _EXAMPLE)[chosen],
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
