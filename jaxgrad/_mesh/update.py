"""Running a transformation's `update` on each worker of a mesh."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np
import optax

from jaxgrad._dtypes import cast_like, is_numeric
from jaxgrad._exchange import axes
from jaxgrad._kernels import platforms, sharded
from jaxgrad._mesh import agreement, common_model, update_checks, weights
from jaxgrad._mesh.common_model import CommonModelState
from jaxgrad._mesh.state_layout import StateLayout
from jaxgrad._mesh.workers import add_axis, drop_axis, show_constants
from jaxgrad._optimizers import inputs


@dataclasses.dataclass(frozen=True, eq=False)
class WorkerUpdate:
    """A transformation's `update`, for gradients and a state that have a leading worker axis.

    Attributes:
        tx: One worker's transformation.
        layout: Where its state lies.
        allow_drift: Whether the workers' parameters may differ for good.
        is_trainer: Whether `weight=` or `flush=` may first come at the end of a run. `tx` must then take both now.
    """

    tx: optax.GradientTransformationExtraArgs
    layout: StateLayout
    allow_drift: bool
    is_trainer: bool = False

    def init(self, params: Any) -> Any:
        """One worker's first state."""
        state = self.tx.init(params)
        return state if self.layout.per_worker else common_model.init(state, params)

    def __call__(self, grads: Any, state: Any, params: Any, weight: Any, extra: dict[str, Any]) -> Any:
        """The updates and the next state. Call it under `jit`, with the constants of `extra` hidden."""
        workers, per_worker = self.layout.workers, self.layout.per_worker

        def typed(tree: Any, *leading: Any) -> Any:
            return jax.tree.map(lambda x: workers.typed(*leading, *jax.typeof(x).sharding.spec[1:]), tree)

        results = typed(grads, *[workers.names] * per_worker), typed(state, workers.names)
        is_own = {name: name == "grad" for name in extra}  # As optax's line searches take it.
        split = True, True, per_worker, np.ndim(weight) > 0, is_own
        run = workers.auto.map(self._on_worker, split, (per_worker, True), whole=self.layout.whole)
        return sharded.with_auto_axes(
            run, results, grads, state, params, weight, extra, mesh=workers.mesh.abstract_mesh
        )

    def _on_worker(self, grads: Any, given: Any, params: Any, weight: Any, extra: dict[str, Any]) -> Any:
        layout, grads, given = self.layout, drop_axis(grads), drop_axis(given)
        params = drop_axis(params) if layout.per_worker else params
        state, params, restore_form = inputs.aligned(self.init, grads, given, params)
        own = {"grad": drop_axis(extra.pop("grad"))} if "grad" in extra else {}
        own |= {} if weight is None else {"weight": weights.own(weight)}

        @jax.jit  # So that it is traced once, to run and to be checked.
        def update(state: Any, grads: Any, own: Any, params: Any, extra: Any) -> Any:
            has_offset = isinstance(state, CommonModelState)
            run = functools.partial(common_model.update, self.tx) if has_offset else self.tx.update
            with axes.checked_by_caller():
                updates, new = run(grads, state, params, **own, **show_constants(extra))
            return cast_like(new, state), updates

        arguments = state, grads, own, params, extra
        new, updates = update(*arguments)
        if layout.workers.count > 1:
            self._check(update.trace(*arguments), arguments, weight is not None and np.ndim(weight) > 0)
        new = _sharded_alike(restore_form(new), given)
        updates = updates if params is None else _sharded_alike(updates, params)
        return add_axis(updates) if layout.per_worker else updates, add_axis(new)

    def _check(self, traced: Any, arguments: Any, weight_differs: bool) -> None:
        workers, (state, _, own, *_, extra) = self.layout.workers, arguments
        update_checks.require_keywords_arrive(
            state,
            has_weights=self.is_trainer or weight_differs,
            may_flush=self.is_trainer or show_constants(extra).get("flush", False) is not False,
            per_worker=self.layout.per_worker,
        )
        same, differs = frozenset(), frozenset(name for name in workers.names if workers.mesh.shape[name] > 1)
        gradient = differs | {agreement.GRADIENT}
        own = {name: gradient if name == "grad" else differs if weight_differs else same for name in own}
        given = jax.tree.broadcast((same, gradient, own, same, same), arguments)
        update_checks.require_one_model(
            update_checks.marks_of_updates(traced, given),
            state,
            workers,
            per_worker=self.layout.per_worker,
            allow_drift=self.allow_drift,
        )


def _sharded_alike(new: Any, old: Any) -> Any:
    """One worker's results, with hints that leave each shard on the device that has its old value."""

    def one(x: Any, like: Any) -> Any:
        is_array = isinstance(x, jax.Array) and is_numeric(x)
        return sharded.alike(x, like) if is_array and platforms.may_be_sharded(x) else x

    return jax.tree.map(one, new, old)
