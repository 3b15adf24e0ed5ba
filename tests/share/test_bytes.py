"""The bytes in compiled programs, against the formats in docs/wire-formats.md."""

import math
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxgrad as jg
from examples.own_codec import ScaledSign
from jaxgrad._measure.payloads import plans
from tests.workers import AXIS, Team, heavy_tailed, on_workers, stacked

LEAF = jax.ShapeDtypeStruct((1000, 1000), jnp.float32)
N = 1_000_000


def traffic_of(tx, params, workers=4):
    args = jax.eval_shape(lambda p: stacked((p, tx.init(p), p), workers), params)
    return jg.traffic(on_workers(tx.update, workers), *args)


def planned(tx, params, workers=4):
    return sum(plans(tx, params, lambda origin: origin.plan(workers).bytes_per_worker()))


def index_bits(k):
    return k * (2 + math.log2(N / k))


GATHERED, SUMMED = 3, 2 * 3 / 4  # The payloads that one of four workers sends.
FORMATS = {
    "dense": (None, SUMMED, 32 * N),
    "best_of": (jg.best_of(50), GATHERED, 8 * N / 50),
    "best_of_half_bytes": (jg.best_of(8, half_bytes=True), GATHERED, 4 * N / 8),
    "top_k": (jg.top_k(density=0.01), GATHERED, index_bits(10_000) + 32 * 10_000),
    "top_k_signs": (jg.top_k(density=0.015, bits=1), GATHERED, index_bits(15_000) + 15_000),
    "random_k": (jg.random_k(density=0.01), SUMMED, 32 * 10_000),
    **{f"quantize_{b}": (jg.quantize(b), GATHERED, b * N + 32 * N / 256) for b in (1, 3, 8, 13)},
    "threshold_indices": (jg.threshold(1.0), GATHERED, index_bits(N / 16) + N / 16),
    "threshold_map": (jg.threshold(1.0, max_density=1), GATHERED, 2 * N),
    "low_rank": (jg.low_rank(4), SUMMED, 32 * 4 * 2000),
    "bfloat16": (jg.cast(jnp.bfloat16), GATHERED, 16 * N),
    "float16": (jg.cast(jnp.float16), GATHERED, 16 * N),
    "float8": (jg.cast(jnp.float8_e4m3fn), GATHERED, 8 * N),
    "booleans": (jg.Compressor.from_codec(ScaledSign()), GATHERED, N),
}


@pytest.mark.parametrize("name", FORMATS)
def test_collectives_carry_the_documented_format(name):
    compressor, copies, bits = FORMATS[name]
    sent = traffic_of(jg.share(compressor, axis_name=AXIS), LEAF).bytes_per_worker
    assert sent == pytest.approx(copies * bits / 8, rel=0.02)
    assert sent == pytest.approx(planned(jg.share(compressor, axis_name=AXIS), LEAF), rel=0.002)


def test_signs_at_one_and_a_half_percent_take_under_ten_bits_each():
    tx = optax.chain(optax.adam(0.1), jg.share(jg.top_k(density=0.015, bits=1), axis_name=AXIS))
    ((path, entries, size, _),) = jg.payloads(tx, {"w": LEAF}).leaves
    assert (path, entries) == ("['w']", N)
    assert 9 <= 8 * size / 15_000 <= 10


@pytest.mark.slow
@pytest.mark.parametrize("method", ["all_gather", "all_to_all"])
def test_a_pool_costs_what_one_leaf_of_its_size_does(method):
    pooled = jg.error_feedback(jg.top_k(density=0.02, bits=1, pool=1000))
    tx = jg.share(pooled, axis_name=AXIS, method=method)
    params = [jnp.zeros(size) for size in (1000, 5000, *[100] * 90)]
    joined = [jnp.zeros(10_000), jnp.zeros(5000)]
    sent = traffic_of(tx, params).bytes_per_worker
    assert sent == traffic_of(tx, joined).bytes_per_worker
    assert sent == pytest.approx(planned(tx, params), rel=0.1)
    rows, whole = (jg.payloads(tx, tree).leaves for tree in (params, joined))
    assert [row.entries for row in rows] == [x.size for x in params]
    assert [row.payload_bytes for row in rows[:2]] == [whole[0].payload_bytes / 10, whole[1].payload_bytes]


