"""The rules that every transformation keeps. A new one adds a line to a table below."""

import copy
import functools
import re
import subprocess
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AbstractMesh, AxisType
from jax.sharding import PartitionSpec as P

import jaxgrad as jg
from examples.own_codec import ScaledSign
from tests.workers import AXIS, Team, heavy_tailed, on_workers, row, stacked, to_numpy

WORKERS = 3
MESH = AbstractMesh((WORKERS,), (AXIS,), axis_types=(AxisType.Auto,))
feedback = jg.error_feedback
share = functools.partial(jg.share, axis_name=AXIS)


def by_rank(tree):
    return jax.tree.map(lambda x: "matrix" if x.ndim > 1 else "other", tree)


def flushing(tx):
    return optax.GradientTransformationExtraArgs(tx.init, functools.partial(tx.update, flush=True))


COMPRESSORS = {
    "best_of": lambda: jg.best_of(3),
    "best_of_pooled": lambda: jg.best_of(4, pool=100),
    "best_of_half_bytes": lambda: jg.best_of(8, half_bytes=True),
    "top_k": lambda: jg.top_k(density=0.2),
    "top_k_signs_in_blocks": lambda: jg.top_k(2, bits=1, block_size=8),
    "top_k_pooled": lambda: jg.top_k(density=0.2, pool=100),
    "random_k": lambda: jg.random_k(density=0.3),
    "quantize": lambda: jg.quantize(3, block_size=16, stochastic=True),
    "threshold": lambda: jg.threshold(0.5, density=(0.05, 0.2), max_density=0.25),
    "low_rank": lambda: jg.low_rank(2),
    "cast": lambda: jg.cast(jnp.float8_e4m3fn),
    "per_leaf": lambda: jg.per_leaf({"matrix": jg.top_k(density=0.1, bits=4), "other": None}, by_rank),
    "own_codec": lambda: jg.Compressor.from_codec(ScaledSign()),
}
ALONE = {
    "scale_by_rmsprop": lambda: jg.scale_by_rmsprop(centered=True, bias_correction=True),
    "rmsprop": lambda: jg.rmsprop(0.1, centered=True, momentum=0.9, weight_decay=0.01),
    "scale_by_soap": lambda: jg.scale_by_soap(momentum=0.9),
    "soap": lambda: jg.soap(0.1),
    "accumulate": lambda: jg.accumulate(jg.rmsprop(0.1), 2),
    "skip_zero_weight": lambda: jg.skip_zero_weight(jg.scale_by_rmsprop()),
    "add_weight_decay": jg.add_weight_decay,
    "island_soap": lambda: jg.island_soap(0.1),
    "top_k_without_feedback": COMPRESSORS["top_k"],
    **{name: lambda make=make: feedback(make()) for name, make in COMPRESSORS.items()},
}
SHARED = {
    "share": share,
    "shared_rmsprop": lambda: jg.shared_rmsprop(0.1, axis_name=AXIS),
    "shared_soap": lambda: jg.shared_soap(0.1, axis_name=AXIS),
    "accumulate_share": lambda: jg.accumulate(share(feedback(jg.top_k(2))), 2),
    "skip_nonfinite": lambda: jg.skip_nonfinite(optax.chain(share(), jg.rmsprop(0.1)), axis_name=AXIS),
    "local_steps": lambda: jg.local_steps(
        jg.rmsprop(0.1), 2, axis_name=AXIS, compressor=feedback(jg.top_k(2)), average_state=True, iid=True
    ),
    "share_updates": lambda: jg.share_updates(feedback(jg.best_of(3)), 0.1, axis_name=AXIS, weight_decay=0),
    "masked_momentum": lambda: jg.share_masked_momentum(feedback(jg.top_k(2)), axis_name=AXIS),
    "adam_momentum": lambda: jg.share_adam_momentum(feedback(jg.quantize(1)), 1, axis_name=AXIS),
    "shared_soap_in_windows": lambda: flushing(
        jg.shared_soap(0.1, axis_name=AXIS, fewer_bytes=1000, iid=True)
    ),
    "muloco": lambda: jg.muloco(0.1, axis_name=AXIS, every=2, iid=True),
    "share_late": lambda: share(feedback(jg.best_of(3)), delay=1),
    "shared_rmsprop_late": lambda: flushing(jg.shared_rmsprop(0.1, axis_name=AXIS, delay=1, iid=True)),
    "streaming": lambda: flushing(
        jg.diloco(jg.rmsprop(0.1), 2, axis_name=AXIS, fragments=2, delay=1, iid=True)
    ),
    "diloco": lambda: jg.diloco(jg.rmsprop(0.1), 2, axis_name=AXIS),
    **{f"share_{name}": lambda make=make: share(feedback(make())) for name, make in COMPRESSORS.items()},
    **{
        f"all_to_all_{name}": lambda name=name: share(feedback(COMPRESSORS[name]()), method="all_to_all")
        for name in (
            "best_of",
            "best_of_pooled",
            "best_of_half_bytes",
            "top_k",
            "quantize",
            "threshold",
            "per_leaf",
            "own_codec",
        )
    },
}
EVERY = ALONE | SHARED
KEEPS_NOTHING = {"share", "add_weight_decay", "top_k_without_feedback"}
MOVES_TO_ANCHOR = {"local_steps", "diloco", "muloco", "shared_soap_in_windows", "streaming"}
COMPRESSING = [name for name in EVERY if any(name.endswith(scheme) for scheme in COMPRESSORS)]


