"""How leaves are read, against axes given by hand and against `optax.contrib.muon` with those axes."""

import functools
import math

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax.contrib import MuonDimensionNumbers as Axes

import jaxgrad as jg
from jaxgrad._optimizers.matrices import decay_mask, map_matrices
from tests.workers import AXIS, Team, heavy_tailed, row, run_alone

VECTOR, DEPTHWISE, ROWS, COLUMNS = "vector", "depthwise", "tokens in rows", "tokens in columns"
PLAIN, STACK, SECOND = Axes(0, 1), Axes(-2, -1), Axes(0, -1)

LAYERS_SECOND = {"wi_0": ((32, 3, 48), SECOND), "query": ((32, 3, 4, 8), Axes(0, (2, 3)))}
SIZES_THAT_COINCIDE = {
    "moe.wo": ((8, 16, 32), STACK),
    "fine_moe.wo": ((8, 8, 64), STACK),
    "attn.lora_b": ((8, 32), PLAIN),
    "query.kernel": ((32, 8, 8), Axes(0, (1, 2))),
    "out.kernel": ((8, 8, 32), Axes((0, 1), 2)),
    "conv1d.kernel": ((4, 1, 64), DEPTHWISE),
}
SMALL_VOCABULARY = {"lm_head.weight": ((1024, 8), ROWS), "embed_tokens.weight": ((1024, 8), ROWS)}
# The axes are those that MaxText's own tests of Muon give.
MAXTEXT = {
    "token_embedder.embedding": ((128256, 4096), ROWS),
    "decoder.logits_dense.kernel": ((4096, 2048), COLUMNS),
    "decoder.layers.mlp.wi_0.kernel": ((4096, 32, 14336), SECOND),
    "decoder.layers.mlp.wi_1.kernel": ((16384, 126, 53248), SECOND),
    "decoder.layers.mlp.wo.kernel": ((53248, 126, 16384), SECOND),
    "decoder.layers.self_attention.query.kernel": ((4096, 32, 32, 128), Axes(0, (2, 3))),
    "decoder.layers.self_attention.value.kernel": ((4096, 32, 1, 128), Axes(0, (2, 3))),
    "decoder.layers.self_attention.out.kernel": ((32, 32, 128, 4096), Axes((0, 2), 3)),
    "decoder.layers.pre_self_attention_layer_norm.scale": ((4096, 32), VECTOR),
    "decoder.moe_layers.self_attention.wkv_a.kernel": ((2048, 26, 576), SECOND),
    "decoder.moe_layers.self_attention.wkv_b.kernel": ((512, 26, 16, 256), Axes(0, (2, 3))),
    "decoder.moe_layers.self_attention.out.kernel": ((16, 26, 128, 2048), Axes((0, 2), 3)),
    "decoder.moe_layers.DeepSeekMoeBlock_0.MoeBlock_0.wi_0": ((64, 26, 2048, 1408), STACK),
    "decoder.moe_layers.DeepSeekMoeBlock_0.MoeBlock_0.wo": ((64, 26, 1408, 2048), STACK),
    "decoder.moe_layers.DeepSeekMoeBlock_0.MoeBlock_0.gate.kernel": ((2048, 26, 64), SECOND),
    "decoder.moe_layers.DeepSeekMoeBlock_0.shared_experts.wo.kernel": ((2816, 26, 2048), SECOND),
}
GEMMA = {
    "embedder.input_embedding": ((1000, 2304), ROWS),
    "layer_0.attn.q_einsum.w": ((8, 2304, 256), Axes(1, (0, 2))),
    "layer_0.attn.kv_einsum.w": ((2, 4, 2304, 256), Axes(2, (1, 3))),
    "layer_0.attn.attn_vec_einsum.w": ((8, 256, 2304), Axes((0, 1), 2)),
    "layer_0.mlp.gating_einsum": ((2, 2304, 9216), STACK),
}
PYTORCH = {
    "transformer.wpe.weight": ((1024, 768), ROWS),
    "output.weight": ((512, 768), ROWS),
    "model.layers.0.mlp.up_proj.weight": ((53248, 16384), PLAIN),
    "model.layers.0.mlp.experts.down_proj": ((128, 8, 64), STACK),
    "model.layers.0.self_attn.q_proj.lora_A.default.weight": ((8, 4096), PLAIN),
    "model.layers.0.mixer.conv1d.weight": ((1536, 1, 4), DEPTHWISE),
    "encoder.conv1.weight": ((384, 80, 3), Axes(0, (1, 2))),
    "stages.0.dwconv.weight": ((96, 1, 7, 7), DEPTHWISE),
    "features.3.weight": ((32, 16, 5, 5), Axes(0, (1, 2, 3))),
    "conv1.weight": ((32, 1, 3, 3), Axes(0, (1, 2, 3))),
    "patch_embed.proj.weight": ((768, 3, 16, 16), Axes(0, (1, 2, 3))),
    "upscale.weight": ((64, 16), PLAIN),
    "cls_token": ((1, 1, 768), VECTOR),
    "pos_embed": ((1, 197, 768), ROWS),
}
LAYERS_FIRST = {
    "blocks.attn.q_proj": ((32, 2304, 2048), STACK),
    "blocks.attn.o_proj": ((32, 2048, 2304), STACK),
    "blocks.attn.key.kernel": ((32, 64, 2, 16), Axes(1, (2, 3))),
    "blocks.attn.out.kernel": ((32, 32, 128, 4096), Axes((1, 2), 3)),
    "blocks.attn.lora_a": ((32, 4096, 8), STACK),
    "blocks.attn.lora_b": ((32, 8, 4096), STACK),
    "blocks.mlp.router.weight": ((32, 8, 4096), STACK),
    "blocks.ln_1.weight": ((32, 64), VECTOR),
    "blocks.skip": ((32, 64), VECTOR),
}
OTHERS = {
    "second.lora_a": ((4096, 32, 8), SECOND),
    "second.lora_b": ((8, 32, 4096), SECOND),
    "w1": ((6, 16, 32), STACK),
    "b1": ((6, 32), VECTOR),
    "other": ((6, 32), PLAIN),
    "film.scale.kernel": ((16, 32), PLAIN),
    "Conv_0.kernel": ((3, 3, 16, 32), Axes((0, 1, 2), 3)),
    "patch_embed.kernel": ((16, 16, 3, 96), Axes((0, 1, 2), 3)),
    "attn.value": ((64, 2, 12), Axes(0, (1, 2))),
    "query.bias": ((4, 16), VECTOR),
    "anything": ((50257, 64), ROWS),
    "head": ((64, 50257), COLUMNS),
}


