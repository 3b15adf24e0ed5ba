"""Transformers of several sizes that predict the next byte of SciPy's source: its code, comments and docstrings."""

import functools
import zlib
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy

from benchmarks.study.task import Task, normal

CONTEXT = 128
_HEAD = 32
_HELD_OUT = {"validation": 1024, "test": 2048}
_STRETCH = 8192  # The bytes that go to one split together.


def load(width: int, layers: int) -> Task:
    """Held-out examples are spread evenly through their splits."""
    texts = _texts()

    def held_out(split: str) -> np.ndarray:
        windows = np.lib.stride_tricks.sliding_window_view(texts[split], CONTEXT + 1)
        return windows[np.linspace(0, len(windows) - 1, _HELD_OUT[split]).astype(int)]

    init = functools.partial(_init, width, layers)
    return Task(init, _predict, _draw, texts["train"], held_out("validation"), held_out("test"))


def size(width: int, layers: int) -> int:
    """The number of parameters."""
    return (12 * width * layers + 2 * 256 + CONTEXT) * width


def _texts() -> dict[str, np.ndarray]:
    """Each paragraph of the source once, with its runs of blanks made one."""
    root = Path(scipy.__file__).parent
    files = (path for path in sorted(root.glob("*/**/*.py")) if "tests" not in path.relative_to(root).parts)
    blocks = (block for path in files for block in path.read_bytes().split(b"\n\n"))
    tidy = (b"\n".join(b" ".join(line.split()) for line in block.splitlines()) for block in blocks)
    text = b"\n\n".join(dict.fromkeys(tidy))
    splits: dict[str, list[bytes]] = {"train": [], "validation": [], "test": []}
    for stretch in (text[start : start + _STRETCH] for start in range(0, len(text), _STRETCH)):
        splits[{0: "validation", 1: "test"}.get(zlib.crc32(stretch) % 20, "train")].append(stretch)
    return {name: np.frombuffer(b"".join(parts), np.uint8) for name, parts in splits.items()}


def _init(width: int, layers: int, rng: np.random.Generator) -> Any:
    """The layers are stacked, as for `scan`."""

    def stack(inputs: int, outputs: int, gain: float = 1) -> np.ndarray:
        return normal(rng, gain * inputs**-0.5, layers, inputs, outputs)

    damped = (2 * layers) ** -0.5
    return {
        "byte_embedding": normal(rng, 0.1, 256, width),
        "position_embedding": normal(rng, 0.1, CONTEXT, width),
        "layers": {
            **{name: stack(width, width) for name in ("query", "key", "value")},
            "out": stack(width, width, damped),
            "up": stack(width, 4 * width),
            "down": stack(4 * width, width, damped),
        },
        "head": normal(rng, 0.02, width, 256),
    }


def _normalize(x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + 1e-6)


def _layer(x: jax.Array, weights: Any) -> tuple[jax.Array, None]:
    query, key, value = (
        (_normalize(x) @ weights[name]).reshape(len(x), CONTEXT, -1, _HEAD).swapaxes(1, 2)
        for name in ("query", "key", "value")
    )
    scores = _normalize(query) @ _normalize(key).mT * _HEAD**-0.5
    attention = jax.nn.softmax(jnp.where(np.tri(CONTEXT, dtype=bool), scores, -jnp.inf))
    x += (attention @ value).swapaxes(1, 2).reshape(x.shape) @ weights["out"]
    return x + jax.nn.relu(_normalize(x) @ weights["up"]) @ weights["down"], None


def _predict(params: Any, frozen: None, batch: jax.Array) -> tuple[jax.Array, jax.Array]:
    tokens = batch.astype(jnp.int32)
    x = params["byte_embedding"][tokens[:, :-1]] + params["position_embedding"]
    x, _ = jax.lax.scan(_layer, x, params["layers"], unroll=True)
    return (_normalize(x) @ params["head"]).reshape(-1, 256), tokens[:, 1:].ravel()


def _draw(text: jax.Array, key: jax.Array, size: int) -> jax.Array:
    return text[jax.random.randint(key, (size, 1), 0, len(text) - CONTEXT - 1) + np.arange(CONTEXT + 1)]