def awkward_tree(seed):
    rng = np.random.default_rng(seed)
    return {
        "matrix": jnp.asarray(rng.normal(size=(7, 10)), jnp.float32),
        "twin": [jnp.asarray(rng.normal(size=(7, 10)), jnp.float32), None],
        "half": jnp.asarray(rng.normal(size=2), jnp.bfloat16),
        "complex_scalar": jnp.asarray(rng.normal() + 1j * rng.normal(), jnp.complex64),
        "empty": jnp.zeros((0, 3)),
        "masked": optax.MaskedNode(),
    }


def worker_trees(seed):
    return to_numpy(
        jax.tree.map(lambda *xs: jnp.stack(xs), *(awkward_tree(seed + i) for i in range(WORKERS)))
    )


@pytest.mark.parametrize("name", EVERY)
def test_state_and_updates_on_any_pytree(name):
    """Rules 1 to 6, in one test because they share one compilation."""
    tx, params = copy.deepcopy(EVERY[name]()), awkward_tree(0)
    state = tx.init(params)
    assert all(isinstance(x, jax.Array) and not x.weak_type for x in jax.tree.leaves(state))
    assert all(x.dtype.itemsize >= 4 for x in jax.tree.leaves(state))
    buffers = [x.unsafe_buffer_pointer() for x in jax.tree.leaves((params, state)) if x.size]
    assert len(set(buffers)) == len(buffers), "aliased leaves cannot be donated"

    def two_steps(grads, state, params):
        def step(state, _):
            return tx.update(grads, state, params, unknown_extra="ignored")[::-1]

        state, outputs = jax.lax.scan(step, state, length=2)
        return row(outputs, 1), state

    run = on_workers(two_steps, WORKERS)
    params, state = to_numpy(stacked((params, state), WORKERS))
    out, new_state = to_numpy(run(worker_trees(1), state, params))
    chex.assert_trees_all_equal_shapes_and_dtypes(new_state, state)
    if name in MOVES_TO_ANCHOR:
        params = {**params, "half": params["half"].astype(np.float32)}
    chex.assert_trees_all_equal_shapes_and_dtypes(out, params)
    chex.assert_tree_all_finite((out, new_state))
    assert out["matrix"].any()
    for worker in range(1, WORKERS if name in SHARED else 0):
        chex.assert_trees_all_equal(row(out, worker), row(out, 0))

    for fault in (np.nan, -np.inf) if name in COMPRESSING else ():
        grads = jax.tree.map(np.copy, worker_trees(5))
        grads["matrix"][1, 3, 4] = fault
        out, after = to_numpy(run(grads, new_state, params))
        chex.assert_tree_all_finite(after)
        if name.endswith("pooled"):  # The two are one leaf.
            assert not np.isfinite(out["twin"][0][1]).any()
            np.testing.assert_array_equal(after.residual["twin"][0][1], new_state.residual["twin"][0][1])
        else:
            chex.assert_tree_all_finite(out["twin"])
            assert not np.array_equal(after.residual["twin"][0], new_state.residual["twin"][0])
        np.testing.assert_array_equal(after.residual["matrix"][1], new_state.residual["matrix"][1])
        for worker in range(WORKERS) if name in SHARED else [1]:
            assert not np.isfinite(out["matrix"][worker]).any()
            chex.assert_trees_all_equal(
                *row([s.codec and s.codec["matrix"] for s in (after, new_state)], worker)
            )
        if name in SHARED:  # What the others gave in those two steps waits in their residuals.
            waiting = new_state.residual["matrix"][0] + 2 * grads["matrix"][0]
            np.testing.assert_allclose(after.residual["matrix"][0], waiting, atol=1e-5)


