import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import jaxgrad
from tests.train.problem import assert_close, dense_sgd, initial, joined, loss_fn, make_batches, reference


def two_level():
    return Mesh(np.array(jax.devices()[:4]).reshape(2, 2), ("workers", "local"))


LAYOUTS = {
    "one worker": lambda: {"mesh": 1},
    "all devices": dict,
    "explicit axes": lambda: {"mesh": jax.make_mesh((4,), ("workers",))},
    "two levels": lambda: {"mesh": two_level()},
    "sharded": lambda: {"mesh": two_level(), "shard_params": True},
    "sharded, workers last": lambda: {
        "mesh": jax.make_mesh((2, 2, 2), ("a", "b", "workers")),
        "shard_params": True,
    },
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_steps_equal_sgd_on_the_whole_batch(layout):
    batches = make_batches([16] * 3)
    init, step = jaxgrad.data_parallel(loss_fn, dense_sgd(), **LAYOUTS[layout]())
    state, losses = init(initial()), []
    for batch in batches:
        state, metrics = step(state, batch)
        losses.append(metrics.loss)
    params, expected = reference(batches)
    assert_close(jaxgrad.unreplicate(state.params), params)
    np.testing.assert_allclose(losses, expected, rtol=1e-5)
    assert state.step == 3


@pytest.mark.parametrize("layout", ["all devices", "two levels", "sharded"])
def test_token_counts_weight_the_workers_and_an_empty_one_is_ignored(layout):
    def masked_loss(params, batch):
        errors = (batch["x"] @ params["w"] + params["b"] - batch["y"]) ** 2
        return (errors * batch["mask"]).sum() / batch["mask"].sum()

    (batch,) = make_batches([16])
    mask = np.array([0, 0, 0, 0, 1, 0, 1, 1, 1, 1, 1, 1, 0, 1, 0, 0], bool)
    init, step = jaxgrad.data_parallel(
        masked_loss, dense_sgd(), weight_fn=lambda batch: batch["mask"].sum(), **LAYOUTS[layout]()
    )
    state, metrics = step(init(initial()), {**batch, "mask": mask})
    params, (loss,) = reference([{name: x[mask] for name, x in batch.items()}])
    assert_close(jaxgrad.unreplicate(state.params), params)
    np.testing.assert_allclose(metrics.loss, loss, rtol=1e-5)


def test_aux_keys_and_model_state_with_a_nested_batch():
    def rich_loss(params, batch, *, model_state, key):
        (x, [y]), scale = batch
        seen = {"sum": model_state["sum"] + y.sum(), "calls": model_state["calls"] + 1}
        aux = {"mean": y.mean() * scale, "noise": jax.random.uniform(key, (1,)), "y": y}
        return loss_fn(params, {"x": x, "y": y}), seen, aux

    (batch,) = make_batches([8])
    init, step = jaxgrad.data_parallel(rich_loss, dense_sgd(), 4, has_aux=True)

    def run(key):
        state, noise = init(initial(), model_state={"sum": 0.0, "calls": 0}, key=key), []
        for _ in range(2):
            state, metrics = step(state, ((batch["x"], [batch["y"]]), 2.0))
            noise += np.ravel(metrics.aux["noise"]).tolist()
        return state, metrics.aux, noise

    state, aux, noise = run(jax.random.key(1))
    np.testing.assert_allclose(state.model_state["sum"], 2 * batch["y"].reshape(4, 2).sum(1), rtol=1e-6)
    np.testing.assert_array_equal(state.model_state["calls"], [2] * 4)
    np.testing.assert_allclose(aux["mean"], 2 * batch["y"].mean(), rtol=1e-5)
    np.testing.assert_array_equal(aux["y"], batch["y"].reshape(4, 2))
    assert len(set(noise)) == 8
    assert run(jax.random.PRNGKey(1))[2] == noise
    assert run(jax.random.key(2))[2] != noise


def test_model_state_is_averaged_within_a_worker_only():
    def remember(params, batch, *, model_state):
        return loss_fn(params, batch), {"mean": batch["y"].mean(), "calls": model_state["calls"] + 1}

    (batch,) = make_batches([8])
    init, step = jaxgrad.data_parallel(remember, dense_sgd(), two_level())
    state, _ = step(init(initial(), model_state={"mean": 0.0, "calls": 0}), batch)
    np.testing.assert_allclose(state.model_state["mean"], batch["y"].reshape(2, 4).mean(1), rtol=1e-5)
    np.testing.assert_array_equal(state.model_state["calls"], [1, 1])


def test_complex_parameters_descend():
    init, step = jaxgrad.data_parallel(lambda z, batch: jnp.abs(z - batch.mean()) ** 2, dense_sgd(), 2)
    state, _ = step(init(jnp.array(1j)), np.zeros(2, "f4"))
    np.testing.assert_allclose(jaxgrad.unreplicate(state.params), 0.8j, rtol=1e-6)


def test_the_step_donates_its_state_but_not_the_callers_arrays_and_traces_once():
    traces = []

    def counted(params, batch):
        traces.append(1)
        return loss_fn(params, batch)

    params = {"w": jnp.ones(4), "b": 0.5}
    init, step = jaxgrad.data_parallel(counted, dense_sgd(), 1)
    first = init(params)
    model = jaxgrad.unreplicate(first.params)
    state = first
    for batch in make_batches([4] * 3):
        state, _ = step(state, batch)
    assert first.params["w"].is_deleted()
    assert params["w"].sum() == model["w"].sum() == 4
    assert len(traces) == 1


def test_from_shapes_alone_the_step_adds_one_tiny_collective_and_no_copy():
    def matrix_loss(params, batch):
        output = batch @ params
        return jnp.mean(output**2), {"largest": output.max(), "output": output}

    init, step = jaxgrad.data_parallel(matrix_loss, optax.sgd(0.1), 4, has_aux=True, allow_drift=True)
    state = jax.eval_shape(init, jax.ShapeDtypeStruct((512, 512), jnp.float32))
    batch = jax.ShapeDtypeStruct((8, 512), jnp.float32)
    text = step.lower(state, batch).compile().as_text()
    assert len(re.findall(r" (all-\w+|reduce-scatter|collective-permute)(-start)?\(", text)) == 1
    assert not re.search(r"512,512\S* copy\(", text)
    assert 0 < jaxgrad.traffic(step, state, batch).bytes_per_worker <= 24


def test_sharded_parameters_and_state_take_one_part_a_device():
    tx = optax.chain(optax.trace(0.9), dense_sgd())
    state = jaxgrad.data_parallel(loss_fn, tx, two_level(), shard_params=True).init(initial())
    assert state.params["w"].shape == (2, 4)
    assert state.params["w"].addressable_data(0).shape == (1, 2)
    assert state.opt_state[0].trace["w"].addressable_data(0).shape == (1, 2)


@pytest.mark.slow
@pytest.mark.parametrize("inner", [optax.sgd(1.0), optax.contrib.muon(1.0)])
def test_sharding_the_parameters_changes_no_result(inner):
    def linear(w, batch):
        return jnp.sum(w * batch.mean(0))

    mesh = Mesh(np.array(jax.devices()).reshape(2, 4), ("workers", "local"))
    tx = optax.chain(jaxgrad.share(axis_name="workers"), optax.clip_by_global_norm(1.0), inner)
    init, step = jaxgrad.data_parallel(linear, tx, mesh, shard_params=True)
    batch, zeros = np.random.default_rng(0).normal(size=(8, 64, 64)).astype("f4"), jnp.zeros((64, 64))
    state, metrics = step(init(zeros), batch)
    expected, _ = inner.update(batch.mean(0) / np.linalg.norm(batch.mean(0)), inner.init(zeros), zeros)
    np.testing.assert_allclose(jaxgrad.unreplicate(state.params), expected, atol=1e-4)
    np.testing.assert_allclose(
        metrics.gradient_norm, np.linalg.norm(batch.reshape(2, 4, -1).mean(1), axis=1), 1e-5
    )


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["two levels", "sharded", "sharded, workers last"])
def test_the_loss_runs_on_each_device_and_may_use_their_axes(layout):
    options = LAYOUTS[layout]()
    names, devices = options["mesh"].axis_names, options["mesh"].size
    within = tuple(name for name in names if name != "workers")

    def reporting(params, batch):
        return loss_fn(params, batch), (batch["y"], jax.lax.psum(batch["y"].sum(), within))

    (batch,) = make_batches([16])
    init, step = jaxgrad.data_parallel(reporting, dense_sgd(), has_aux=True, **options)
    _, (_, (own, sums)) = step(init(initial()), batch)
    np.testing.assert_array_equal(own, batch["y"].reshape(devices, -1))
    np.testing.assert_allclose(sums, batch["y"].sum() / 2, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("has_collective", [False, True])
def test_a_device_computes_only_its_own_number_of_examples(has_collective):
    sizes = []

    def watched(params, batch):
        jax.debug.callback(lambda y: sizes.append(len(y)), batch["y"])
        return loss_fn(params, batch) + (
            0 * jax.lax.pmax(batch["y"].max(), "workers") if has_collective else 0
        )

    batches = make_batches([7])
    init, step = jaxgrad.data_parallel(watched, dense_sgd(), 2)
    state = jaxgrad.fit(step, init(initial()), batches, progress=False)
    assert_close(jaxgrad.unreplicate(state.params), reference(batches)[0])
    jax.effects_barrier()
    assert sorted(sizes) == ([3, 3, 4, 4] if has_collective else [3, 4])


@pytest.mark.slow
def test_health_counts_all_the_shards_of_a_worker():
    class Reading(jaxgrad.Listener):
        def on_step(self, report):
            self.found = report.health
            self.expected = jax.tree.map(float, jaxgrad.health(jaxgrad.unreplicate(report.state.opt_state)))

    tx = jaxgrad.share(jaxgrad.error_feedback(jaxgrad.best_of(2)), axis_name="workers")
    init, step = jaxgrad.data_parallel(loss_fn, tx, two_level(), shard_params=True)
    reading = Reading()
    jaxgrad.fit(step, init(initial()), make_batches([8]), listeners=[reading], progress=False)
    assert reading.found == pytest.approx(
        {**reading.expected, "gradient_norm": reading.expected["update_norm"]}
    )


def test_flush_ends_a_window_with_or_without_a_batch():
    batches = make_batches([8, 16])
    tx = optax.chain(jaxgrad.accumulate(dense_sgd(), 4), optax.trace(0.9))
    init, step = jaxgrad.data_parallel(loss_fn, tx, 4)
    for flush_with_batch in (True, False):
        state, _ = step(init(initial()), batches[0])
        state, _ = step(state, batches[1], flush=flush_with_batch)
        for _ in range(2):  # Once the window is closed, momentum must not move the parameters again.
            state, metrics = step(state, None, flush=True)
        assert_close(jaxgrad.unreplicate(state.params), reference([joined(batches)])[0])
        assert (state.step, metrics) == (2, None)


def test_flush_without_a_window_changes_nothing():
    init, step = jaxgrad.data_parallel(loss_fn, optax.chain(dense_sgd(), optax.trace(0.9)), 2)
    state, _ = step(init(initial()), *make_batches([8]))
    before = jax.tree.map(np.array, state)
    chex.assert_trees_all_equal(step(state, None, flush=True)[0], before)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"mesh": 9}, ValueError, "jax_num_cpu_devices"),
        ({"mesh": 0}, ValueError, "mesh=0"),
        ({"mesh": "4"}, TypeError, "mesh must be"),
        ({"mesh": two_level, "axis_name": "data"}, ValueError, "'workers', 'local'"),
        ({"shard_params": True}, ValueError, "second axis"),
        ({"weight_fn": 3}, TypeError, "weight_fn"),
        ({"tx": optax.sgd}, TypeError, "tx must be"),
        ({"loss_fn": 1.0}, TypeError, "loss_fn"),
    ],
)
def test_bad_arguments(arguments, error, message):
    if callable(arguments.get("mesh")):
        arguments = {**arguments, "mesh": arguments["mesh"]()}
    with pytest.raises(error, match=message):
        jaxgrad.data_parallel(**{"loss_fn": loss_fn, "tx": dense_sgd(), **arguments})