def shapes_of(model):
    return {name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, (shape, _) in model.items()}


def axes_of(model):
    return {name: axes if isinstance(axes, Axes) else None for name, (_, axes) in model.items()}


def read(tree, matrices="auto"):
    """What each leaf is taken for, in the order of the leaves."""
    kinds, found = {(False, False): DEPTHWISE, (False, True): ROWS, (True, False): COLUMNS}, []
    map_matrices(
        lambda view, _: found.append(kinds.get(view.mixed, (view.rows, view.columns)) if view else VECTOR),
        matrices,
        tree,
    )
    return found


def assert_read_as(tree, expected):
    """`expected` goes by a leaf's dotted path."""
    for (path, x), found in zip(jax.tree.leaves_with_path(tree), read(tree), strict=True):
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        want = expected[name if name in expected else name.removesuffix("value").rstrip(".")]
        if isinstance(want, Axes):
            want = tuple(tuple(int(i) % x.ndim for i in np.atleast_1d(side)) for side in want)
        assert found == want, name


@pytest.mark.parametrize(
    "model",
    [LAYERS_SECOND, SIZES_THAT_COINCIDE, SMALL_VOCABULARY, MAXTEXT, GEMMA, PYTORCH, LAYERS_FIRST, OTHERS],
)
def test_how_the_leaves_of_a_model_are_read(model):
    assert_read_as(shapes_of(model), {name: axes for name, (_, axes) in model.items()})
    assert decay_mask(shapes_of(model)) == {name: axes != VECTOR for name, (_, axes) in model.items()}


def test_a_leaf_is_read_alone_as_it_is_beside_leaves_of_the_same_sizes():
    shapes = shapes_of(SIZES_THAT_COINCIDE | LAYERS_SECOND)
    assert read(shapes) == [read({name: shapes[name]})[0] for name in sorted(shapes)]


