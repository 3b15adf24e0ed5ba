"""The transformations whose trajectories are recorded, built from public names alone."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

import jaxgrad as jg
from tests.released.own_codecs import Dithered, RowMeans, RunningScale

AXIS = "workers"


@dataclasses.dataclass(frozen=True)
class Case:
    """A transformation, and what it is given.

    Attributes:
        make: Builds it.
        workers: The length of the workers' axis. With 1 there is no such axis.
        large: Whether the tree has leaves too large for `shared_rmsprop`'s pool.
        named: Whether the tree is a kernel, a bias and an embedding, all in float32.
        steps: The number of calls.
        gradient_scale: Multiplies the gradients.
        weighted: Whether each call has a `weight`. One of them is 0.
        flush: Whether the last call has `flush=True`.
        nan: Whether the last worker's second gradient holds a NaN.
        tolerance: Relative to a leaf's largest value.
    """

    make: Callable[[], optax.GradientTransformation]
    workers: int = 4
    large: bool = False
    named: bool = False
    steps: int = 4
    gradient_scale: float = 1.0
    weighted: bool = False
    flush: bool = False
    nan: bool = False
    tolerance: float = 3e-5


alone = functools.partial(Case, workers=1)
feedback, codec = jg.error_feedback, jg.Compressor.from_codec
share = functools.partial(jg.share, axis_name=AXIS)
all_gather = functools.partial(share, method="all_gather")
all_to_all = functools.partial(share, method="all_to_all")
shared_rmsprop = functools.partial(jg.shared_rmsprop, axis_name=AXIS, weight_decay=0.1, mask=True, iid=True)
shared_soap = functools.partial(jg.shared_soap, axis_name=AXIS, weight_decay=0.1, mask=True)
muloco = functools.partial(jg.muloco, axis_name=AXIS, weight_decay=0.1, mask=True, iid=True)
# With a tiny `eps` every entry of the first update has one magnitude, and rounding alone would select.
recipe = functools.partial(shared_rmsprop, eps=4.0)
# `shared_soap` takes no `eps`, so its gradients are of the size of the root of its own.
soap_case = functools.partial(Case, named=True, gradient_scale=5e-9, tolerance=5e-4)


def soap_in_one_pool():
    """The release's `shared_soap(0.5)` by all-to-all, as the changelog's upgrade step spells it."""
    sparse = feedback(jg.best_of(64, sum_m=16, sum_gain=1.25, pool=65536))
    exchange = jg.share_updates(sparse, 0.5, axis_name=AXIS, mask=True)
    soap = jg.skip_zero_weight(jg.scale_by_soap())
    return jg.stack_small_leaves(
        optax.chain(jg.correct_drift(AXIS), soap, jg.scale_by_sqrt_workers(AXIS), exchange)
    )


def schedule(step):
    return 0.5 / (1 + step)


def mixed():
    compressors = {"top": feedback(jg.top_k(6)), "random": feedback(jg.random_k(9)), "dense": None}
    return jg.per_leaf(compressors, {"a": "top", "b": "random", "c": "top", "half": "dense", "z": "dense"})


def by_rank():
    return jg.per_leaf(
        {"matrix": jg.low_rank(1), "other": jg.quantize(4)},
        lambda tree: jax.tree.map(lambda x: "matrix" if x.ndim > 1 else "other", tree),
    )


def top_k_by_all_to_all():
    """What the release's `shared_rmsprop(bits=1)` sent above four workers, in a state with the same paths."""
    compressor = feedback(jg.top_k(density=0.022, sum_density=0.06, bits=1, pool=65536))
    own = optax.chain(jg.scale_by_rmsprop(0.999, 4.0, bias_correction=True), optax.scale(-0.5))
    return optax.chain(own, all_to_all(compressor), optax.add_decayed_weights(-0.05))


def adaptive(**kwargs):
    return jg.threshold(2.0, density=(0.05, 0.15), max_density=0.2, **kwargs)


