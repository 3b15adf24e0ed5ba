"""The recommended recipe."""

import functools
import math
from collections.abc import Hashable
from typing import Any

import optax
from jax.typing import ArrayLike

from jaxgrad import _checks
from jaxgrad._codecs.best_of import best_of
from jaxgrad._codecs.compressor import Compressor
from jaxgrad._codecs.error_feedback import error_feedback
from jaxgrad._codecs.per_leaf import per_leaf
from jaxgrad._optimizers.matrices import embedding_mask
from jaxgrad._optimizers.rmsprop import in_wide_dtype, scale_by_learning_rate
from jaxgrad._optimizers.soap import BLOCK_SIZE, scale_by_soap
from jaxgrad._optimizers.weight_decay import add_weight_decay
from jaxgrad._recipes.one_bit import FEWER_BYTES_A_STEP, one_bit
from jaxgrad._transforms.drift import correct_drift
from jaxgrad._transforms.local_steps import local_steps
from jaxgrad._transforms.per_worker import scale_by_sqrt_workers, skip_zero_weight
from jaxgrad._transforms.share_updates import share_updates
from jaxgrad._transforms.stack_small_leaves import SMALL, stack_small_leaves

_ON_EVERY_STEP: Any = _checks.Default(100)
# Within a window, a worker takes this part of its own steps. They are mostly noise, which only the mean takes out.
_OWN_PART = 0.25


def window_for(fewer_bytes: float) -> int:
    """The steps between two exchanges."""
    return 1 if fewer_bytes == _ON_EVERY_STEP else math.ceil(fewer_bytes / FEWER_BYTES_A_STEP)


def _compressor(matrices: Any, method: str) -> Compressor:
    if method != "all_to_all":
        return error_feedback(best_of(64, pool=SMALL))
    # A steady entry of the sum wins its group on most steps, and the more so the more workers there are. So the sum
    # has small groups. Their one magnitude does not suit both a matrix and an embedding, whose rows move in bursts.
    pools = {
        is_embedding: best_of(64, sum_m=8, sum_gain=1.2, half_bytes=True, pool=SMALL)
        for is_embedding in (False, True)
    }
    return error_feedback(per_leaf(pools, functools.partial(embedding_mask, matrices=matrices)))


def shared_soap(
    learning_rate: optax.ScalarOrSchedule,
    *,
    axis_name: Hashable,
    fewer_bytes: float = _ON_EVERY_STEP,
    weight_decay: ArrayLike | None = None,
    mask: Any = None,
    matrices: Any = "auto",
    block_size: int = BLOCK_SIZE,
    method: str = "auto",
    delay: int = _checks.ZERO,
    iid: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """The recommended recipe: each worker runs SOAP, and they share the largest entries of its update.

    Each worker has its own bases, and rotates its update back before the feedback, so nothing of SOAP travels. There
    is no momentum, because the residual already acts as one. Start from twice the learning rate that suits AdamW.

    It sends `best_of(64, pool=65536)` with error feedback. By all-to-all that has `sum_m=8, sum_gain=1.2,
    half_bytes=True`, and small embeddings have a pool of their own.

    Above 100 `fewer_bytes`, the workers take local steps, and send one bit for each entry's delta once in about
    `fewer_bytes / 32` steps. Their parameters then differ within a window, so end with `flush=True`, as for
    `local_steps`.

    Args:
        learning_rate: A number or a schedule.
        axis_name: The workers' axis.
        fewer_bytes: About how many times fewer than a dense float32 all-reduce sends, from 100.
        weight_decay: As for `share_updates`: decoupled, and by default 0.1.
        mask: As for `share_updates`. By default biases and gains do not decay.
        matrices: How to read each leaf, as for `scale_by_soap`.
        block_size: As for `scale_by_soap`.
        method: As for `share_updates`. With local steps `"auto"` is `"all_to_all"`.
        delay: As for `share_updates` or, with local steps, as for `local_steps`.
        iid: As for `correct_drift`.

    Returns:
        [A chain](sharing.md#recipes-are-chains) of `correct_drift`, `scale_by_soap`, `scale_by_sqrt_workers` and
        `share_updates`. With local steps it is `local_steps` around a quarter of SOAP's step, which the anchor takes in
        full.
    """
    soap = scale_by_soap(block_size=block_size, matrices=matrices)
    every = window_for(_checks.static_number("fewer_bytes", fewer_bytes, _ON_EVERY_STEP))
    if every > 1:
        own_step = optax.chain(
            soap,
            add_weight_decay(weight_decay, mask=mask, matrices=matrices),
            scale_by_learning_rate(learning_rate),
            optax.scale(_OWN_PART),
        )
        return local_steps(
            in_wide_dtype(own_step),
            every,
            axis_name=axis_name,
            compressor=error_feedback(one_bit(matrices)),
            outer=optax.scale(-1 / _OWN_PART),
            method="all_to_all" if method == "auto" else method,
            delay=delay,
            run_ahead=1 / _OWN_PART,
            iid=iid,
        )
    chain = optax.chain(
        correct_drift(axis_name, iid=iid),
        skip_zero_weight(soap),
        scale_by_sqrt_workers(axis_name),
        share_updates(
            functools.partial(_compressor, matrices),
            learning_rate,
            axis_name=axis_name,
            weight_decay=weight_decay,
            mask=mask,
            matrices=matrices,
            method=method,
            delay=delay,
        ),
    )
    return stack_small_leaves(chain, matrices=matrices)