@pytest.mark.parametrize("layer_axis", [None, 0, 1])
def test_linen_layers_scanned_along_any_axis(layer_axis):
    nn = pytest.importorskip("flax.linen")

    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            x = nn.MultiHeadDotProductAttention(4, name="attn")(nn.LayerNorm(name="norm")(x))
            x = nn.Conv(32, (4,), feature_group_count=32, name="short")(nn.Conv(32, (5,), name="wide")(x))
            return nn.Dense(32, name="down")(nn.Dense(48, name="up")(x)), None

    scan = functools.partial(nn.scan, variable_axes={"params": layer_axis}, split_rngs={"params": True})
    model = (Block if layer_axis is None else scan(Block, length=3))()
    params = jax.eval_shape(model.init, jax.random.key(0), jnp.ones((1, 6, 32)), None)["params"]

    def moved(*sides):
        return Axes(*([i + (layer_axis is not None and i >= layer_axis) for i in side] for side in sides))

    kernels = {f"attn.{name}": moved([0], [1, 2]) for name in ("query", "key", "value")}
    kernels |= {"attn.out": moved([0, 1], [2]), "wide": moved([0, 1], [2]), "short": DEPTHWISE}
    kernels |= {"up": moved([0], [1]), "down": moved([0], [1])}
    vectors = ["norm.scale", "norm.bias", *(f"{name}.bias" for name in kernels)]
    assert_read_as(params, {f"{k}.kernel": v for k, v in kernels.items()} | dict.fromkeys(vectors, VECTOR))


def test_nnx_layers():
    nnx = pytest.importorskip("flax.nnx")

    def make():
        rngs = nnx.Rngs(0)
        layers = nnx.Dict(
            tokens=nnx.Embed(100, 32, rngs=rngs),
            mix=nnx.MultiHeadAttention(2, 32, 24, use_bias=False, rngs=rngs),
            adapted=nnx.LoRA(32, 4, 32, rngs=rngs),
            volume=nnx.Conv(4, 8, (3, 3, 3), rngs=rngs),
            dw=nnx.Conv(8, 8, (3, 3), feature_group_count=8, use_bias=False, rngs=rngs),
        )
        return nnx.state(layers, nnx.Param)

    expected = {f"mix.{name}.kernel": Axes(0, (1, 2)) for name in ("query", "key", "value")}
    expected |= {"mix.out.kernel": Axes((0, 1), 2), "tokens.embedding": ROWS, "dw.kernel": DEPTHWISE}
    expected |= {"adapted.lora_a": PLAIN, "adapted.lora_b": PLAIN}
    expected |= {"volume.kernel": Axes((0, 1, 2, 3), 4), "volume.bias": VECTOR}
    params = jax.eval_shape(make)
    assert_read_as(params, expected)
    assert read(nnx.to_pure_dict(params)) == read(params)


@pytest.mark.parametrize("stacked", [False, True])
def test_equinox_layers_that_have_only_numbers_for_names(stacked):
    eqx = pytest.importorskip("equinox")

    def make(key):
        return [
            eqx.nn.Linear(8, 16, key=key),
            eqx.nn.LayerNorm(16),
            eqx.nn.Conv1d(16, 32, 4, key=key),
            eqx.nn.Conv2d(16, 32, 2, key=key),
            eqx.nn.Conv2d(16, 16, 3, groups=16, key=key),
        ]

    keys = jax.random.split(jax.random.key(0), 6)
    params = jax.eval_shape(jax.vmap(make), keys) if stacked else jax.eval_shape(make, keys[0])
    weights = [STACK, VECTOR, Axes(-3, (-2, -1)), Axes(-4, (-3, -2, -1)), DEPTHWISE]
    expected = {f"{i}.weight": axes for i, axes in enumerate(weights)}
    assert_read_as(params, expected | {f"{i}.bias": VECTOR for i in range(5)})


@pytest.mark.slow
def test_muloco_steps_as_muon_does_with_the_axes_given_by_hand():
    model = LAYERS_SECOND | SIZES_THAT_COINCIDE | SMALL_VOCABULARY
    params, grads = (
        {name: heavy_tailed(seed, *shape) for name, (shape, _) in model.items()} for seed in (0, 1)
    )
    tx = jg.muloco(0.1, axis_name=AXIS, iid=True)
    ours = row(Team(tx, params, 1, "vmap")(jax.tree.map(lambda g: g[None], grads)))  # The inner optimizer's.
    options = {"ns_steps": 3, "beta": 0.9, "weight_decay": 0.1, "consistent_rms": 0.2}
    muon = optax.contrib.muon(0.1, **options, muon_weight_dimension_numbers=axes_of(model))
    chex.assert_trees_all_close(ours, jax.jit(muon.update)(grads, muon.init(params), params)[0], atol=1e-5)


