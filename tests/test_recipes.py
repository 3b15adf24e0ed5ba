"""The recipes: that they converge, what weights do to them, and their parts against NumPy."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxgrad as jg
from jaxgrad._measure.payloads import plans
from jaxgrad._recipes.shared_soap import window_for
from tests.workers import AXIS, Team, heavy_tailed, mesh_of, on_workers, row, run_alone, stacked

WIDTH, STEPS = 64, 1024
feedback = jg.error_feedback


def excess_loss(make, rate, workers):
    """Fits a noisy linear map with uneven inputs, and returns the share of the first error left."""
    scales = np.geomspace(0.3, 3, WIDTH, dtype=np.float32)
    target = heavy_tailed(0, WIDTH, WIDTH) / WIDTH**0.5
    tx = make(optax.cosine_decay_schedule(rate, STEPS))

    def step(carry, key):
        w, state = carry
        x, noise = jax.random.normal(key, (2, 32 // workers, WIDTH))
        grads = jax.grad(lambda w: jnp.mean((x * scales @ (w - target) - 0.5 * noise) ** 2))(w)
        updates, state = tx.update(grads, state, w)
        return (w + updates, state), None

    def run(keys):
        start = jnp.zeros_like(target)
        return jax.lax.scan(step, (start, tx.init(start)), keys)[0][0]

    w = jax.jit(jax.vmap(run, axis_name=AXIS))(jax.random.split(jax.random.key(0), (workers, STEPS)))
    np.testing.assert_allclose(w, np.broadcast_to(w[0], w.shape), atol=1e-5)
    return float(np.sum((scales[:, None] * (w[0] - target)) ** 2) / np.sum((scales[:, None] * target) ** 2))


# Each bound is about one and a half times what the recipe reaches.
@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "rate", "workers", "most"),
    [
        (lambda lr: jg.shared_rmsprop(lr, axis_name=AXIS), 1e-2, 4, 3.8e-3),
        (lambda lr: jg.shared_rmsprop(lr, axis_name=AXIS, iid=True, weight_decay=0), 1e-2, 4, 7e-4),
        (lambda lr: jg.shared_rmsprop(lr, axis_name=AXIS, iid=True, weight_decay=0), 1e-2, 8, 1.1e-3),
        (lambda lr: jg.diloco(optax.adam(lr), 16, axis_name=AXIS, iid=True), 3e-3, 4, 3.5e-3),
        (lambda lr: jg.muloco(lr, axis_name=AXIS, iid=True), 1e-2, 4, 3.7e-2),
    ],
    ids=["shared_rmsprop", "without_decay", "without_decay_by_all_to_all", "diloco", "muloco"],
)
def test_converges(make, rate, workers, most):
    assert excess_loss(make, rate, workers) < most


SPARSE = feedback(jg.best_of(64, sum_m=16, sum_gain=1.25, pool=65536))
SIGNS = feedback(jg.best_of(64, sum_m=8, half_bytes=True, sum_gain=1.2, pool=65536))


def spelled_out(*optimizer, compressor=SPARSE):
    exchange = jg.share_updates(compressor, 0.1, axis_name=AXIS)
    return jg.stack_small_leaves(optax.chain(jg.correct_drift(AXIS), *optimizer, exchange))


RMSPROP = jg.skip_zero_weight(jg.scale_by_rmsprop(0.999, 1e-16, bias_correction=True))
CHAINS = {
    "shared_soap": (
        jg.shared_soap(0.1, axis_name=AXIS),
        spelled_out(
            jg.skip_zero_weight(jg.scale_by_soap()), jg.scale_by_sqrt_workers(AXIS), compressor=SIGNS
        ),
    ),
    "shared_rmsprop": (jg.shared_rmsprop(0.1, axis_name=AXIS, bits=1), spelled_out(RMSPROP)),
    "with_a_density": (
        jg.shared_rmsprop(0.1, axis_name=AXIS, density=0.0175),
        spelled_out(RMSPROP, compressor=feedback(jg.top_k(density=0.0175, bits=1, pool=65536))),
    ),
}


@pytest.mark.parametrize("name", CHAINS)
def test_a_recipe_and_its_chain_are_one_program(name, monkeypatch):
    # A hint for a GPU, which tests/kernels/test_fences.py shows to change no value.
    monkeypatch.setattr("jaxgrad._recipes.shared_rmsprop.stored_after", lambda tree, norm: tree)
    params = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in [(320, 250), *[(8, 8)] * 4]]

    def program(tx):
        def update(grads, state, params, weight):
            return tx.update(grads, state, params, weight=weight)

        args = jax.eval_shape(lambda p: stacked((p, tx.init(p), p, 1.0), 5), params)
        return on_workers(update, 5).lower(*args).as_text()

    recipe, chain = map(program, CHAINS[name])
    assert recipe == chain


@pytest.mark.slow
def test_shared_soap_is_soap_and_best_of():
    grads = heavy_tailed(0, 4, 8, 64, 24)
    by_hand = optax.chain(jg.scale_by_soap(), optax.scale(-0.1 * 2), jg.share(SPARSE, axis_name=AXIS))
    recipe = jg.shared_soap(0.1, axis_name=AXIS, method="all_gather", iid=True)
    ours, theirs = (Team(tx, grads[0, 0], 8, "vmap") for tx in (recipe, by_hand))
    for g in grads:
        np.testing.assert_allclose(ours(g), theirs(g) - 0.01 * grads[0, 0], atol=1e-6)


def test_an_embeddings_bursts_do_not_crowd_out_a_matrix():
    matrix, bursts = heavy_tailed(0, 2, 64, 32), heavy_tailed(1, 2, 64, 32)
    tx, sent = jg.shared_soap(0.1, axis_name=AXIS, weight_decay=0, method="all_to_all", iid=True), []
    for embedding in (bursts, 0 * bursts):
        grads = {"embedding": embedding, "kernel": matrix}
        sent.append(Team(tx, jax.tree.map(lambda x: x[0], grads), 2, "vmap")(grads)["kernel"])
    assert np.count_nonzero(sent[0][0]) >= matrix[0].size / 64
    np.testing.assert_array_equal(*sent)


@pytest.mark.parametrize(("workers", "factor"), [(1, 1), (2, 1), (8, 2)])
def test_scale_by_sqrt_workers(workers, factor):
    team = Team(jg.scale_by_sqrt_workers(AXIS), np.ones(2), workers, "vmap")
    np.testing.assert_array_equal(team(np.ones((workers, 2), np.float32)), factor)


@pytest.mark.slow
def test_shared_soap_in_windows_takes_a_quarter_alone_and_all_together():
    """Under a steady gradient every step of a vector is the rate, which one bit sends exactly."""
    signs = np.sign(heavy_tailed(0, 16))
    team = Team(jg.shared_soap(0.1, axis_name=AXIS, fewer_bytes=126, iid=True), 0 * signs, 2)
    path = [team.train(np.stack([signs, 3 * signs]))[1] for _ in range(5)]
    np.testing.assert_allclose(path, -0.1 * np.outer([0.25, 0.5, 0.75, 4, 4.25], signs), rtol=1e-4)


@pytest.mark.slow
def test_shared_soap_in_windows_runs_ahead_by_its_residual_and_loses_none_of_it():
    grads = heavy_tailed(0, 12, 8, 16)
    team = Team(
        jg.shared_soap(0.1, axis_name=AXIS, fewer_bytes=126, weight_decay=0, iid=True), 0 * grads[0, 0], 8
    )
    steps = -0.1 * run_alone(jg.scale_by_rmsprop(0.99, 1e-16, bias_correction=True), grads)[0]
    for number, g in enumerate(grads):
        before, residual = team.params, team.state.exchange.residual
        moved = team.train(g) - before
        if number % 4 == 0:
            np.testing.assert_allclose(moved, steps[number] / 4 + residual / 2, atol=1e-5)
    waiting = 4 * team.state.exchange.residual.mean(axis=0)
    np.testing.assert_allclose(team.params[0] + waiting, steps.sum(axis=0).mean(axis=0), atol=1e-5)


@pytest.mark.parametrize("workers", [2, 4, 16, 64])
@pytest.mark.parametrize("fewer", [100, 101, 300, 1000])
def test_fewer_bytes_sets_the_bytes(fewer, workers):
    tx = jg.shared_soap(1.0, axis_name=AXIS, fewer_bytes=fewer)
    leaves = [jax.ShapeDtypeStruct((1024, 4096), jnp.float32)]
    dense = 8 * (workers - 1) / workers * leaves[0].size
    most = 2.6 if (fewer, workers) == (100, 2) else 1.3  # Two workers gather for half the price of four.
    sent = sum(plans(tx, leaves, lambda origin: origin.plan(workers).bytes_per_worker()))
    assert fewer <= dense / (sent / window_for(fewer)) <= most * fewer


def schedule(count):
    return 0.1 / (1 + count)


def masked_momentum():
    return jg.share_masked_momentum(feedback(jg.top_k(3)), axis_name=AXIS)


def adam_momentum():
    return jg.share_adam_momentum(feedback(jg.quantize(1)), 2, axis_name=AXIS)


WEIGHTED = {
    "shared_rmsprop": lambda: jg.shared_rmsprop(
        schedule, axis_name=AXIS, density=0.25, weight_decay=0.5, iid=True
    ),
    "shared_soap": lambda: jg.shared_soap(schedule, axis_name=AXIS, weight_decay=0.5),
    "share_masked_momentum": masked_momentum,
    "share_adam_momentum": adam_momentum,
}


@pytest.mark.parametrize("name", WEIGHTED)
def test_weight_zero_is_ignored_and_runs_no_step(name):
    grads = heavy_tailed(0, 4, 2, 12)
    team = Team(WEIGHTED[name](), np.ones(12, np.float32), 2)
    start, outputs = team.state, []
    for step in grads:
        before = team.state
        assert not team(np.full_like(step, np.nan), weight=0.0).any()
        chex.assert_trees_all_equal(team.state, before)
        outputs.append(team(np.stack([step[0], np.full(12, np.nan, np.float32)]), weight=[1.0, 0.0]))

    team.state = start
    np.testing.assert_array_equal(outputs, [team(step, weight=[1.0, 0.0]) for step in grads])
    assert np.isfinite(outputs).all()


def test_a_worker_without_data_keeps_its_statistics_and_the_others_pace():
    team = Team(
        jg.shared_rmsprop(schedule, axis_name=AXIS, density=1.0, bits=None, iid=True),
        np.zeros(3, np.float32),
        2,
    )
    grads = np.full((2, 3), 5, np.float32)
    for count in range(3):
        np.testing.assert_allclose(team(grads, weight=[1.0, 0.0]), -schedule(count), rtol=1e-4)
    assert not row(optax.tree.get(team.state, "nu"), 1).any()
    np.testing.assert_allclose(team(grads, weight=[0.0, 1.0]), -schedule(3), rtol=1e-4)


def test_weight_decay_follows_the_schedule_and_is_not_compressed():
    params, grads = heavy_tailed(0, 20, 10), heavy_tailed(1, 3, 2, 20, 10)
    plain, decayed = (
        Team(jg.shared_rmsprop(schedule, axis_name=AXIS, weight_decay=decay, iid=True), params, 2)
        for decay in (0, 0.5)
    )
    for count, step in enumerate(grads):
        np.testing.assert_allclose(
            (decayed(step) - plain(step))[1], -schedule(count) * 0.5 * params, atol=1e-6
        )
    chex.assert_trees_all_equal(decayed.state, plain.state)


@pytest.mark.parametrize(("rate", "extra"), [(0.1, {}), (schedule, {}), (0.1, {"weight": 2.0})])
def test_weight_decay_keeps_replicated_parameters_replicated(rate, extra):
    tx, params = jg.shared_rmsprop(rate, axis_name=AXIS, mask=True, iid=not extra), jnp.ones(3)

    @jax.jit
    @jax.shard_map(mesh=mesh_of(2), in_specs=(jax.P(AXIS), jax.P(AXIS), jax.P()), out_specs=jax.P())
    def update(grads, state, params):
        return tx.update(grads[0], row(state), params, **extra)[0]

    np.testing.assert_allclose(
        update(jnp.zeros((2, 3)), stacked(tx.init(params), 2), params), -0.01, rtol=1e-6
    )


@pytest.mark.parametrize("given", [{}, {"weight_decay": 0.1}])
def test_weight_decay_needs_the_parameters(given):
    tx = jg.shared_rmsprop(0.1, axis_name=AXIS, iid=True, **given)
    with pytest.raises(ValueError, match="needs the parameters"):
        jax.eval_shape(jax.vmap(lambda g: tx.update(g, tx.init(g)), axis_name=AXIS), jnp.ones((2, 3, 3)))


def minimize(tx, params, loss, steps, weights=None):
    """The first worker's last parameters. `loss` takes them and a random key."""

    def run(key, weight):
        def step(carry, given):
            (params, state), (key, last) = carry, given
            extra = {} if weights is None else {"weight": weight}
            updates, state = tx.update(jax.grad(loss)(params, key), state, params, flush=last, **extra)
            return (optax.apply_updates(params, updates), state), None

        each_step = jax.random.split(key, steps), jnp.arange(steps) == steps - 1
        return jax.lax.scan(step, (params, tx.init(params)), each_step)[0][0]

    keys = jax.random.split(jax.random.key(0), 2)
    return row(jax.jit(jax.vmap(run, axis_name=AXIS))(keys, jnp.array(weights or [1.0, 1.0])))


