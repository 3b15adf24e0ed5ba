"""The jitted multi-device `init` and `step`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxgrad import _checks
from jaxgrad._kernels import sharded
from jaxgrad._mesh import placement
from jaxgrad._mesh.apply_if_finite import sync_apply_if_finite
from jaxgrad._mesh.applying import applying
from jaxgrad._mesh.batches import Uneven, batch_size
from jaxgrad._mesh.common_model import Offsets
from jaxgrad._mesh.devices import DeviceMean, in_mesh_order, split_among_devices
from jaxgrad._mesh.differentiate import WorkerGradient
from jaxgrad._mesh.loss import Inputs, Loss
from jaxgrad._mesh.modules import Variables, require_parameters
from jaxgrad._mesh.replicate import copies, put, worker_mesh
from jaxgrad._mesh.state_layout import StateLayout
from jaxgrad._mesh.train_state import DriftingTrainState, Metrics, TrainState
from jaxgrad._mesh.update import WorkerUpdate
from jaxgrad._mesh.workers import Workers, fill_gaps, hide_constants, is_key
from jaxgrad._transforms.window import has_window


class DataParallel(NamedTuple):
    """The pair of functions that `data_parallel` returns."""

    init: Callable[..., TrainState]
    step: jax.stages.Wrapped


def data_parallel(
    loss_fn: Callable[..., Any],
    tx: optax.GradientTransformation,
    mesh: Mesh | int | None = None,
    *,
    axis_name: str = "workers",
    has_aux: bool = False,
    weight_fn: Callable[[Any], Any] | None = None,
    shard_params: bool = False,
    allow_drift: bool = False,
) -> DataParallel:
    """Builds an `init` and `step` that train one model on many devices.

    Each worker differentiates the loss on its part of the batch and hands its own gradient to `tx`, which
    alone decides what crosses between workers. The step adds one all-reduce of a few scalars, for `Metrics`.

    `init(params, *, model_state=None, key=None)` returns a `TrainState`.

    `step(state, batch, *, flush=False, average=True, value=None)` returns the next state and `Metrics(loss, aux)`. It
    is jitted, and donates `state`. `batch` is any pytree, split among the devices along the first axis of its arrays;
    scalars go whole to every device.
    `flush=True` ends an `accumulate` or `local_steps` window with this batch. `step(state, None, flush=True)`
    only ends the window, if one is open, and returns None for the metrics. With `average=False` the loss
    and the scalars of `aux` are each worker's own, along a worker axis, and only `tx` sends anything.

    `tx` gets the workers' mean loss as `value=`, which `optax.contrib.reduce_on_plateau` and `optax.polyak_sgd` read;
    it costs nothing if unread. Pass `value` to give it another, such as a held-out loss. With no batch it is
    otherwise NaN, so `fit` flushes with the last loss.

    Args:
        loss_fn: `loss_fn(params, batch)` returns the mean loss over `batch`. It also gets the keywords
            `model_state` and `key` if `init` did; the key is new for every device and step, and other keys, in
            `model_state` or as scalars of the batch, have the device's index folded in. It returns `loss`,
            `(loss, aux)`, `(loss, model_state)` or `(loss, model_state, aux)`.
        tx: A transformation that exchanges over `axis_name`, such as `shared_rmsprop`.
        mesh: A mesh, or a number of workers. By default every device of every process is a worker. If the
            mesh has further axes, the devices along them form one worker and average their gradients densely.
        axis_name: The mesh's axis of workers.
        has_aux: Whether `loss_fn` returns an auxiliary pytree last. Its scalars are averaged like the loss.
            Larger arrays do not travel: they come back with a leading axis of one entry a device.
        weight_fn: `weight_fn(batch)` returns what the loss is a mean over, such as the number of real tokens.
            By default it is the number of examples. A worker of weight 0 is ignored, even if its loss is NaN.
        shard_params: Whether to shard parameters and optimizer state among each worker's devices (FSDP).
            It changes no result. A leaf is split along its first dimension that divides evenly, and stays whole if
            none does.
        allow_drift: Whether `tx` may leave the workers' parameters apart for good, as a layer that is each worker's
            own needs. Otherwise that is a `ValueError`, since `unreplicate` keeps only the first worker's.

    Returns:
        The named pair `(init, step)`.

    Examples:
        >>> def loss_fn(params, batch):
        ...     return jnp.mean((batch["x"] @ params - batch["y"]) ** 2)
        >>> init, step = data_parallel(loss_fn, jaxgrad.shared_rmsprop(1e-2, axis_name="workers"))
        >>> state = init(jnp.zeros(3))
        >>> state, metrics = step(state, {"x": jnp.ones((16, 3)), "y": jnp.ones(16)})
    """
    if not callable(loss_fn):
        raise TypeError(f"loss_fn must be a function of (params, batch), got {type(loss_fn).__name__}.")
    _checks.transformation("tx", tx)
    if weight_fn is not None and not callable(weight_fn):
        raise TypeError(f"weight_fn must be a function of a batch, got {type(weight_fn).__name__}.")
    workers = Workers.of(worker_mesh(mesh, axis_name), axis_name)
    if shard_params and not workers.within:
        raise ValueError(
            f"shard_params needs a mesh with a second axis, beside {axis_name!r}, to shard over."
        )
    loss = Loss(loss_fn, has_aux, workers.mesh.axis_names if workers.mesh.size > 1 else ())
    mean = DeviceMean(loss, workers.auto, shard_params)
    trainer = _Trainer(mean, weight_fn, sync_apply_if_finite(tx, workers), workers, allow_drift)
    return DataParallel(
        trainer.init, jax.jit(trainer.step, donate_argnames="state", static_argnames="average")
    )


@dataclasses.dataclass(frozen=True, eq=False)
class _Trainer:
    loss: DeviceMean
    weight_fn: Callable[[Any], Any] | None
    tx: optax.GradientTransformation
    workers: Workers
    allow_drift: bool

    def _layout(self, workers: Workers) -> StateLayout:
        return StateLayout(workers, per_worker=True, whole=not self.loss.shard_params)

    @functools.cached_property
    def _init_optimizer(self) -> Callable[[Any], Any]:
        return self._layout(self.workers).initializer(self.tx.init, annotate=False)

    def init(self, params: Any, *, model_state: Any = None, key: Any = None) -> TrainState:
        """Gives every worker a copy of `params`, `model_state` and `key`, and a fresh optimizer state."""
        require_parameters(params)
        workers, rest = self.workers, (model_state, _key_data(key))

        def spec(x: Any) -> P:
            return P(*workers.first_dividing(jnp.shape(x))) if self.loss.shard_params else P()

        specs = jax.tree.map(spec, params), jax.tree.map(lambda _: P(), rest)
        params, rest = copies((params, rest), specs, workers)
        step = put(jnp.zeros((), jnp.int32), NamedSharding(workers.mesh, P()))
        kind = DriftingTrainState if self.allow_drift else TrainState
        return kind(step, params, self._init_optimizer(params), *rest)

    def step(
        self, state: TrainState, batch: Any, *, flush: Any = False, average: bool = True, value: Any = None
    ) -> tuple[TrainState, Metrics | None]:
        """Trains on one batch, or with `batch=None` and `flush=True` only ends the open window."""
        self._check(state, batch, flush)
        workers, extra = self.workers, {} if flush is False else {"flush": flush}
        extra |= {} if value is None else {"value": value}
        specs = jax.tree.map(
            lambda x: workers.typed(workers.names, *jax.typeof(x).sharding.spec[1:]), state[1:]
        )
        by_worker, by_device = workers.typed(workers.names), workers.typed(workers.mesh.axis_names)
        results = type(state)(P(), *specs), P() if average else by_worker, by_device, by_worker
        run = jax.jit(self._flush if batch is None else functools.partial(self._train, average))
        new, scalars, arrays, rest = sharded.with_auto_axes(
            run, results, state, batch, extra, mesh=workers.mesh.abstract_mesh
        )
        metrics = (
            None if batch is None else Metrics.tree_unflatten(None, (*fill_gaps(scalars, arrays), *rest))
        )
        return placement.sharded_like(new, state, workers) if self.loss.shard_params else new, metrics

    def _train(self, average: bool, state: TrainState, batch: Any, extra: dict[str, Any]) -> Any:
        """The next state, the outputs that are one number a worker, the other outputs, and the rest of `Metrics`."""
        workers = self.workers.auto
        parts = split_among_devices(batch, state.key, state.step, self.weight_fn, workers)
        inputs = Inputs((parts,), {}, state.model_state, Variables([], []))
        gradient = WorkerGradient(workers, per_worker_params=True, average=average)
        (loss, aux, model_state, _), grads = gradient(
            self.loss, state.params, inputs, parts.weight, Offsets()
        )
        # JAX's gradient of a complex parameter is the conjugate of the direction that optax descends.
        grads = jax.tree.map(lambda g: g.conj() if jnp.iscomplexobj(g) else g, grads)
        examples, constants = float(parts.sizes[0] * workers.mesh.size // workers.count), {}
        if parts.weight is not None:
            weight = parts.weight.reshape(workers.count, -1).sum(1)
        else:
            weight = jnp.full(workers.count, examples, jnp.float32)
            # Batches of different sizes can meet in a window.
            constants = {"weight": examples} if has_window(state.opt_state) else {}
        weight = jax.lax.with_sharding_constraint(weight, NamedSharding(workers.mesh, P(workers.names)))
        # The compiler drops this mean unless `tx` reads it.
        mean = loss if average else jnp.sum(loss * weight) / jnp.where(weight.any(), weight.sum(), 1)
        tx = applying(self.tx, only_flush=False, **constants)
        state, norms = self._apply(tx, state, grads, parts.weight, {"value": mean} | extra)
        state = state._replace(step=optax.safe_increment(state.step), model_state=model_state)

        def is_scalar(x: jax.Array) -> bool:
            return x.ndim == (not average) and not is_key(x)

        scalars = jax.tree.map(lambda x: x if is_scalar(x) else None, (loss, aux))
        arrays = jax.tree.map(lambda x: None if is_scalar(x) else in_mesh_order(x, workers), (loss, aux))
        return state, scalars, arrays, (norms, None if average else weight)

    def _flush(self, state: TrainState, _: None, extra: dict[str, Any]) -> Any:
        zeros = jax.tree.map(jnp.zeros_like, state.params)
        step = jax.lax.with_sharding_constraint(state.step, NamedSharding(self.workers.auto.mesh, P()))
        state, _ = self._apply(
            applying(self.tx, only_flush=True), state._replace(step=step), zeros, None, extra
        )
        return state, None, None, None

    def _apply(self, tx: Any, state: TrainState, grads: Any, weight: Any, extra: dict[str, Any]) -> Any:
        update = WorkerUpdate(tx, self._layout(self.workers.auto), self.allow_drift, is_trainer=True)
        before = state.opt_state, jnp.zeros(self.workers.count, jnp.float32)
        params, (opt_state, norms) = update(grads, before, state.params, weight, hide_constants(extra))
        return state._replace(params=params, opt_state=opt_state), norms

    def _check(self, state: Any, batch: Any, flush: Any) -> None:
        mesh = self.workers.mesh
        if not isinstance(state, TrainState):
            raise TypeError(f"state must be the TrainState that init returns, got {type(state).__name__}.")
        workers = self.workers.count
        if any(x.shape[:1] != (workers,) for x in jax.tree.leaves(state.params)):
            raise ValueError(
                f"state.params must have a leading axis of {workers} workers. Make the state with this "
                "step's init; save and restore move a run to another number of workers."
            )
        if batch is None:
            if flush is False:
                raise ValueError("batch is None. Pass a batch, or flush=True to only end the open window.")
        elif not isinstance(batch, Uneven) and ((size := batch_size(batch)) % mesh.size or not size):
            raise ValueError(
                f"A batch of {size} examples does not divide among {mesh.size} devices. Use a multiple of "
                f"{mesh.size}, or jaxgrad.fit, which takes batches of any size."
            )


def _key_data(key: Any) -> jax.Array | None:
    if key is None:
        return None
    data = jax.random.key_data(key) if is_key(key) else key
    default = jax.eval_shape(lambda: jax.random.key_data(jax.random.key(0)))
    if jnp.shape(data) != default.shape or jnp.result_type(data) != default.dtype:
        raise TypeError(f"key must be one key of JAX's default kind, such as jax.random.key(0), got {key!r}.")
    return data
