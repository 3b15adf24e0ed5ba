"""Whatever arguments a constructor accepts, and however awkward the gradients, updates stay finite and of a sane size.

JAXGRAD_DRAWS=start:stop runs other seeds.
"""

import os

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxgrad as jg
from tests.workers import AXIS, heavy_tailed, to_numpy

STEPS = 48
GROWTH = 2 * STEPS**2  # Momentum adds up the steps, and a residual adds up those sums.
SHAPES = {"matrix": (12, 10), "scalar": ()}
DECAYS = (0.0, 1e-6, 0.5, 0.9, 0.999, 1 - 1e-9)
EPS = (0.0, 1e-45, 1e-30, 1e-8, 1.0, 1e30)
RATES = (0.0, 1e-9, 1e-2, 1.0)
DENSITIES = (1e-9, 0.01, 0.3, 1.0)
SIZES = (1, 2, 3, 16, 1000, 10**6)
SWITCH = (False, True)
METHODS = ("auto", "auto", "psum", "all_gather", "all_to_all")


class Draw:
    """Chooses arguments, and remembers them for the message of a failure."""

    def __init__(self, seed):
        self.rng, self.calls, self.seen = np.random.default_rng(seed), [], {}

    def one(self, options):
        return options[self.rng.integers(len(options))]

    def __call__(self, make, *given, **options):
        chosen = {name: self.one(x) if type(x) is tuple else x for name, x in options.items()}
        self.calls.append((make.__name__, chosen))
        self.seen |= chosen
        return make(*given, **chosen)


def amount(draw):
    return draw.one([{"k": SIZES}, {"density": DENSITIES}])


SCHEMES = [
    lambda draw: draw(jg.best_of, m=SIZES, pool=(None, *SIZES), sum_m=(None, *SIZES), sum_gain=(1.0, 1.5)),
    lambda draw: draw(jg.best_of, m=(2, 7, 8), pool=(None, *SIZES), sum_m=(None, *SIZES), half_bytes=True),
    lambda draw: draw(
        jg.top_k,
        **amount(draw),
        bits=(None, 1, 2, 16),
        block_size=(None, *SIZES),
        pool=(None, *SIZES),
        sum_density=(None, *DENSITIES),
    ),
    lambda draw: draw(jg.random_k, **amount(draw), unbiased=SWITCH, seed=(0, 2**32 - 1)),
    lambda draw: draw(jg.quantize, bits=(1, 2, 3, 16), block_size=SIZES, stochastic=SWITCH),
    lambda draw: draw(
        jg.threshold,
        tau=(1e-30, 1e-3, 1.0, 1e36),
        density=(None, *DENSITIES),
        max_density=DENSITIES,
        tau_decay=(0.5, 0.97, 1 - 1e-9),
    ),
    lambda draw: draw(jg.low_rank, rank=SIZES),
    lambda draw: draw(jg.cast, dtype=("bfloat16", "float16", "float8_e4m3fn", "float8_e5m2")),
]


def compressor(draw):
    scheme = draw.one(SCHEMES)(draw)
    if draw.one([True, False, False]):
        return scheme
    return draw(jg.error_feedback, scheme, decay=(0.0, 0.9, 1.0), clip=(None, None, None, 1e-9, 5.0))


def shared(draw, make, *given, **options):
    return draw(make, *given, axis_name=AXIS, **options)


def windows(draw, make, *given, **options):
    return shared(draw, make, *given, every=(1, 2, 3), fragments=(1, 1, 2), delay=(0, 0, 1), **options)