RECIPES = {
    "shared_rmsprop": jg.shared_rmsprop,
    "shared_soap": jg.shared_soap,
    "shared_soap_in_windows": functools.partial(jg.shared_soap, fewer_bytes=1000),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", RECIPES)
def test_the_default_decay_spares_biases_and_leaves_with_no_gradient(name):
    params = {"bias": jnp.zeros(1), "gain": jnp.ones(4), "idle": jnp.ones((4, 4)), "used": jnp.ones((2, 2))}

    def loss(params, key):
        noise = jax.random.normal(key, (2, 2))
        return jnp.sum((params["bias"] - 25 + noise[0, 0]) ** 2) + jnp.sum(params["used"] * noise)

    tx = RECIPES[name](optax.cosine_decay_schedule(0.05, 3000), axis_name=AXIS, iid=True)
    end = minimize(tx, params | {"used": 100 * params["used"]}, loss, 3000)
    np.testing.assert_allclose(end["bias"], 25, atol=0.2)
    np.testing.assert_array_equal(end["gain"], 1)
    np.testing.assert_array_equal(end["idle"], 1)
    assert abs(end["used"]).max() < 5


def test_an_embedding_decays_even_if_a_single_row_moves():
    params, tx = {"embedding": jnp.ones((8192, 256))}, jg.add_weight_decay(0.5)
    for step, decay in ((1.0, 0.5), (0.0, 0.0)):
        out, _ = tx.update({"embedding": jnp.zeros((8192, 256)).at[3].set(step)}, tx.init(params), params)
        np.testing.assert_array_equal(out["embedding"][4:], decay)


def test_share_updates_checks_the_method_that_it_chose_and_its_matrices():
    tx = jg.share_updates(jg.best_of(4), 0.1, axis_name=AXIS, weight_decay=0)
    with pytest.raises(ValueError, match="Wrap the compressor in error_feedback"):
        Team(tx, np.ones(16), 8, "vmap")(np.ones((8, 16), np.float32))
    with pytest.raises(ValueError, match="matrices"):
        jg.share_updates(SPARSE, 0.1, axis_name=AXIS, matrices="bogus")


TARGET = 0.1 + 0.03 * np.random.default_rng(0).normal(size=(16, 8)).astype(np.float32)


def error_left(tx, dtype=jnp.float32, weights=None):
    """The share of the first error that is left in a linear regression."""

    def loss(w, key):
        return jnp.mean((jax.random.normal(key, (16, 16)) @ (w.astype("f4") - TARGET)) ** 2)

    end = minimize(tx, jnp.full(TARGET.shape, 0.1, dtype), loss, 1500, weights)
    return np.linalg.norm(np.asarray(end, "f4") - TARGET) / np.linalg.norm(0.1 - TARGET)


@pytest.mark.slow
@pytest.mark.parametrize("delay", [0, 2])
def test_unequal_weights_train_windows_as_well_as_equal_ones(delay):
    rate = optax.cosine_decay_schedule(1e-3, 1500)
    tx = jg.shared_soap(rate, axis_name=AXIS, fewer_bytes=1000, delay=delay, weight_decay=0)
    assert error_left(tx, weights=[20.0, 10.0]) < 0.01


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        functools.partial(jg.shared_soap, optax.cosine_decay_schedule(8e-4, 1500), fewer_bytes=1000),
        functools.partial(jg.shared_rmsprop, 4e-5),
        functools.partial(jg.diloco, optax.adam(2e-5), 8, fragments=2, delay=1),
    ],
    ids=["shared_soap_in_windows", "shared_rmsprop", "streaming"],
)
def test_bfloat16_parameters_round_no_step_away(make):
    """They lie 0.0005 apart here, which alone leaves half a percent of the error."""
    tx = make(axis_name=AXIS, iid=True)
    assert error_left(tx, jnp.bfloat16) < error_left(tx) + 0.015


