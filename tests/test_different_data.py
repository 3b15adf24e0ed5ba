"""Workers whose data differs train as they would on the same batches shuffled."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from sklearn.datasets import load_digits

import jaxgrad as jg
from tests.workers import AXIS, Team, heavy_tailed, row

WORKERS, STEPS, BATCH, TRAIN = 4, 600, 16, 1200


@functools.cache
def digits():
    images, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(labels))
    return (images[order] / 16).astype(np.float32), labels[order]


def train(tx, params, loss, batches, weights=None):
    """Every worker's last parameters and state. The batches have axes for the step and the worker."""

    def step(carry, given, extra):
        (params, state), (batch, last) = carry, given
        updates, state = tx.update(jax.grad(loss)(params, batch), state, params, flush=last, **extra)
        return (optax.apply_updates(params, updates), state), None

    def run(batches, extra):
        given = batches, jnp.arange(STEPS) == STEPS - 1
        return jax.lax.scan(functools.partial(step, extra=extra), (params, tx.init(params)), given)[0]

    return jax.vmap(run, (1, 0), axis_name=AXIS)(batches, {} if weights is None else {"weight": weights})


def logits(params, x):
    for layer in params[:-1]:
        x = jax.nn.relu(x @ layer["w"] + layer["b"])
    return x @ params[-1]["w"] + params[-1]["b"]


def cross_entropy(params, batch):
    return optax.softmax_cross_entropy_with_integer_labels(logits(params, batch[0]), batch[1]).mean()


def split(shares):
    """The rows of every batch, where each worker draws the classes by its row of `shares`."""
    rng, chances = np.random.default_rng(0), shares[:, digits()[1][:TRAIN]] + 1e-9
    return np.stack([rng.choice(TRAIN, (STEPS, BATCH), p=each / each.sum()) for each in chances], axis=1)


def shuffled(rows):
    return np.random.default_rng(0).permuted(rows.reshape(STEPS, -1), axis=1).reshape(rows.shape)


def classifier(tx):
    """A function from the batches' rows to the held-out accuracy, and whether the correction was on at the end."""
    rng, sizes, (images, labels) = np.random.default_rng(0), (64, 32, 16, 10), digits()
    params = [
        {"w": rng.normal(0, (2 / a) ** 0.5, (a, b)).astype("f4"), "b": np.zeros(b, "f4")}
        for a, b in zip(sizes, sizes[1:], strict=False)  # noqa: RUF007
    ]
    run = jax.jit(functools.partial(train, tx, params, cross_entropy))

    def score(rows):
        end, state = run((images[rows], labels[rows]))
        held_out = TRAIN + np.flatnonzero(np.isin(labels[TRAIN:], labels[rows]))
        right = logits(row(end), images[held_out]).argmax(-1) == labels[held_out]
        return 100 * float(right.mean()), bool(optax.tree.get(state, "correcting")[0])

    return score


def rate(peak):
    return optax.warmup_cosine_decay_schedule(0.0, peak, STEPS // 16, STEPS)


SHARES = {
    "one class each": np.eye(10)[[1, 3, 8, 9]],
    "Dirichlet(0.1)": np.random.default_rng(0).dirichlet([0.1] * WORKERS, 10).T,
    "Dirichlet(0.5)": np.random.default_rng(0).dirichlet([0.5] * WORKERS, 10).T,
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "points"),
    [
        (functools.partial(jg.shared_soap, rate(0.01)), 2),
        (functools.partial(jg.shared_rmsprop, rate(0.01)), 2),
        (functools.partial(jg.shared_soap, rate(0.02), fewer_bytes=1000), 5),
        (functools.partial(jg.muloco, rate(0.01)), 5),
        (functools.partial(jg.diloco, optax.adamw(rate(0.002)), 16), 5),
    ],
    ids=["shared_soap", "shared_rmsprop", "shared_soap_in_windows", "muloco", "diloco"],
)
def test_classes_split_among_the_workers_train_as_if_shuffled(make, points):
    score = classifier(make(axis_name=AXIS))
    for name, shares in SHARES.items():
        rows = split(shares)
        (apart, _), (mixed, corrected) = score(rows), score(shuffled(rows))
        assert mixed > 88, name
        assert apart > mixed - points, name
        assert not corrected, name


@pytest.mark.slow
def test_workers_with_other_inputs_targets_and_weights_find_the_weighted_optimum():
    rng, weights = np.random.default_rng(0), np.float32([4, 2, 1, 1])
    scales = np.exp(rng.normal(0, 0.7, (WORKERS, 16, 1))).astype("f4")
    targets = rng.normal(0, 0.2, (WORKERS, 16, 4)).astype("f4")
    x = rng.normal(size=(STEPS, WORKERS, 32, 16)).astype("f4") * scales.mT
    importance = weights[:, None, None] * scales.astype(float) ** 2
    best = (importance * targets).sum(0) / importance.sum(0)

    def excess(**given):
        tx = jg.shared_rmsprop(rate(0.02), axis_name=AXIS, weight_decay=0, **given)
        run = functools.partial(train, tx, jnp.zeros((16, 4)), lambda w, b: jnp.mean((b[0] @ w - b[1]) ** 2))
        end = np.asarray(jax.jit(run)((x, x @ targets), weights)[0][0])
        return np.sum(importance * (end - targets) ** 2) / np.sum(importance * (best - targets) ** 2) - 1

    assert excess() < 0.02
    assert excess(iid=True) > 0.1


@pytest.mark.slow
def test_the_correction_starts_adds_up_to_zero_survives_a_nan_and_stops():
    """With plain SGD the mean gradient is all that counts, so the model must move as it would without."""
    noise, offsets = heavy_tailed(0, 400, 3, 8, 8), 5 * heavy_tailed(1, 3, 8, 8)
    team = Team(jg.local_steps(optax.sgd(1.0), 1, axis_name=AXIS), np.zeros((8, 8), "f4"), 3)
    for grads in noise[:100] + offsets:
        team.train(grads)
    assert team.state.drift.correcting.all()
    np.testing.assert_allclose(team.params[0], -(noise[:100] + offsets).mean(1).sum(0), atol=0.01)
    wanted = offsets - offsets.mean(0)
    assert np.linalg.norm(team.state.drift.control - wanted) < 0.5 * np.linalg.norm(wanted)

    before = team.state
    assert np.isnan(team(np.nan * noise[0])).all()
    chex.assert_tree_all_finite(team.state.drift)

    team.state = before
    for grads in noise:
        team.train(grads)
    assert not team.state.drift.correcting.any()
    assert not team.state.drift.control.any()


def test_on_shuffled_data_the_result_is_that_without_the_correction():
    grads = 3 + heavy_tailed(0, 70, 4, 16, 8)
    ours, plain = (Team(jg.shared_rmsprop(0.1, axis_name=AXIS, iid=x), grads[0, 0], 4) for x in (False, True))
    np.testing.assert_allclose([ours(g) for g in grads], [plain(g) for g in grads], atol=1e-6)
