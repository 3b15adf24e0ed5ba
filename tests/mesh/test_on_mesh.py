"""`on_mesh` against the same transformation on one device, under `vmap`."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P

import jaxgrad as jg
from jaxgrad._exchange import plan
from tests.mesh.meshes import KINDS, make_mesh, normal, place
from tests.workers import AXIS, Team, row

# Two leaves of one shape, here stacked layers, that are sharded differently, and a small whole one.
SHAPES = {"q": (2, 128, 512), "o": (2, 128, 512), "gain": (1024,), "tiny": (3, 5)}
SPECS = {"q": P(None, "a", "b"), "o": P("b", "a"), "gain": P("a"), "tiny": P()}
FEEDBACK = jg.error_feedback
slow = pytest.mark.slow


def share(compressor=None, **options):
    return jg.share(compressor, axis_name=AXIS, **options)


# These move no more than a few scalars inside a worker.
IN_PLACE = {
    "dense": share(),
    "best_of": share(FEEDBACK(jg.best_of(64))),
    "best_of, half bytes": share(FEEDBACK(jg.best_of(32, sum_m=8, half_bytes=True)), method="all_to_all"),
    "best_of, all_to_all": share(FEEDBACK(jg.best_of(32, sum_m=16)), method="all_to_all"),
    "quantize": share(FEEDBACK(jg.quantize(3, stochastic=True))),
    "quantize to one bit, all_to_all": share(jg.quantize(1, block_size=64), method="all_to_all"),
    "cast": share(FEEDBACK(jg.cast("bfloat16"))),
    "clipping, then AdamW": optax.chain(share(), optax.clip_by_global_norm(1.0), optax.adamw(0.1)),
}
OTHERS = {
    "top_k, all_to_all": share(FEEDBACK(jg.top_k(density=0.01, bits=4)), method="all_to_all"),
    "threshold": share(FEEDBACK(jg.threshold(2.5))),
    "random_k": share(FEEDBACK(jg.random_k(density=0.01))),
    "low_rank": share(FEEDBACK(jg.low_rank(2))),
    "quantize in odd blocks": share(jg.quantize(4, block_size=100)),
    "muon": optax.chain(share(), optax.contrib.muon(0.1)),
    "adafactor": optax.chain(share(), optax.adafactor(0.1)),
    "accumulate, skip_nonfinite": jg.accumulate(
        jg.skip_nonfinite(share(jg.cast("float16")), axis_name=AXIS), 2
    ),
    "optax's wrappers": optax.chain(
        share(), optax.MultiSteps(optax.apply_if_finite(optax.adam(0.1), 3), 2).gradient_transformation()
    ),
    "share_adam_momentum": jg.share_adam_momentum(FEEDBACK(jg.quantize(1)), 1, axis_name=AXIS, eps=0.1),
}


def assert_same(actual, expected):
    """Up to rounding, which may also tip a few entries over to the next level of a codec."""
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        if a.size:
            assert np.mean(~np.isclose(a, b, rtol=1e-3, atol=1e-4 * np.abs(b).max())) <= 1e-4


def compare(tx, mesh, shapes=SHAPES, specs=SPECS, **extra):
    """Checks two steps, and returns what the compiled one sends."""
    workers, params = mesh.shape[AXIS], normal(0, shapes)
    team, sharded = Team(tx, params, workers, "vmap"), jg.on_mesh(tx, mesh, axis_name=AXIS)
    params = place(params, specs, mesh)
    first = state = sharded.init(params)
    grads = [normal(seed, shapes, workers) for seed in (1, 2)]
    update = (
        jax.jit(sharded.update).lower(place(grads[0], specs, mesh, AXIS), state, params, **extra).compile()
    )
    for each in grads:
        updates, state = update(place(each, specs, mesh, AXIS), state, params, **extra)
        assert_same(updates, row(team(each, **extra)))
    for old, new in zip(jax.tree.leaves(first), jax.tree.leaves(state), strict=True):
        assert new.sharding.is_equivalent_to(old.sharding, old.ndim)
    return jg.traffic(update)


def marked(names, *quick):
    return [name if name in quick else pytest.param(name, marks=slow) for name in names]


@pytest.mark.parametrize("name", marked(IN_PLACE, "dense"))
def test_schemes_that_leave_each_shard_in_its_place(name):
    sent = compare(IN_PLACE[name], make_mesh())
    assert (
        sent.inside_worker(AXIS) < 3000
    )  # The smallest payload of a matrix has 2,048 bytes, and there are two.


@pytest.mark.parametrize("name", marked(OTHERS))
def test_any_transformation_computes_what_it_does_unsharded(name):
    compare(OTHERS[name], make_mesh(), {"q": (160, 512)}, {"q": P("b", "a")})


# Small leaves in four layers, which the recipes stack, beside a large one.
LAYERS = {f"{name}{i}": shape for i in range(4) for name, shape in [("w", (128, 192)), ("b", (16,))]}
LAYERS_SPECS = {name: P(None, "a") if name[0] == "w" else P() for name in LAYERS}


@slow
def test_shared_soap_on_sharded_layers_computes_what_it_does_unsharded():
    tx, mesh = jg.shared_soap(0.1, block_size=16, axis_name=AXIS), make_mesh("explicit", workers=2, a=2)
    shapes, specs = LAYERS | {"head": (160, 512)}, LAYERS_SPECS | {"head": P("a")}
    dense = 4 * sum(map(math.prod, shapes.values()))
    assert compare(tx, mesh, shapes, specs).between_workers(AXIS) < dense / 50


@pytest.mark.parametrize("kind", KINDS)
def test_stacks_are_sharded_within_a_worker_and_tree_map_params_reaches_them(kind):
    mesh, inner = make_mesh(kind, workers=2, a=2), jg.stack_small_leaves(optax.scale_by_adam())
    tx = optax.MultiSteps(jg.on_mesh(inner, mesh, axis_name=AXIS), 2)
    state = optax.tree_map_params(tx, lambda x: x + 1, tx.init(place(normal(0, LAYERS), LAYERS_SPECS, mesh)))
    adam = state.inner_opt_state.inner
    assert adam.mu.stacks["w0"].addressable_data(0).shape == (1, 2, 128, 192)
    assert all(np.all(np.asarray(x) == 1) for x in jax.tree.leaves((adam.mu, adam.nu, state.acc_grads)))
    assert adam.count.tolist() == [0, 0]


@slow
@pytest.mark.parametrize(("method", "workers"), [("all_gather", 4), ("all_to_all", 3)])
def test_a_worker_sends_its_payload_once(method, workers):
    shapes, specs = {"w": (256, 768)}, {"w": P(None, "a")}
    tx = share(FEEDBACK(jg.best_of(8)), method=method)
    sent = compare(tx, make_mesh("explicit", workers=workers, a=2), shapes, specs, weight=2.0)
    copies = workers - 1 if method == "all_gather" else 2 * (workers - 1) / workers
    assert sent.between_workers(AXIS) == pytest.approx(copies * 256 * 768 / 8, rel=0.01)


@pytest.mark.slow
def test_a_payload_that_every_device_has_is_sent_in_parts():
    sent = compare(share(jg.random_k(1000)), make_mesh(), {"w": (64, 64)}, {"w": P("a", "b")})
    assert sent.between_workers(AXIS) == pytest.approx(4000, rel=0.01)


@slow
@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_vmap_over_a_sharded_axis_sends_only_payloads(kind):
    mesh, tx = make_mesh(kind, workers=4), jg.shared_rmsprop(0.1, axis_name=AXIS)
    params = jnp.zeros((512, 512))
    arguments = jg.replicate((params, tx.init(params), params), mesh)
    update = jax.vmap(tx.update, axis_name=AXIS, spmd_axis_name=AXIS if kind == "auto" else None)
    assert 0 < jg.traffic(jax.jit(update), *arguments).bytes_per_worker < 1.5 * 4 * 512 * 512 / 100


@pytest.mark.slow
@pytest.mark.parametrize("compressor", [jg.top_k(density=0.1), jg.threshold(1.0), jg.random_k(density=0.1)])
def test_a_leaf_too_large_to_index_goes_in_parts(compressor, monkeypatch):
    x = normal(0, {"w": (2, 3, 100)})["w"]
    monkeypatch.setattr(plan, "_LARGEST_INDEXED", 200)
    team = Team(share(FEEDBACK(compressor)), x[0], 2, "vmap")
    out = team(x)
    np.testing.assert_allclose(out[0] + team.state.residual.mean(0), x.mean(0), atol=1e-6)
    assert all(0 < np.count_nonzero(part) < 80 for part in out[0])


@pytest.mark.parametrize(
    "compressor", [jg.top_k(density=0.01), jg.best_of(64), jg.quantize(4), jg.cast("bfloat16")]
)
def test_a_leaf_of_over_two_billion_entries_is_traced(compressor):
    tx, x = FEEDBACK(compressor), jax.ShapeDtypeStruct((40, 4096, 14336), jnp.float32)
    assert jax.eval_shape(lambda x: tx.update(x, tx.init(x))[0], x).shape == x.shape