# conftest.py chooses a code generator that fuses differently.
AS_USERS_DO = {"xla_cpu_use_fusion_emitters": True} if jax.__version_info__ < (0, 11) else {}
LARGE = [
    *(
        f"share_{name}"
        for name in ("best_of", "top_k", "random_k", "quantize", "threshold", "low_rank", "cast")
    ),
    *(f"all_to_all_{name}" for name in ("best_of", "top_k", "quantize")),
]


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[] if "best_of" in n else pytest.mark.slow) for n in LARGE]
)
def test_large_leaves(name, platform):
    """Above 65,536 entries a leaf takes other paths. Feedback loses nothing there, under weights and a NaN."""
    grads, weights = heavy_tailed(0, 3, 2, WORKERS, 301, 246), np.float32([1, 0, 3])
    grads[1, 0, 2, -1, -1] = grads[1, 1, 1, 0, 0] = np.nan  # The second has no weight.
    team = Team(EVERY[name](), list(grads[0, :, 0]), WORKERS)
    outputs, residuals = zip(
        *((team(list(g), weight=weights), team.state.residual) for g in grads), strict=True
    )
    outputs, residuals = np.float64(outputs), np.float64(residuals)

    assert np.isnan(outputs[1, 0]).all()
    np.testing.assert_array_equal(residuals[1, 0, 2], residuals[0, 0, 2])
    outputs[1, 0] = grads[1, 0, 2] = grads[1, 1, 1] = 0
    assert (outputs == outputs[:, :, :1]).all()
    given = np.average(np.float64(grads), axis=2, weights=weights).sum(axis=0)
    sent = outputs[:, :, 0].sum(axis=0)
    np.testing.assert_allclose(sent + residuals[-1].mean(axis=1), given, atol=2e-4)
    assert all(np.vdot(a, b) > 0.5 * np.vdot(a, a) > 0 for a, b in zip(sent, given, strict=True))


@pytest.mark.parametrize(
    ("name", "most"), [("shared_rmsprop_iid", 1), ("shared_rmsprop", 2), *((name, 3) for name in LARGE[:7])]
)
def test_compiled_temporaries_as_a_multiple_of_the_parameters(name, most):
    makers = EVERY | {"shared_rmsprop_iid": lambda: jg.shared_rmsprop(0.1, axis_name=AXIS, iid=True)}
    tx, params = makers[name](), [jax.ShapeDtypeStruct((1024, 512), jnp.float32)] * 4
    args = jax.eval_shape(lambda p: stacked((p, tx.init(p), p), 2), params)
    compiled = jax.jit(on_workers(tx.update, 2), donate_argnums=(0, 1)).lower(*args).compile(AS_USERS_DO)
    assert 0 < compiled.memory_analysis().temp_size_in_bytes <= most * sum(4 * x.size for x in params)


@pytest.mark.slow
@pytest.mark.parametrize("name", EVERY)
def test_lowers_for_cuda_and_tpu_without_callbacks(name):
    tx = EVERY[name]()
    large = jax.ShapeDtypeStruct((400, 500), jnp.float32)
    params = {"a": large, "b": large, "bias": jax.ShapeDtypeStruct((500,), jnp.bfloat16)}
    args = jax.eval_shape(lambda p: stacked((p, tx.init(p), p), WORKERS), params)
    step = on_workers(tx.update, WORKERS, mesh=MESH)
    exported = jax.export.export(step, platforms=["cuda", "tpu"])(*args)
    text = exported.mlir_module()
    assert not re.findall(r"custom_call @\w*callback", text)
    assert bool(re.search(r"stablehlo\.all_(reduce|gather|to_all)", text)) == (name in SHARED)


