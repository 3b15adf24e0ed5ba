"""`share`: the mean of what the workers send."""

from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxgrad import _checks
from jaxgrad._compress.compressor import Compressor, rules_of
from jaxgrad._compress.plan import Plan, check_method, make_plan
from jaxgrad._compress.receive import receive
from jaxgrad._compress.rules import Rules
from jaxgrad._compress.send import Turn, relay, send
from jaxgrad._compress.state import CompressorState, init_state
from jaxgrad._kernels.sharded import specs_of, with_auto_axes
from jaxgrad._share import axes
from jaxgrad._share.exchange import exchange
from jaxgrad._share.weights import as_weight, total_weight


def share(
    compressor: Compressor | None = None, *, axis_name: Hashable, reduce: str = "mean", method: str = "auto"
) -> optax.GradientTransformationExtraArgs:
    """Returns the mean of what the workers sent, bit-identical on every worker.

    Before the optimizer in a chain it shares gradients, and after it, updates. With `update(..., weight=w)` the
    mean is weighted. Unless leaves are sharded, the number of collectives does not grow with theirs.

    With `"all_to_all"`, selection is within each slice, and a `k` is divided among the slices, rounded up. The second
    compression's error joins the residual of the worker that made it, so nothing is lost and the state does not
    depend on the number of workers. Payloads that add still travel by `psum`.

    With `"auto"`, a leaf above 65,536 entries whose gathered payloads would cost as many bytes as a dense all-reduce
    is decoded first and summed by `psum`, which gives the same result up to rounding. `"all_gather"` always gathers.

    Args:
        compressor: What is sent. None sends every entry, in at least float32.
        axis_name: The workers' axis under `on_mesh`, `shard_map`, `pmap` or `vmap`.
        reduce: `"mean"` or `"sum"`.
        method: `"psum"` for payloads that add; `"all_gather"` for any, with traffic that grows with the workers;
            `"all_to_all"` for traffic that stays flat, at the price of a second compression. `"auto"` picks
            one of the first two for each leaf.

    Returns:
        A transformation whose output on `n` workers is `Σ C(xᵢ) / n`, for a compressor `C`. With weights, each `xᵢ`
        is first scaled by `n · wᵢ / Σw`, so that feedback loses nothing.

    Example:
        >>> tx = jaxgrad.share(jaxgrad.top_k(1), axis_name="workers")
        >>> grads = jnp.array([[4.0, 1.0], [1.0, 2.0]])
        >>> step = lambda g: tx.update(g, tx.init(g))[0]
        >>> jax.vmap(step, axis_name="workers")(grads).tolist()
        [[2.0, 1.0], [2.0, 1.0]]
    """
    rules = rules_of(compressor)
    _checks.one_of("reduce", reduce, ("mean", "sum"))
    sharing = Sharing(lambda workers: (rules, method), axis_name, mean=reduce == "mean")

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        axes.require_per_worker(updates, axes.names(axis_name), extra)
        return sharing.run(updates, state, as_weight(extra.get("weight")))

    return optax.GradientTransformationExtraArgs(sharing.init, update)


class Sharing:
    """`share`, for the rules and the method that `choose` gives for a number of workers.

    All the rules that it can give must have the same state.
    """

    def __init__(
        self, choose: Callable[[int], tuple[Rules, str]], axis_name: Hashable, *, mean: bool = True
    ) -> None:
        _checks.axis_name(axis_name)
        check_method(*choose(1))
        self._choose, self._axis_name, self._mean = choose, axis_name, mean
        self.run = jax.jit(lambda *args: with_auto_axes(self._run, specs_of(args[:2]), *args))

    def init(self, params: Any) -> Any:
        """The state before the first update."""
        return init_state(self._choose(1)[0], params, self._plan)

    def _run(
        self, updates: Any, state: CompressorState, weight: Array | None, draft: Any = None
    ) -> tuple[Any, CompressorState]:
        """One update, in its four steps."""
        workers, gain, active = axes.worker_count(self._axis_name), None, True
        if weight is not None:
            total = total_weight(weight, self._axis_name)
            active = total != 0
            gain = workers * weight / jnp.where(active, total, 1)
        turn = Turn(lax.axis_index(self._axis_name), gain, active, self._mean)

        plan = self._plan(updates, workers, state.residual)
        message, held = send(plan, updates, state, turn, draft)
        messages = exchange(plan, message, self._axis_name)
        message, held = relay(messages, held)
        messages |= exchange(plan, message, self._axis_name, second=True)
        return receive(plan, messages, held, updates, state, turn)

    def _plan(self, tree: Any, workers: int | None, residual: Any = None) -> Plan:
        rules, method = self._choose(workers or 1)
        return make_plan(rules, tree, workers, method=method, residual=residual)
