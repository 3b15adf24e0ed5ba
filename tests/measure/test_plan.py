"""`plan`. No test depends on how long a codec takes: the links are far too slow or too fast for that."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxgrad
from jaxgrad._measure.named import PLANNED, RECIPES
from jaxgrad._measure.plan import bytes_per_step, exchanges_of
from jaxgrad._measure.shapes import entries, model_leaves, sample_leaves
from tests.measure.links import FSDP, WORKERS, mesh_of

LINK = {"workers": 4, "bandwidth": "1Gbit", "compute_time": "100ms"}


def test_dense_by_hand():
    model = {
        "w": jnp.zeros((1000, 999), jnp.bfloat16),
        "b": jnp.zeros(1000),
        "step": jnp.int32(0),
        "f": jax.nn.relu,
    }
    (dense,) = jaxgrad.plan(model, **LINK, latency="2ms", recipes=["dense"]).options
    assert (dense.bytes_per_worker, dense.extra_memory, dense.codec_time) == (6e6, 0, 0)
    # On a CPU, each of the ring's six hops takes a round trip.
    assert dense.step_time == pytest.approx(0.1 + 6 * 2 * 0.002 + 0.048 * 1514 / 1448)


def test_a_leaf_that_the_devices_do_not_divide_stays_whole():
    model = [jnp.zeros((7, 100)), jnp.zeros((7, 9))]
    (dense,) = jaxgrad.plan(model, **LINK, recipes=["dense"], devices_per_worker=4).options
    # Parameters, gradients, and two statistics.
    assert dense.memory_per_device == 4 * 4 * (700 / 4 + 63)
    assert dense.bytes_inside_worker == 4 * (3 * 3 * 700 + 2 * 3 * 63)
    assert dense.bytes_per_worker == 1.5 * 4 * 763


@pytest.mark.slow
def test_every_device_sends_a_leaf_that_stays_whole():
    mesh = mesh_of(jax.devices())
    params = jax.device_put(jnp.zeros((301, 301)), NamedSharding(mesh, P()))
    grads = jax.device_put(jnp.zeros((2, 301, 301)), NamedSharding(mesh, P(WORKERS)))
    for name in ("dense", "shared_rmsprop"):
        tx = jaxgrad.on_mesh(RECIPES[name].build(0.1, 2), mesh, axis_name=WORKERS)
        sent = jaxgrad.traffic(tx.update, grads, tx.init(params), params).between_workers(WORKERS)
        exchanges = exchanges_of(RECIPES[name], model_leaves(params), 2)
        assert bytes_per_step(RECIPES[name], exchanges, 4) == pytest.approx(sent, rel=0.03)


@pytest.mark.slow
def test_workers_of_several_devices_against_the_compiled_update():
    mesh, names = mesh_of(jax.devices()), ["shared_rmsprop", "quantize", "top_k", "low_rank"]
    params = jax.device_put(jnp.zeros((1024, 1024)), NamedSharding(mesh, P(FSDP)))
    grads = jax.device_put(jnp.zeros((2, 1024, 1024)), NamedSharding(mesh, P(WORKERS, FSDP)))
    plan = jaxgrad.plan(params, **LINK | {"workers": 2}, recipes=names, devices_per_worker=4)
    for option in plan.options:
        tx = jaxgrad.on_mesh(RECIPES[option.name].build(0.1, 2), mesh, axis_name=WORKERS)
        state = tx.init(params)
        sent = jaxgrad.traffic(tx.update, grads, state, params)
        held = sum(x.addressable_shards[0].data.nbytes for x in jax.tree.leaves((params, grads, state)))
        assert option.bytes_per_worker == pytest.approx(sent.between_workers(WORKERS), rel=0.01)
        assert option.memory_per_device == pytest.approx(held, rel=0.01)
        # The two passes are not in this program.
        for_the_scheme = option.bytes_inside_worker - 3 * 3 * params.nbytes
        assert for_the_scheme == pytest.approx(sent.inside_worker(WORKERS), abs=params.nbytes / 10)


def test_a_slow_link_wants_compression():
    plan = jaxgrad.plan("100k", **LINK | {"bandwidth": "1 bit/s"}, recipes=["shared_rmsprop"])
    assert plan.best.name == "shared_rmsprop"
    assert 'tx = jaxgrad.shared_rmsprop(lr, axis_name="workers")' in str(plan)
    assert "time, not quality" in str(plan)


def test_a_fast_link_stays_dense():
    plan = jaxgrad.plan("100k", **LINK | {"bandwidth": "400Gbit"}, recipes=["diloco"])
    assert plan.best.name == "dense"
    assert "stay dense" in str(plan)


def test_latency_wants_a_window_and_the_verdict_offers_a_recipe_without_one():
    plan = jaxgrad.plan("100k", **LINK, latency="100min", recipes=["low_rank", "diloco"])
    assert plan.best.name == "diloco"
    assert "at every step: dense" in str(plan)


@pytest.mark.slow
@pytest.mark.parametrize("workers", [2, 8])
def test_every_named_recipe_can_be_planned(workers):
    # The default recipes are planned by the command's test.
    names = [name for name in RECIPES if name not in PLANNED] if workers == 8 else ["muloco"]
    plan = jaxgrad.plan([jnp.zeros((96, 96))], **LINK | {"workers": workers}, recipes=names)
    assert [option.name for option in plan.options] == ["dense", *names]
    assert all(option.step_time > 0.1 for option in plan.options)


def test_all_to_all_under_vmap_takes_a_gradient_that_is_not_mapped():
    tx = jaxgrad.share(jaxgrad.quantize(4), axis_name="a", method="all_to_all")
    grads = jnp.sin(jnp.arange(1024.0))

    def update(grads, in_axes):
        step = jax.vmap(lambda g: tx.update(g, tx.init(g))[0], in_axes, axis_name="a", axis_size=2)
        return jax.jit(step)(grads)

    np.testing.assert_array_equal(update(grads, None), update(jnp.tile(grads, (2, 1)), 0))


@pytest.mark.parametrize("count", [1, 2, 1000, 124_000_001, 70 * 10**9, 10**14])
def test_a_count_becomes_that_many_entries_and_a_small_sample(count):
    leaves = model_leaves(count)
    assert entries(leaves) == count
    assert 1 <= entries(sample_leaves(leaves, 2**22)) <= 2**22


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": {}}, "no floating-point arrays"),
        ({"model": "big"}, "model"),
        ({"model": 1e20}, "at most"),
        ({"workers": 1}, "at least 2"),
        ({"workers": 2.5}, "workers"),
        ({"devices_per_worker": 0}, "devices_per_worker"),
        ({"bandwidth": 1e9}, "no unit"),
        ({"compute_time": -1}, "compute_time"),
        ({"latency": "5"}, "5ms or 5s"),
        ({"recipes": ["zip"]}, "'zip'.*top_k"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises(ValueError, match=message):
        jaxgrad.plan(**{"model": "1M"} | LINK | change)


@pytest.mark.slow
def test_a_delay_hides_the_link_behind_an_accelerators_gradient(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    recipes = ["shared_rmsprop", "shared_rmsprop_delay", "diloco", "diloco_streaming"]
    link = {"workers": 2, "bandwidth": "1Gbit", "latency": "300ms", "compute_time": "1s"}
    found = jaxgrad.plan([jax.ShapeDtypeStruct((64, 64), "float32")] * 8, **link, recipes=recipes)
    _, prompt, late, whole, streaming = found.options
    check = 2 * 0.3 / 32  # The all-reduce that compares the workers' data.
    assert [x.step_time - x.codec_time for x in (prompt, late, streaming)] == pytest.approx(
        [1.3 + check, 1, 1.3 + check], abs=1e-3
    )
    assert (whole.latency_time, streaming.latency_time) == pytest.approx(
        (4 * 0.3 / 16 + check, 4 * 4 * 0.3 / 16 + check)
    )
    assert streaming.bytes_per_worker == whole.bytes_per_worker


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "slower"), [("cpu", 1.5), ("gpu", 1)])
def test_an_all_gather_is_slower_between_cpus(monkeypatch, backend, slower):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    link = {"workers": 2, "bandwidth": "8Mbit", "compute_time": "1s"}
    _, gathered = jaxgrad.plan(jax.ShapeDtypeStruct((64, 64), "float32"), **link, recipes=["cast"]).options
    assert gathered.transfer_time == pytest.approx(slower * 2 * 64 * 64 / 1e6 * 1514 / 1448, rel=1e-3)