def test_masked_momentum_against_numpy():
    team = Team(masked_momentum(), np.zeros(12, np.float32), 2)
    momentum, velocity = np.zeros((2, 2, 12))
    for grads in heavy_tailed(0, 8, 2, 12):
        momentum = 0.9 * momentum + grads
        velocity += momentum
        sent = abs(velocity) >= np.sort(abs(velocity))[:, [-3]]
        np.testing.assert_allclose(team(grads)[0], (velocity * sent).mean(axis=0), atol=1e-5)
        momentum[sent] = velocity[sent] = 0


def test_adam_momentum_is_adam_and_then_one_bit_adam():
    team, adam = Team(adam_momentum(), np.zeros(12, np.float32), 2), optax.scale_by_adam()
    steps = heavy_tailed(0, 6, 2, 12)
    steps[:2, :, 0] = 0
    state = adam.init(jnp.zeros(12))
    for grads in steps[:2]:
        expected, state = adam.update(grads.mean(axis=0), state)
        np.testing.assert_allclose(team(grads)[0], expected, rtol=1e-4)

    momentum, root, residual = np.array(state.mu), np.sqrt(state.nu / (1 - 0.999**2)), 0
    for count, grads in enumerate(steps[2:], 3):
        own = 0.9 * momentum + 0.1 * grads + residual
        sent = np.sign(own) * abs(own).mean(axis=1, keepdims=True)
        residual, momentum = own - sent, sent.mean(axis=0) * (root > 0)
        np.testing.assert_allclose(team(grads)[0], momentum / (1 - 0.9**count) / (root + 1e-8), rtol=1e-3)


@pytest.mark.parametrize("make", [masked_momentum, adam_momentum])
def test_momentum_shows_a_nan_and_does_not_keep_it(make):
    team = Team(make(), np.zeros(12, np.float32), 2)
    for number, grads in enumerate(heavy_tailed(0, 5, 2, 12)):
        grads[1, 4] = np.nan if number % 2 else 1
        assert np.isfinite(team(grads)).all() == (number % 2 == 0)
        chex.assert_tree_all_finite(team.state)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: jg.shared_rmsprop(0.1, axis_name=AXIS, weight_decay=-1), "weight_decay"),
        (lambda: jg.shared_rmsprop(0.1, axis_name=AXIS, density=0), "density"),
        (lambda: jg.shared_soap(0.1, axis_name=AXIS, fewer_bytes=10), "fewer_bytes"),
        (lambda: jg.share_masked_momentum(jg.top_k(1), axis_name=AXIS), "error_feedback"),
        (lambda: jg.share_adam_momentum(jg.quantize(1), 0, axis_name=AXIS), "warm_up"),
    ],
)
def test_a_bad_argument_is_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()