@pytest.mark.parametrize("name", EVERY)
def test_gradients_of_integer_parameters_pass_through(name):
    tx, params = EVERY[name](), {"w": jnp.ones((4, 4)), "index": jnp.arange(3)}

    def step(x):
        grads = jax.grad(lambda p: jnp.sum(p["w"] * x), allow_int=True)(params)
        out, _ = tx.update(grads, tx.init(params), params)
        assert out["index"].dtype == jax.dtypes.float0
        return out["w"]

    assert jax.eval_shape(jax.vmap(step, axis_name=AXIS), jnp.ones(2)).shape == (2, 4, 4)


@pytest.mark.parametrize("name", EVERY)
def test_an_empty_tree(name):
    tx = EVERY[name]()
    step = jax.vmap(lambda x: (tx.update({}, tx.init({}), {}, weight=x)[0], x), axis_name=AXIS)
    assert jax.eval_shape(step, jnp.ones(2))[0] == {}


@pytest.mark.parametrize("name", [name for name in EVERY if name not in MOVES_TO_ANCHOR | {"per_leaf"}])
def test_tree_map_params_finds_the_state(name):
    tx = EVERY[name]()
    state = tx.init({"w": jnp.ones((6, 6))})
    marked = optax.tree_map_params(tx, lambda x: x + 7, state)
    found = [
        (after == before + 7).all()
        for before, after in zip(jax.tree.leaves(state), jax.tree.leaves(marked), strict=True)
        if before.shape == (6, 6)
    ]
    assert all(found)
    assert bool(found) == (name not in KEEPS_NOTHING)
    assert jax.tree.structure(marked) == jax.tree.structure(state)


@pytest.mark.parametrize("name", SHARED)
def test_an_unbound_axis_is_an_error(name):
    tx, params = SHARED[name](), jnp.ones(4)
    with pytest.raises(NameError, match=AXIS):
        tx.update(params, tx.init(params), params)


@pytest.mark.parametrize("name", SHARED)
def test_already_summed_gradients_are_an_error(name):
    tx, params = SHARED[name](), jnp.ones(4)

    def step(state, params, x):
        grads = jax.grad(lambda p: jnp.sum(p * x))(params)
        return tx.update(grads, row(state), params)[0]

    mapped = jax.shard_map(step, mesh=MESH, in_specs=(P(AXIS), P(), P(AXIS)), out_specs=P(AXIS))
    with pytest.raises(ValueError, match=r"lax\.pcast"):
        jax.eval_shape(mapped, stacked(tx.init(params), WORKERS), params, jnp.ones((WORKERS, 4)))


@pytest.mark.parametrize(
    ("make", "numbers"),
    [
        (jg.rmsprop, {"learning_rate": 0.1, "decay": 0.8, "eps": 1e-6, "momentum": 0.5}),
        (
            lambda tau, clip, decay: feedback(jg.threshold(tau), clip=clip, decay=decay),
            {"tau": 0.3, "clip": 2.0, "decay": 0.5},
        ),
        (lambda density: jg.threshold(0.1, density=density), {"density": 0.02}),
        (lambda seed: jg.quantize(2, stochastic=True, seed=seed), {"seed": 3}),
        (lambda learning_rate: jg.shared_rmsprop(learning_rate, axis_name=AXIS), {"learning_rate": 0.1}),
    ],
)
def test_numbers_may_be_traced(make, numbers):
    params, grads = jnp.ones((7, 10)), worker_trees(1)["matrix"]
    plain, injected = (
        Team(tx, params, WORKERS) for tx in (make(**numbers), optax.inject_hyperparams(make)(**numbers))
    )
    for _ in range(2):
        np.testing.assert_allclose(injected(grads), plain(grads), rtol=1e-5)


def test_a_traced_shape_names_static_args():
    tx, x = optax.inject_hyperparams(jg.top_k)(density=0.5), jnp.arange(4.0)
    with pytest.raises(TypeError, match=r"static_args=\('density',\)"):
        jax.jit(tx.update)(x, tx.init(x))
    tx = optax.inject_hyperparams(jg.top_k, static_args=("density",))(density=0.5)
    assert jax.jit(tx.update)(x, tx.init(x))[0].tolist() == [0, 0, 2, 3]


