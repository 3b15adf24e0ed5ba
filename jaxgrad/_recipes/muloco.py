"""MuLoCo: DiLoCo with Muon, at one bit an entry."""

from collections.abc import Hashable

import optax
from jax.typing import ArrayLike

from jaxgrad import _checks
from jaxgrad._compress.error_feedback import error_feedback
from jaxgrad._compress.schemes.quantize import quantize
from jaxgrad._optimizers.rmsprop import in_wide_dtype
from jaxgrad._recipes.diloco import diloco

# One bit in place of 32, once in 32 steps, with scales rare enough to stay over 1,000×.
MULOCO_EVERY, MULOCO_BLOCK = 32, 4096


def muon(learning_rate: optax.ScalarOrSchedule, weight_decay: ArrayLike) -> optax.GradientTransformation:
    """Muon for matrices and Adam for the other leaves, scaled so that one rate suits both."""
    rate = learning_rate if callable(learning_rate) else _checks.number("learning_rate", learning_rate, 0)
    decay = _checks.number("weight_decay", weight_decay, 0)
    return optax.contrib.muon(rate, ns_steps=3, beta=0.9, weight_decay=decay, consistent_rms=0.2)


def muloco(
    learning_rate: optax.ScalarOrSchedule,
    *,
    axis_name: Hashable,
    every: int = MULOCO_EVERY,
    weight_decay: ArrayLike = 0.1,
) -> optax.GradientTransformationExtraArgs:
    """The recipe for 1,000× fewer bytes: `diloco` with Muon on each worker, and one bit for each entry's move.

    Muon takes the leaves with two axes, and Adam the rest. The workers' parameters differ within a window, so
    end with `flush=True`, as for `local_steps`.

    To give Muon other leaves, such as a convolution's, write the recipe out with optax's
    `muon_weight_dimension_numbers`. The idea is the paper's; the single bit and the other settings are not.

    Args:
        learning_rate: A number or a schedule, which counts steps.
        axis_name: The workers' axis.
        every: The steps in a window.
        weight_decay: Decoupled, as in AdamW, and only for the leaves with two axes.

    Returns:
        `diloco` around `optax.contrib.muon(learning_rate, ns_steps=3, beta=0.9, weight_decay=weight_decay,
        consistent_rms=0.2)`, with an outer rate of 1 and momentum of 0.6. It sends
        `error_feedback(quantize(1, block_size=4096), decay=0.9)` by `"all_to_all"`.

    Reference: Thérien et al. 2025, arXiv:2505.23725.
    """
    return diloco(
        in_wide_dtype(optax.with_extra_args_support(muon(learning_rate, weight_decay))),
        every,
        axis_name=axis_name,
        outer_learning_rate=1.0,
        outer_momentum=0.6,
        compressor=error_feedback(quantize(1, block_size=MULOCO_BLOCK), decay=0.9),
        method="all_to_all",
    )
