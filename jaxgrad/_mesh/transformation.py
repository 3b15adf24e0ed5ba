"""`on_mesh`: a transformation that runs on each worker."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh

from jaxgrad import _checks
from jaxgrad._mesh import common_model, outer_wrappers, placement, start, weights
from jaxgrad._mesh.apply_if_finite import sync_apply_if_finite
from jaxgrad._mesh.state_layout import StateLayout
from jaxgrad._mesh.update import WorkerUpdate
from jaxgrad._mesh.workers import AxisName, Workers, hide_constants
from jaxgrad._optimizers import inputs

_OWN_GRADIENTS = (
    "Gradients from jax.grad or nnx.grad are already averaged, by a dense all-reduce. Take each worker's own from "
    "jaxgrad.value_and_grad, with the same mesh and axis_name. Whatever changes or sums them goes inside on_mesh. "
    "In Tunix, use jaxgrad.trainers.tunix.LockStepTrainer, and in other trainers an island."
)


class OnMeshState(NamedTuple):
    """State of `on_mesh`."""

    inner: Any  # Every leaf has a leading worker axis.


class PerWorkerState(OnMeshState):
    """State of `on_mesh` that tells checkpoints and `export` that the parameters beside it have a worker axis too."""


class DriftingState(PerWorkerState):
    """One that also tells checkpoints that those parameters are meant to differ."""


def on_mesh(
    tx: optax.GradientTransformation,
    mesh: Mesh,
    *,
    axis_name: AxisName,
    per_worker_params: bool = False,
    allow_drift: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Runs `tx` on each worker of a mesh, under plain `jit`, on the gradients from `value_and_grad`.

    Inside `tx` a leaf is one worker's whole array, which the compiler shards over the mesh's other axes. So norms,
    clipping and Muon compute what they would unsharded. Only what `tx` exchanges crosses between workers.

    The parameters are the one common model, which can be evaluated or saved at any step. With a delay or local steps,
    each worker trains at an offset from it. That lies in the state, so pass `opt_state=` to the function from
    `value_and_grad`. With local steps the model moves at the end of each window, and `flush=True` ends one early.

    `update` takes `weight=` as `value_and_grad` does. A `grad=`, as optax's line searches take, has a worker axis too.
    Every worker gets the whole of any other keyword.

    `optax.MultiSteps` works around the result, if the parameters are a dict, a list or those of an `nnx.Optimizer`.
    It exchanges on every call, whereas `accumulate` inside does so once in a window.

    Args:
        tx: A transformation that exchanges over `axis_name`, such as `shared_soap`, or a chain that holds `share`.
        mesh: With Auto or Explicit axes.
        axis_name: The mesh's axis of workers, or a tuple of several.
        per_worker_params: Whether the parameters and the updates are each worker's own, along a leading axis from
            `replicate`. With local steps, that saves the copy of the model that the offsets take.
        allow_drift: Whether such parameters may start apart, or never meet, as a layer that is each worker's own does.
            Otherwise that is a `ValueError`.

    Returns:
        A transformation whose updates are shaped and sharded as the parameters. Its state has a leading worker axis,
        and is otherwise sharded as they are. A large array of another shape is split along its first axis that divides.
        `init` also takes `ShapeDtypeStruct`s with shardings, and then gives the state's. For NNX's variables it follows
        their annotations, `optimizer_sharding` first, and gives variables that `nnx.get_partition_spec` can read.

    Example:
        >>> mesh = jax.sharding.Mesh(jax.devices(), ("workers",))
        >>> tx = jaxgrad.on_mesh(jaxgrad.share(axis_name="workers"), mesh, axis_name="workers")
        >>> grads = jax.device_put(jnp.full(mesh.size, 2.0), jax.NamedSharding(mesh, jax.P("workers")))
        >>> float(tx.update(grads, tx.init(0.0))[0])
        2.0
    """
    _checks.transformation("tx", tx)
    workers = Workers.of(mesh, axis_name)
    if allow_drift and not per_worker_params:
        raise ValueError("allow_drift needs per_worker_params=True, and parameters from jaxgrad.replicate.")
    layout = StateLayout(workers, per_worker_params)
    each_worker = WorkerUpdate(sync_apply_if_finite(tx, workers), layout, allow_drift)
    create_state = layout.initializer(lambda params: inputs.unboxed(each_worker.init(params)))
    run_update = jax.jit(each_worker)

    def init(params: Any) -> Any:
        inputs.require_arrays(params)
        placement.parameters(params, workers, per_worker_params)
        if not per_worker_params:
            outer_wrappers.prepare(params, layout)
        if not allow_drift:
            start.require_equal(params, workers, per_worker_params)
        kind = DriftingState if allow_drift else PerWorkerState if per_worker_params else OnMeshState
        return kind(create_state(params))

    def update(updates: Any, state: Any, params: Any = None, *, weight: Any = None, **extra: Any) -> Any:
        if not isinstance(state, OnMeshState):
            raise TypeError(f"state must come from the init of on_mesh(...), got a {type(state).__name__}.")
        params, old = inputs.with_gradients(params, updates), inputs.without_variables(state.inner)
        if not per_worker_params:
            _require_own_gradients(updates, old, params, workers)
        updates, new = run_update(
            placement.by_worker(updates, "grads", workers, _OWN_GRADIENTS),
            placement.by_worker(
                old, "state", workers, "Make it by this init, or move it by save and restore."
            ),
            placement.parameters(params, workers, per_worker_params),
            None if weight is None else weights.checked(weight, workers),
            hide_constants(extra),
        )
        if params is not None:
            updates = placement.sharded_like(updates, params, workers)
        return updates, inputs.in_form_of(state, placement.sharded_like(new, old, workers))

    return optax.GradientTransformationExtraArgs(init, update)


def _require_own_gradients(grads: Any, state: Any, params: Any, workers: Workers) -> None:
    is_lookahead = isinstance(params, optax.LookaheadParams)
    if (given := len(jax.tree.leaves(grads))) < len(jax.tree.leaves(params.fast if is_lookahead else params)):
        raise ValueError(
            f"grads has only {given} leaves, and params more. With NNX, give jaxgrad.value_and_grad and "
            "nnx.Optimizer the same wrt=."
        )
    for (path, x), param in zip(jax.tree.leaves_with_path(grads), jax.tree.leaves(params), strict=False):
        if jnp.shape(x) == getattr(param, "shape", ()):
            raise ValueError(
                f"grads{jax.tree_util.keystr(path)} has its parameter's shape, with no axis of workers. "
                f"{_OWN_GRADIENTS} If the parameters have that axis, pass per_worker_params=True."
            )
    if isinstance(state, common_model.CommonModelState):
        common_model.require_local_gradient(grads, params, workers)