@pytest.mark.parametrize(
    ("loss", "extras", "batch", "message"),
    [
        (loss_fn, {}, make_batches([6])[0], "6 examples does not divide among 4"),
        (loss_fn, {}, {"x": np.ones((8, 4)), "y": np.ones(4)}, "lengths are"),
        (loss_fn, {}, None, "flush=True"),
        (lambda p, b: b, {}, np.ones(8), "must return a scalar"),
        (lambda p, b: (p["b"], 1), {}, np.ones(8), "has_aux=True"),
        (lambda p, b, model_state: (p["b"], b), {"model_state": 0.0}, np.ones(8), "model_state of shapes"),
        (loss_fn, {"key": 0}, np.ones(8), "jax.random.key"),
    ],
)
def test_bad_steps(loss, extras, batch, message):
    init, step = jaxgrad.data_parallel(loss, dense_sgd(), 4)
    with pytest.raises((TypeError, ValueError), match=message):
        step(init(initial(), **extras), batch)


def test_a_state_for_other_workers_is_refused():
    state = jaxgrad.data_parallel(loss_fn, dense_sgd(), 8).init(initial())
    with pytest.raises(ValueError, match="leading axis of 4 workers"):
        jaxgrad.data_parallel(loss_fn, dense_sgd(), 4).step(state, *make_batches([8]))