def test_the_sum_has_a_density_of_its_own():
    compressor = jg.error_feedback(jg.top_k(density=0.01, sum_density=0.025))
    tx = jg.share(compressor, axis_name=AXIS, method="all_to_all")
    grads = heavy_tailed(0, 4, 4000)
    assert np.count_nonzero(Team(tx, grads[0], 4)(grads), axis=1).tolist() == [100] * 4
    sent = traffic_of(tx, LEAF).bytes_per_worker
    bits = sum(index_bits(k) + 32 * k for k in (10_000, 25_000))
    assert sent == pytest.approx(3 / 4 * bits / 8, rel=0.02)
    assert sent == pytest.approx(planned(tx, LEAF), rel=0.002)


def test_auto_sums_the_decoded_leaf_once_gathering_would_send_more():
    compressor, grads = jg.error_feedback(jg.quantize(12)), heavy_tailed(0, 6, 300, 300)
    auto, gather = (jg.share(compressor, axis_name=AXIS, method=method) for method in ("auto", "all_gather"))
    sent = {n: [traffic_of(tx, LEAF, n).bytes_per_worker for tx in (auto, gather)] for n in (5, 6)}
    assert sent[5][0] == sent[5][1]
    assert sent[6][0] == pytest.approx(2 * 5 / 6 * 4 * N, rel=1e-3) == planned(auto, LEAF, 6)
    assert sent[6][0] < sent[6][1]
    first, second = (Team(tx, grads[0], 6) for tx in (auto, gather))
    np.testing.assert_allclose(first(grads), second(grads), atol=1e-5)
    np.testing.assert_allclose(first.state.residual, second.state.residual, atol=1e-5)


def test_the_decoded_sum_does_not_overflow_where_the_mean_would_not():
    grads = np.zeros((4, 66_000), jnp.bfloat16)
    grads[:, 0] = 2.0**127
    team = Team(jg.share(jg.error_feedback(jg.cast("bfloat16")), axis_name=AXIS), grads[0], 4)
    np.testing.assert_array_equal(team(grads), grads)
    assert not team.state.residual.any()


def test_the_decoded_sum_takes_a_codec_that_decodes_to_integers():
    class Signs(jg.Codec):
        def encode(self, x, state, leaf):
            return jnp.sign(x).astype(jnp.int8), state

        def decode(self, payload, leaf):
            return payload

    grads, tx = heavy_tailed(0, 8, 70_000), jg.share(jg.Compressor.from_codec(Signs()), axis_name=AXIS)
    np.testing.assert_array_equal(Team(tx, grads[0], 8)(grads)[0], np.sign(grads).mean(axis=0))


MIXED = jg.per_leaf({1: None, 2: jg.top_k(2)}, lambda tree: jax.tree.map(lambda x: x.ndim, tree))


@pytest.mark.parametrize(
    ("compressor", "method", "count"),
    [
        (None, "auto", 1),
        (jg.top_k(2), "auto", 1),
        (jg.low_rank(1), "auto", 2),
        (jg.error_feedback(jg.top_k(2)), "all_to_all", 2),
        (MIXED, "auto", 2),
        (MIXED, "all_gather", 1),
    ],
)
def test_collectives_do_not_grow_with_the_leaves(compressor, method, count):
    params = [jnp.zeros(shape) for shape in [(8, 8), (8,), (8, 5), (5,)] * 3]
    tx = jg.share(compressor, axis_name=AXIS, method=method)
    assert len(traffic_of(tx, params).collectives) == count


@pytest.mark.slow
def test_all_to_all_stays_flat_from_4_to_64_workers():
    program = """
import jax
jax.config.update("jax_num_cpu_devices", 64)
from tests.share.test_bytes import *
for compressor in (jg.top_k(density=0.015, bits=1), jg.quantize(4)):
    tx = jg.share(jg.error_feedback(compressor), axis_name=AXIS, method="all_to_all")
    print(traffic_of(tx, LEAF, 64).bytes_per_worker / traffic_of(tx, LEAF, 4).bytes_per_worker)
"""
    printed = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    ).stdout
    assert [1 < float(ratio) <= 1.5 for ratio in printed.split()] == [True, True]


@pytest.mark.parametrize("workers", [2, 4, 5, 8])
def test_shared_rmsprop_sends_100_times_fewer_bytes(workers):
    sent = traffic_of(jg.shared_rmsprop(0.1, axis_name=AXIS), LEAF, workers).bytes_per_worker
    assert 100 * sent <= 2 * (workers - 1) / workers * 4 * N