# These pass the gradient's size on.
LINEAR = {
    "compressor": compressor,
    "share": lambda draw: shared(
        draw, jg.share, compressor(draw), reduce=("mean", "sum"), method=METHODS, delay=(0, 1)
    ),
    "accumulate": lambda draw: draw(jg.accumulate, shared(draw, jg.share), every=(1, 2, 8)),
    "masked_momentum": lambda draw: shared(
        draw, jg.share_masked_momentum, compressor(draw), momentum=DECAYS, method=METHODS
    ),
    "diloco": lambda draw: windows(
        draw,
        jg.diloco,
        optax.sgd(0.1),
        outer_learning_rate=RATES,
        outer_momentum=DECAYS,
        compressor=compressor(draw),
        method=METHODS,
    ),
}
# These take steps of about the rate, whatever the gradient's size.
NORMALIZED = {
    "rmsprop": lambda draw: draw(
        jg.rmsprop,
        learning_rate=RATES,
        decay=DECAYS,
        eps=EPS,
        initial_scale=(0.0, 1.0, 1e30),
        eps_in_sqrt=SWITCH,
        centered=SWITCH,
        momentum=(None, *DECAYS),
        nesterov=SWITCH,
        bias_correction=SWITCH,
        weight_decay=(0.0, 0.1),
        decoupled_weight_decay=SWITCH,
    ),
    "scale_by_soap": lambda draw: draw(
        jg.scale_by_soap,
        decay=DECAYS,
        eps=EPS,
        gram_decay=DECAYS,
        momentum=(None, *DECAYS),
        block_size=SIZES,
    ),
    "adam_momentum": lambda draw: shared(
        draw, jg.share_adam_momentum, compressor(draw), warm_up=(1, 3, 100), b1=DECAYS, b2=DECAYS, eps=EPS
    ),
    "shared_rmsprop": lambda draw: shared(
        draw,
        jg.shared_rmsprop,
        learning_rate=RATES,
        **draw.one([{}, {"density": DENSITIES, "bits": (None, 1, 4)}]),
        decay=DECAYS,
        eps=EPS,
        centered=SWITCH,
        weight_decay=(None, 0.0, 1.0),
        method=METHODS,
        delay=(0, 1),
    ),
    "shared_soap": lambda draw: shared(
        draw,
        jg.shared_soap,
        learning_rate=RATES,
        fewer_bytes=(100, 101, 1e9),
        weight_decay=(None, 0.0, 1.0),
        block_size=SIZES,
        method=METHODS,
        delay=(0, 1),
    ),
    "muloco": lambda draw: windows(draw, jg.muloco, learning_rate=RATES, weight_decay=(0.0, 1.0)),
}
KINDS = LINEAR | NORMALIZED


def gradients(seed, workers, dtype, room):
    """For each kind of run, arrays of `(workers, STEPS, *shape)`, at least `room` times below the dtype's largest."""
    info = jnp.finfo(dtype)
    noise = {name: heavy_tailed(seed, workers, STEPS, *shape).clip(-8, 8) for name, shape in SHAPES.items()}
    huge = min(float(info.max) / 8 / room, 1e30)
    sizes = {
        "ordinary": 1,
        "zero": 0,
        "tiny": max(float(info.tiny), 1e-25),
        "small": 1e-19,
        "large": min(huge, 1e19),
        "huge": huge,
        "zero and then not": np.repeat([0, 1], STEPS // 2),
        "fading": 1e-3 ** np.arange(STEPS),
        "one spike": np.where(np.arange(STEPS) == 2, huge, 1),
    }
    runs = {
        run: {name: (x.T * np.reshape(size, (-1, 1))).T for name, x in noise.items()}
        for run, size in sizes.items()
    }
    runs["constant"] = jax.tree.map(np.ones_like, noise)
    return {run: jax.tree.map(lambda x: x.astype(dtype), tree) for run, tree in runs.items()}


def accepted(seed):
    """The first transformation of this seed's kind whose constructor takes what was drawn."""
    kind = list(KINDS)[seed % len(KINDS)]
    for attempt in range(100):
        draw = Draw([seed, attempt])
        try:
            return kind, draw, KINDS[kind](draw)
        except ValueError:
            continue
    pytest.fail(f"{kind} refuses every draw")


def sane_size(kind, chosen, largest_gradient):
    if kind in LINEAR:
        return GROWTH * largest_gradient
    if kind != "rmsprop":
        return 1e3 * chosen.get("learning_rate", 1)
    # It follows optax's, whose steps are long before the statistic has grown, and if centered on a steady gradient.
    longest = 1 / np.sqrt(1 - chosen["decay"]) + 1e6 * chosen["centered"]
    return 2 * STEPS * longest * chosen["learning_rate"]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(*map(int, os.environ.get("JAXGRAD_DRAWS", "0:11").split(":"))))
def test_updates_stay_finite_and_of_a_sane_size(seed):
    kind, draw, tx = accepted(seed)
    workers, dtype = draw.one([1, 2, 5]), draw.one([jnp.float32, jnp.float32, jnp.bfloat16, jnp.float16])
    params = {name: jnp.full(shape, 0.5, jnp.float32) for name, shape in SHAPES.items()}

    def step(carry, grads):
        updates, state = tx.update(grads, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), updates

    run = jax.jit(jax.vmap(lambda g: jax.lax.scan(step, (params, tx.init(params)), g), axis_name=AXIS))
    faults = []
    for name, grads in gradients(seed, workers, dtype, GROWTH if kind in LINEAR else 2).items():
        (_, state), updates = to_numpy(run(grads))
        largest, given = (
            np.max([np.abs(np.float64(x)).max() for x in tree.values()]) for tree in (updates, grads)
        )
        if not largest <= sane_size(kind, draw.seen, given):
            faults.append(f"{name}: an update of {largest:.2g}")
        elif not all(np.isfinite(x).all() for x in jax.tree.leaves(state)):
            faults.append(f"{name}: a state that is not finite")
    assert not faults, f"{workers} workers, {dtype.__name__}, {draw.calls}"