def test_replicated_trees_suit_pmap_and_shard_map_and_can_be_donated():
    zeros = jnp.zeros(3)
    tree = {"a": zeros, "b": zeros, "n": 2, "none": None, "empty": np.zeros((0, 2), "f4")}
    mesh = jax.make_mesh((4,), ("workers",))

    def add_index(tree):
        return jax.tree.map(lambda x: x + 1 + jax.lax.axis_index("workers"), tree)

    by_pmap = jax.pmap(add_index, "workers", donate_argnums=0)(jaxgrad.replicate(tree, 4))
    mapped = jax.shard_map(add_index, mesh=mesh, in_specs=P("workers"), out_specs=P("workers"))
    by_shard_map = jax.jit(mapped, donate_argnums=0)(jaxgrad.replicate(tree, mesh))
    for result in (by_pmap, by_shard_map):
        np.testing.assert_array_equal(result["n"], [3, 4, 5, 6])
        chex.assert_trees_all_equal(jaxgrad.unreplicate(result), jax.tree.map(lambda x: x + 1, tree))


def test_unreplicate_takes_keys_numpy_arrays_and_scalars():
    key = jax.random.key(3)
    tree = jaxgrad.unreplicate([jaxgrad.replicate(key), np.arange(6).reshape(3, 2), 7])
    assert tree[0] == key
    assert (tree[1].tolist(), tree[2]) == ([0, 1], 7)


@pytest.mark.slow
def test_weight_decay_does_not_copy_a_large_parameter():
    tx = jaxgrad.shared_rmsprop(0.1, axis_name="workers", iid=True)
    init, step = jaxgrad.data_parallel(lambda w, x: jnp.mean((x @ w) ** 2), tx, 2)
    state = jax.eval_shape(init, jax.ShapeDtypeStruct((512, 512), jnp.float32))
    text = step.lower(state, jax.ShapeDtypeStruct((8, 512), jnp.float32)).compile().as_text()
    assert not re.search(r"(512,512|262144)\]\S* copy\(", text)