ALONE = {
    "top_k": alone(lambda: jg.top_k(5)),
    "top_k_feedback_decay": alone(lambda: feedback(jg.top_k(density=0.2, bits=4), decay=0.8)),
    "top_k_blocks_feedback": alone(lambda: feedback(jg.top_k(2, bits=1, block_size=10))),
    "top_k_pooled_feedback": alone(lambda: feedback(jg.top_k(density=0.1, pool=48))),
    "random_k_unbiased": alone(lambda: jg.random_k(5, unbiased=True, seed=7)),
    "quantize": alone(lambda: jg.quantize(3, block_size=20)),
    "quantize_stochastic_feedback": alone(lambda: feedback(jg.quantize(4, stochastic=True, seed=5))),
    "threshold_map": alone(lambda: jg.threshold(0.7, max_density=1.0)),
    "threshold_clip_feedback": alone(lambda: feedback(adaptive(tau_decay=0.8), clip=0.75, clip_every=2)),
    "low_rank": alone(lambda: jg.low_rank(2, seed=3)),
    "cast_e5m2": alone(lambda: jg.cast(jnp.float8_e5m2)),
    "per_leaf_feedback": alone(lambda: feedback(by_rank())),
    "codec_with_state": alone(lambda: codec(RunningScale())),
}
SHARED = {
    "dense_sum_weighted": Case(lambda: share(reduce="sum"), weighted=True),
    "psum_random_k": Case(lambda: share(feedback(jg.random_k(density=0.3)), method="psum")),
    "psum_low_rank_weighted": Case(lambda: share(feedback(jg.low_rank(2))), weighted=True),
    "psum_additive_codec": Case(lambda: share(feedback(codec(RowMeans())), method="psum")),
    "gather_top_k_sum": Case(lambda: share(jg.top_k(density=0.25, block_size=16), reduce="sum")),
    "gather_top_k_weighted": Case(lambda: all_gather(feedback(jg.top_k(6, bits=3))), 3, weighted=True),
    "gather_top_k_nan": Case(lambda: share(feedback(jg.top_k(6))), nan=True),
    "gather_quantize_stochastic": Case(lambda: share(jg.quantize(2, block_size=16, stochastic=True))),
    "gather_threshold": Case(lambda: share(feedback(jg.threshold(1.5)))),
    "gather_low_rank": Case(lambda: all_gather(feedback(jg.low_rank(1))), 2),
    "gather_cast_e4m3": Case(lambda: share(feedback(jg.cast(jnp.float8_e4m3fn))), 2),
    "gather_codec_with_key": Case(lambda: share(feedback(codec(Dithered()))), 2),
    "auto_per_leaf": Case(lambda: share(mixed())),
    "all_to_all_top_k": Case(lambda: all_to_all(feedback(jg.top_k(7))), 5),
    "all_to_all_top_k_pooled_sum_weighted": Case(
        lambda: all_to_all(feedback(jg.top_k(density=0.1, sum_density=0.25, bits=1, pool=48)), reduce="sum"),
        weighted=True,
    ),
    "all_to_all_quantize_1_bit": Case(lambda: all_to_all(feedback(jg.quantize(1, block_size=8)))),
    "all_to_all_quantize_stochastic": Case(lambda: all_to_all(jg.quantize(4, stochastic=True))),
    "all_to_all_threshold_clip": Case(lambda: all_to_all(feedback(adaptive(), clip=2.0))),
    "all_to_all_codec_with_state": Case(lambda: all_to_all(feedback(codec(RunningScale()))), 3),
    "all_to_all_codec_with_key": Case(lambda: all_to_all(codec(Dithered())), 2),
}
OPTIMIZERS = {
    "scale_by_rmsprop": alone(
        lambda: jg.scale_by_rmsprop(0.8, 1e-2, initial_scale=0.5, eps_in_sqrt=False, bias_correction=True)
    ),
    "rmsprop": alone(lambda: jg.rmsprop(0.1, weight_decay=0.1)),
    "rmsprop_centered_nesterov": alone(
        lambda: jg.rmsprop(
            schedule,
            centered=True,
            momentum=0.9,
            nesterov=True,
            weight_decay=0.1,
            decoupled_weight_decay=True,
        )
    ),
    "accumulate": Case(lambda: jg.accumulate(share(feedback(jg.top_k(6))), 3), 2, weighted=True, flush=True),
    "local_steps": Case(
        lambda: jg.local_steps(jg.rmsprop(0.1), 3, axis_name=AXIS, average_state=True), 2, weighted=True
    ),
    "diloco": Case(
        lambda: jg.diloco(optax.sgd(0.5), 3, axis_name=AXIS, compressor=feedback(jg.quantize(4))),
        2,
        flush=True,
    ),
    "muloco": Case(lambda: muloco(0.5, every=2), 2, tolerance=2e-4),
    "skip_nonfinite": Case(
        lambda: jg.skip_nonfinite(optax.chain(share(), jg.rmsprop(0.1)), axis_name=AXIS), 2, nan=True
    ),
    "masked_momentum": Case(lambda: jg.share_masked_momentum(feedback(jg.top_k(4)), axis_name=AXIS), 2),
    "adam_momentum": Case(lambda: jg.share_adam_momentum(feedback(jg.quantize(1)), 2, axis_name=AXIS), 2),
}
RECIPES = {
    "shared_rmsprop_density_4": Case(lambda: recipe(0.5, density=0.2)),
    "shared_rmsprop_density_6": Case(lambda: recipe(schedule, density=0.2), 6, weighted=True),
    "shared_rmsprop_exact_4": Case(lambda: recipe(0.5, bits=None)),
    "shared_rmsprop_exact_6": Case(lambda: recipe(0.5, bits=None, weight_decay=0), 6),
    "shared_rmsprop_4_bits_centered": Case(lambda: recipe(0.5, bits=4, decay=0.9, centered=True), 2),
    "shared_rmsprop_dense": Case(lambda: shared_rmsprop(0.5, density=1.0, bits=None), 2),
}
LARGE = {
    "large_shared_rmsprop_1_bit_4": Case(lambda: recipe(0.5, density=0.0175), large=True),
    "large_shared_rmsprop_1_bit_6": Case(top_k_by_all_to_all, 6, large=True),
    "large_top_k": alone(lambda: feedback(jg.top_k(density=0.01)), large=True),
    "large_top_k_blocks": Case(lambda: share(feedback(jg.top_k(4, block_size=1000))), 2, large=True),
    "large_random_k": Case(lambda: share(feedback(jg.random_k(density=0.01))), 2, large=True),
    "large_threshold": Case(lambda: share(feedback(jg.threshold(6.0, density=0.005))), 2, large=True),
    "large_low_rank": alone(lambda: feedback(jg.low_rank(2)), large=True, tolerance=2e-4),
    # Among so many entries a few always lie near a tie. Other random numbers would move the digest by a third.
    "large_quantize": Case(lambda: share(jg.quantize(3, stochastic=True)), 2, large=True, tolerance=1e-2),
}
BEST_OF = {
    "best_of_feedback": alone(lambda: feedback(jg.best_of(4))),
    "all_to_all_best_of_pooled_weighted": Case(
        lambda: all_to_all(feedback(jg.best_of(8, sum_m=4, sum_gain=1.25, pool=48))), 3, weighted=True
    ),
    "large_gather_best_of": Case(lambda: share(feedback(jg.best_of(64))), 2, large=True, tolerance=1e-2),
}
SOAP = {
    "shared_soap_all_gather": soap_case(lambda: shared_soap(schedule)),
    "shared_soap_all_to_all_weighted": soap_case(soap_in_one_pool, 6, weighted=True),
    "shared_soap_delay": soap_case(lambda: shared_soap(0.5, delay=1), 2, steps=5),
    "shared_soap_windows": soap_case(lambda: shared_soap(0.05, fewer_bytes=1000), 5, steps=35, flush=True),
}
DELAYED = {
    "share_delay": Case(lambda: share(feedback(jg.top_k(6)), delay=1), 2, weighted=True, flush=True),
    "shared_rmsprop_delay": Case(lambda: recipe(schedule, delay=1), 2, named=True),
    "local_steps_delay": Case(
        lambda: jg.local_steps(optax.sgd(0.5), 3, axis_name=AXIS, delay=2), 2, steps=7, weighted=True
    ),
}
FRAGMENTS = {
    "diloco_fragments_delay": Case(
        lambda: jg.diloco(
            optax.sgd(0.5), 4, axis_name=AXIS, compressor=feedback(jg.quantize(4)), fragments=2, delay=1
        ),
        2,
        named=True,
        steps=7,
        flush=True,
    ),
    "muloco_fragments": Case(lambda: muloco(0.5, every=2, fragments=2), 2, named=True, tolerance=2e-4),
}
CASES = ALONE | SHARED | OPTIMIZERS | RECIPES | LARGE | BEST_OF | SOAP | DELAYED | FRAGMENTS
