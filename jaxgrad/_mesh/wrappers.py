"""optax's wrappers that spoil an exchange inside them, in a way that only their states give away."""

from typing import Any

import optax
from optax import contrib

from jaxgrad._compress.state import CompressorState
from jaxgrad._share.delay import DelayState
from jaxgrad._timing.window import AccumulateState, LocalStepsState
from jaxgrad._trees import nodes

_DROP_KEYWORDS = {
    optax.LookaheadState: "optax.lookahead",
    contrib.SplitRealAndImaginaryState: "optax.contrib.split_real_and_imaginary",
}
_FLUSHED = AccumulateState, LocalStepsState, DelayState


def _moves_apart(node: Any) -> bool:
    return isinstance(node, LocalStepsState) or (isinstance(node, DelayState) and node.lead is not None)


def fault(state: Any, *, has_weights: bool, may_flush: bool) -> str | None:
    """What goes wrong in a call with this state, and the fix. `has_weights` if each worker has its own."""
    if any(any(nodes(node, _moves_apart)) for node in nodes(state, contrib.ScheduleFreeState)):
        return (
            "optax.contrib.schedule_free rescales the update that brings the workers together, so they never meet. "
            "Put it inside local_steps, or leave out the delay."
        )
    for kind, name in _DROP_KEYWORDS.items():
        for node in nodes(state, kind):
            if has_weights and any(nodes(node, CompressorState)):
                return (
                    f"{name} drops weight=, so all workers would count alike. "
                    "Put it after share, or inside local_steps."
                )
            if may_flush and any(nodes(node, _FLUSHED)):
                return (
                    f"{name} drops flush=, so what waits would never arrive. "
                    "Put it inside the window, or after the delayed share."
                )
    return None
