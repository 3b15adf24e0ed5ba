"""Runs saved in format 2, on a model with leaves that the release took for other matrices than they are."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

import jaxgrad as jg
from tests.released.cases import AXIS, feedback

SAVED_AT = 37  # Every window has ended once, and is open.
SHAPES = {
    "decoder.layers.mlp.wi_0.kernel": (8, 3, 12),
    "attn.lora_b": (8, 12),
    "lm_head.weight": (12, 8),
    "dense.kernel": (6, 12),
    "dense.bias": (12,),
}
MISREAD = ("wi_0", "lora_b", "lm_head")


def by_size():
    """The largest leaf is above the limit, and its fragments are below."""
    return jg.per_leaf(
        {"large": feedback(jg.low_rank(1)), "small": None},
        lambda tree: jax.tree.map(lambda x: "large" if x.size > 200 else "small", tree),
    )


RUNS = {
    "soap": lambda: jg.shared_soap(0.003, axis_name=AXIS),
    "soap_delay": lambda: jg.shared_soap(0.003, axis_name=AXIS, delay=1),
    "soap_windows": lambda: jg.shared_soap(0.003, axis_name=AXIS, fewer_bytes=1000),
    "rmsprop_delay": lambda: jg.shared_rmsprop(0.003, axis_name=AXIS, delay=1),
    "muloco_fragments": lambda: jg.muloco(0.003, axis_name=AXIS, every=4, fragments=2),
    "diloco_fragments": lambda: jg.diloco(
        optax.sgd(0.003), 4, axis_name=AXIS, compressor=by_size(), fragments=2
    ),
}


def loss_fn(params, batch):
    x, y = batch
    return jnp.mean((x @ ravel_pytree(params)[0] - y) ** 2)


def initial():
    return {name: jnp.zeros(shape) for name, shape in SHAPES.items()}


def batches(steps=SAVED_AT + 8):
    rng = np.random.RandomState(0)
    target = rng.normal(0, 0.3, sum(map(np.prod, SHAPES.values())))
    return [(np.float32(x), np.float32(x @ target)) for x in rng.normal(size=(steps, 16, target.size))]


def trainer(name):
    """`init` and `step` for two workers."""
    return jg.data_parallel(loss_fn, RUNS[name](), 2)
