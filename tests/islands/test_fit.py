import itertools
import signal

import chex
import jax
import numpy as np
import optax
import pytest
import safetensors.numpy

import jaxgrad as jg
from tests.islands.members import COMPRESSOR, SGD, TARGET, distance, first_params


def loss_fn(params, batch, key):
    return sum(((params[name] - batch.mean() * x) ** 2).sum() / 2 for name, x in TARGET.items())


class Terminate(jg.Listener):
    def on_step(self, report):
        if report.step == 10:
            signal.raise_signal(signal.SIGTERM)


@pytest.mark.slow
def test_fit_leaves_on_sigterm_and_the_next_ends_the_run(join, tmp_path):
    mesh = jax.make_mesh((2, 2), ("workers", "fsdp"), devices=jax.devices()[:4])
    init, step = jg.data_parallel(
        loss_fn, optax.chain(jg.share(axis_name="workers"), SGD), mesh, shard_params=True
    )

    def fit(seed, **options):
        island = jg.Island(tmp_path, compressor=COMPRESSOR, fewer_bytes=0)
        state = init(first_params(seed), key=jax.random.key(0))
        batches = lambda _: itertools.repeat(np.ones(4, np.float32), island.seed)  # noqa: E731
        return jg.fit(step, state, batches, steps=120, progress=False, island=island, **options)

    with pytest.raises(SystemExit, match="143"):
        fit(0, listeners=[Terminate()])
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    model, steps = jg.read_model(tmp_path)
    assert steps == 10
    assert distance(model) == pytest.approx(0.95**10 * distance(first_params()), rel=0.1)

    plain = join()  # With no axis of workers.
    plain.train(10).finish()
    state = fit(1)
    assert int(state.step) == 100 and distance(jg.unreplicate(state.params)) < 0.02
    assert not np.array_equal(jg.unreplicate(state.key), jax.random.key_data(jax.random.key(0)))
    exported = safetensors.numpy.load_file(jg.export(tmp_path, tmp_path / "model.safetensors"))
    chex.assert_trees_all_equal(exported, jax.device_get(jg.unreplicate(state.params)))
