"""The recommended recipe."""

from collections.abc import Hashable
from typing import Any

import optax
from jax.typing import ArrayLike

from jaxgrad._compress.error_feedback import error_feedback
from jaxgrad._compress.schemes.best_of import best_of
from jaxgrad._optimizers.soap import BLOCK_SIZE, scale_by_soap
from jaxgrad._recipes.own_updates import POOL, share_own_updates


def shared_soap(
    learning_rate: optax.ScalarOrSchedule,
    *,
    axis_name: Hashable,
    weight_decay: ArrayLike | None = None,
    mask: Any = None,
    matrices: Any = "auto",
    block_size: int = BLOCK_SIZE,
    method: str = "auto",
) -> optax.GradientTransformationExtraArgs:
    """The recommended recipe: each worker runs SOAP, and they share the largest entries of its update.

    Each worker has its own bases, and rotates its update back before the feedback, so nothing of SOAP travels. There
    is no momentum, because the residual already acts as one. Start from twice the rate that suits AdamW.

    Args:
        learning_rate: A number or a schedule.
        axis_name: The workers' axis.
        weight_decay: As for `shared_rmsprop`: decoupled, and by default 0.1.
        mask: Which leaves decay, as in `optax.adamw`.
        matrices: How to read each leaf, as for `scale_by_soap`.
        block_size: As for `scale_by_soap`.
        method: As for `share`, except that `"auto"` moves to `"all_to_all"` above 4 workers.

    Returns:
        A transformation whose output is `share` of each worker's `−learning_rate · scale_by_soap(g)`, less
        `learning_rate · weight_decay · params`.
    """
    return share_own_updates(
        "shared_soap",
        scale_by_soap(block_size=block_size, matrices=matrices),
        learning_rate,
        lambda _: error_feedback(best_of(64, sum_m=16, sum_gain=1.25, pool=POOL)),
        axis_name=axis_name,
        weight_decay=weight_decay,
        mask=mask,
        method=method,
        elementwise=False,
    )