@pytest.mark.slow
def test_soap_with_the_layers_second_is_soap_on_each_layer():
    grads = {name: heavy_tailed(0, 6, *shape) for name, (shape, _) in LAYERS_SECOND.items()}

    def layers_first(tree):
        return {name: x.swapaxes(1, 2).reshape(6, 3, 32, -1) for name, x in tree.items()}

    ours = run_alone(jg.scale_by_soap(), grads)[0]
    expected = run_alone(jg.scale_by_soap(matrices="rc"), layers_first(grads))[0]
    chex.assert_trees_all_close(layers_first(ours), expected, atol=2e-3)


def test_soaps_bases_for_a_large_leaf_with_the_layers_second_are_a_small_part_of_it():
    leaf = jax.ShapeDtypeStruct((4096, 32, 14336), jnp.float32)
    state = jax.eval_shape(jg.scale_by_soap().init, {"wi_0": leaf})
    assert sum(x.size for x in jax.tree.leaves(state.sides)) < 0.15 * math.prod(leaf.shape)


def test_axes_are_taken_as_optax_takes_them():
    tree = {"a": jnp.ones((2, 3, 4)), "b": {"c": jnp.ones((5, 6))}, "d": jnp.ones((5, 6))}
    chosen = {"a": Axes((2, 0), -2), "b": None, "d": "auto"}
    assert read(tree, chosen) == read(tree, lambda _: chosen) == [((0, 2), (1,)), VECTOR, ((0,), (1,))]
    assert read(tree, Axes()) == [((0,), (1,))] * 3
    assert jg.describe_matrices(tree, chosen).splitlines()[1].split("  ")[-1] == "(0, 2) x (1,)"


@pytest.mark.parametrize("axes", [Axes(0, 2), Axes(1, -1), Axes((), 1), Axes(0.0, 1)])
def test_axes_that_a_leaf_lacks_are_refused(axes):
    with pytest.raises(ValueError, match=r"leaf 'w' of shape \(2, 3\)"):
        jg.scale_by_soap(matrices=axes).init({"w": jnp.ones((2, 3))})


@pytest.mark.slow
def test_muloco_in_fragments_leaves_unused_rows_and_leaves_where_they_are():
    params = {"tokens": jnp.ones((32_000, 2)), "unused": jnp.ones((4, 4))}
    used = (np.random.default_rng(0).random(32_000) < 1 / 3)[:, None]
    team = Team(jg.muloco(0.1, axis_name=AXIS, iid=True, every=4, fragments=4), params, 2)
    for step in range(4):
        grads = {"tokens": heavy_tailed(step, 2, 32_000, 2) * used, "unused": np.zeros((2, 4, 4), "f")}
        end = team.train(grads, flush=step == 3)
    assert not ((end["tokens"] - 1) * ~used).any()
    assert np.mean(end["tokens"][:, used[:, 0]] != 1) > 0.2
    assert (end["unused"] == 1).all()


def test_a_fragment_has_the_label_and_the_axes_of_its_whole_leaf():
    params = {"tokens": jnp.ones((32_000, 2)), "w": jnp.ones((4, 4))}
    compressor = jg.per_leaf(
        {True: jg.error_feedback(jg.best_of(8)), False: None},
        lambda tree: jax.tree.map(lambda x: x.size > 50_000, tree),
    )
    tx = jg.local_steps(
        optax.sgd(1.0), 4, axis_name=AXIS, compressor=compressor, outer=jg.scale_by_soap(), fragments=4
    )
    for fragment in jax.eval_shape(tx.init, params).exchange:
        assert fragment.common.exchange.residual["tokens"].shape == (8000, 2)
        assert fragment.common.exchange.residual["w"] is None
        assert [side is None for side in fragment.common.outer.sides["tokens"]] == [True, False]


def test_any_name_and_shape_give_axes_that_the_leaf_has():
    rng = np.random.default_rng(0)
    names = sorted({*MAXTEXT, *GEMMA, *PYTORCH, *LAYERS_FIRST, *OTHERS, *SIZES_THAT_COINCIDE, "", "conv3d.w"})
    names += [name.replace("kernel", "bias").replace("weight", "bias") for name in names]

    def check(view, leaf):
        if view:
            assert view.rows
            assert view.columns
            assert sorted(view.stack_axes + view.rows + view.columns) == list(range(leaf.ndim))

    for _ in range(100):
        shapes = {name: (rng.choice([1, 2, 3, 8, 64], rng.integers(7)).tolist(), None) for name in names}
        map_matrices(check, "auto", shapes_of(shapes))