SGD = optax.sgd(0.1)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: jg.rmsprop(-1), "learning_rate"),
        (lambda: jg.rmsprop("fast"), "learning_rate"),
        (lambda: jg.rmsprop(0.1, eps=-1), "eps"),
        (lambda: jg.rmsprop(0.1, decay=1), "decay"),
        (lambda: jg.rmsprop(0.1, decay=-0.1), "decay"),
        (lambda: jg.rmsprop(0.1, decay=float("nan")), "decay"),
        (lambda: jg.rmsprop(0.1, decay=jnp.bfloat16(0.999)), "hyperparam_dtype"),
        (lambda: jg.rmsprop(0.1, momentum=1), "momentum"),
        (lambda: jg.rmsprop(0.1, weight_decay=-1), "weight_decay"),
        (lambda: jg.top_k(0.01), r"density=0\.01"),
        (lambda: jg.top_k(), "one of k and density"),
        (lambda: jg.top_k(3, density=0.1), "one of k and density"),
        (lambda: jg.top_k(0), "k must"),
        (lambda: jg.top_k(True), "k must"),
        (lambda: jg.top_k(density=1.5), "density"),
        (lambda: jg.top_k(1, bits=17), "bits"),
        (lambda: jg.top_k(1, block_size=0), "block_size"),
        (lambda: jg.random_k(0.5), r"random_k\(density=0\.5"),
        (lambda: jg.random_k(1, seed=-1), "seed"),
        (lambda: jg.quantize(0), "bits"),
        (lambda: jg.quantize(1, stochastic=True), "bits=2"),
        (lambda: jg.threshold(0), "tau"),
        (lambda: jg.threshold(1, density=(0.02, 0.01)), "low <= high"),
        (lambda: jg.threshold(1, density=0.5), "max_density"),
        (lambda: jg.low_rank(1.5), "rank"),
        (lambda: jg.cast(jnp.int8), "bfloat16"),
        (lambda: jg.cast("half precision"), "bfloat16"),
        (lambda: jg.per_leaf({"a": SGD}, "a"), r"compressors\['a'\]"),
        (lambda: feedback(jg.random_k(1, unbiased=True)), "diverges"),
        (lambda: feedback(feedback(jg.top_k(1))), "already"),
        (lambda: feedback(jg.top_k(1), clip=5), "threshold"),
        (lambda: feedback(jg.top_k(1), decay=2), "decay"),
        (lambda: share(optax.chain(jg.top_k(1))), "no codec"),
        (lambda: share(ScaledSign()), "from_codec"),
        (lambda: share(reduce="max"), "reduce"),
        (lambda: share(method="ring"), "method"),
        (lambda: share(jg.top_k(1), method="psum"), "payloads that add"),
        (lambda: share(jg.top_k(1), method="all_to_all"), "error_feedback"),
        (lambda: jg.share(axis_name=None), "axis_name"),
        (lambda: jg.accumulate(SGD, 0), "every"),
        (lambda: jg.accumulate(4, SGD), "inner"),
        (lambda: jg.local_steps(SGD, 2, axis_name=AXIS, outer=0.7), "outer"),
        (lambda: jg.diloco(SGD, 2, axis_name=AXIS, outer_momentum=1), "outer_momentum"),
        (lambda: jg.skip_nonfinite(SGD), "axis_name"),
    ],
)
def test_a_bad_argument_is_named(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


def test_importing_starts_no_backend_and_changes_no_setting():
    program = """
import os, sys, chex, jax, optax
before = dict(jax.config.values), dict(os.environ)
import jaxgrad
assert (dict(jax.config.values), dict(os.environ)) == before
assert not {"matplotlib", "obstore", "orbax", "rich", "tensorboard", "torch", "yaml"} & set(sys.modules)
jaxgrad.shared_rmsprop(0.1, axis_name="workers")
jax.config.update("jax_num_cpu_devices", 5)  # Raises once a backend has started.
print(len(jax.devices("cpu")))
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "5\n"
