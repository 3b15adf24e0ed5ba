"""Messages decode to what their compressor gives, on any devices and in a reader that knows only the run."""

import json

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxgrad as jg
from examples.own_codec import ScaledSign
from jaxgrad._islands import codecs
from jaxgrad._islands.coder import Encoded
from jaxgrad._islands.model import ModelSpec, describe_model
from jaxgrad._islands.names import rules_by_name

COMPRESSORS = {
    "best_of": jg.best_of(4, pool=10),
    "best_of_half_bytes": jg.best_of(8, half_bytes=True),
    "top_k": jg.top_k(density=0.2, bits=3),
    "random_k": jg.random_k(density=0.3, seed=7),
    "quantize": jg.quantize(3, block_size=8, stochastic=True),
    "threshold": jg.threshold(0.5, density=0.1, max_density=0.25),
    "low_rank": jg.low_rank(2),
    "per_leaf": jg.per_leaf({0: jg.cast(jnp.bfloat16), 1: None}, {"a": 1, "b": 1, "empty": 0, "w": 0}),
    "own": jg.Compressor.from_codec(ScaledSign()),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", COMPRESSORS)
def test_a_sharded_sender_and_a_reader_on_one_device(name):
    compressor, rng = COMPRESSORS[name], np.random.default_rng(0)
    shapes = {"a": (4,), "b": (4,), "empty": (0,), "w": (16, 24)}
    tree = {key: rng.normal(size=shape).astype(np.float32) for key, shape in shapes.items()}
    model, coder = describe_model(tree, rules_by_name(codecs.rules_for_islands(compressor), tree))
    mesh = jax.make_mesh((2,), ("x",), (AxisType.Auto,), devices=jax.devices()[:2])
    sharded = {**tree, "w": jax.device_put(tree["w"], NamedSharding(mesh, P(None, "x")))}
    payload, _, finite = jax.device_get(jax.jit(lambda x: coder.encode(x, coder.init(), 0, 5))(sharded))
    assert finite and {key: x.size for key, x in payload.items()} == model.payload

    stored = ModelSpec.from_fields(json.loads(json.dumps(model.as_fields())))
    assert stored == model
    if name == "own":
        with pytest.raises(ValueError, match=r"class ScaledSign\(\), which is not part of jaxgrad"):
            stored.rebuild_coder()
    reader = coder if name == "own" else stored.rebuild_coder()
    rows = {
        key: np.stack([x, np.full_like(x, 255), x]) for key, x in payload.items()
    }  # The second is unused.
    batch = Encoded(rows, np.float32([0.5, 0, 1.5]), np.int32([0, 1, 0]), np.int32([5, 1, 5]))
    decoded, _ = compressor.update(tree, compressor.init(tree)._replace(count=jnp.int32(5)))
    expected = jax.tree.map(lambda x, y: x + 2 * y, tree, decoded)
    chex.assert_trees_all_close(jax.jit(reader.add)(tree, batch), expected, atol=1e-5)


@pytest.mark.slow
def test_the_default_on_large_pooled_and_complex_leaves(platform):
    rng, compressor = np.random.default_rng(0), jg.best_of(64, pool=65536)
    shapes = {"a": (320, 256), "b": (320, 256), "c": (100,), "d": (), "e": (30, 7)}
    tree = {key: rng.normal(size=shape).astype(np.float32) for key, shape in shapes.items()}
    tree["e"] = tree["e"] * np.complex64(1 + 2j)
    _, coder = describe_model(tree, rules_by_name(codecs.rules_for_islands("auto"), tree))

    @jax.jit
    def less_what_is_sent(tree):
        payload = jax.tree.map(lambda x: jnp.stack([x, x]), coder.encode(tree, coder.init(), 0, 0)[0])
        return coder.add(tree, Encoded(payload, np.float32([-2, 1]), *np.zeros((2, 2), np.int32)))

    expected = jax.tree.map(np.subtract, tree, compressor.update(tree, compressor.init(tree))[0])
    chex.assert_trees_all_close(less_what_is_sent(tree), expected, atol=1e-5)
