"""Members whose data differs find the optimum of all of it."""

import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxgrad as jg

# Each member pulls towards its own target, and the second ten times as hard.
TARGETS, STIFFNESS = np.random.default_rng(0).normal(size=(2, 8, 8)).astype("f4"), (1.0, 10.0)
BEST = np.average(TARGETS, axis=0, weights=STIFFNESS)
STEPS = 2400


@pytest.mark.slow
@pytest.mark.parametrize(("iid", "least", "most"), [(False, 0, 0.1), (True, 0.25, 1)])
def test_two_members_meet_where_their_gradients_cancel(tmp_path, iid, least, most):
    tx, rng = (
        jg.outbox(optax.scale_by_rms(0.99), optax.cosine_decay_schedule(0.02, STEPS), iid=iid),
        np.random.default_rng(1),
    )

    @jax.jit
    def step(params, state, target, stiffness):
        updates, state = tx.update(stiffness * (params - target), state, params)
        return params + updates, state

    options = {"compressor": jg.best_of(4), "fewer_bytes": 0}
    with jg.Island(tmp_path, **options) as first, jg.Island(tmp_path, **options) as second:
        islands = first, second
        held = [island.join(jnp.zeros((8, 8)), tx.init(jnp.zeros((8, 8)))) for island in islands]
        for _ in range(STEPS // 2):
            for i, island in enumerate(islands):
                target = TARGETS[i] + 0.3 * rng.normal(size=(8, 8)).astype("f4")
                held[i] = island.exchange(*step(*held[i], target, STIFFNESS[i]))
            time.sleep(0.001)
    model, _ = jg.read_model(tmp_path)
    error = np.linalg.norm(model["params"] - BEST) / np.linalg.norm(TARGETS[0] - TARGETS[1])
    assert least < error < most
    np.testing.assert_allclose(model["params"], held[0][0], atol=0.05)
    if not iid:  # Alone, the old control variate would cancel against nobody's.
        assert held[0][1].control_rate > 0
        with jg.Island(tmp_path, **options) as again:
            assert again.join(*held[0])[1].control_rate == 0
