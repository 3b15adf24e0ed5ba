"""The jitted multi-device `init` and `step`."""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxgrad import _checks
from jaxgrad._kernels import blocks
from jaxgrad._share.inner import select
from jaxgrad._timing.window import open_window
from jaxgrad._train.batches import Uneven, batch_size
from jaxgrad._train.gradient import Objective, Result
from jaxgrad._train.layout import Layout, TrainState
from jaxgrad._train.replicate import add_axis, drop_axis, is_key, put, worker_mesh


class Metrics(NamedTuple):
    """What a step reports.

    Attributes:
        loss: The weighted mean of the workers' losses, before the update.
        aux: The loss's auxiliary output, or None. Scalars are averaged like the loss. Larger arrays do not
            travel: they get a leading axis with one entry a device.
    """

    loss: jax.Array
    aux: Any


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
) -> DataParallel:
    """Builds the `init` and `step` that train one model on many devices.

    Each worker differentiates the loss on its part of the batch and hands its own gradient to `tx`, which
    alone decides what crosses between workers. The step adds one all-reduce of a few scalars, for `Metrics`.

    `init(params, *, model_state=None, key=None)` returns a `TrainState`.

    `step(state, batch, *, flush=False)` returns the next state and `Metrics(loss, aux)`. It is jitted, and
    donates `state`. `batch` is any pytree, split among the devices along the first axis of its arrays;
    scalars go whole to every device.
    `flush=True` ends an `accumulate` or `local_steps` window with this batch. `step(state, None, flush=True)`
    only ends the window, if one is open, and returns None for the metrics.

    Args:
        loss_fn: `loss_fn(params, batch)` returns the mean loss over `batch`. It also gets the keywords
            `model_state` and `key` if `init` did; the key is new for every device and step. It returns
            `loss`, `(loss, aux)`, `(loss, model_state)` or `(loss, model_state, aux)`.
        tx: A transformation that exchanges over `axis_name`, such as `shared_rmsprop`.
        mesh: A mesh, or a number of workers. By default every device of every process is a worker. If the
            mesh has further axes, the devices along them form one worker and average their gradients densely.
        axis_name: The mesh's axis of workers.
        has_aux: Whether `loss_fn` returns an auxiliary pytree last. Its scalars are averaged like the loss.
            Larger arrays do not travel: they come back with a leading axis of one entry a device.
        weight_fn: `weight_fn(batch)` returns what the loss is a mean over, such as the number of real tokens.
            By default it is the number of examples. A worker of weight 0 is ignored, even if its loss is NaN.
        shard_params: Whether to shard parameters and optimizer state among each worker's devices (FSDP).
            `tx` then sees one shard of each leaf. A leaf is split along its first dimension that divides evenly,
            and stays whole if none does.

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
    layout = Layout(worker_mesh(mesh, axis_name), axis_name, shard_params)
    if shard_params and not layout.within:
        raise ValueError(
            f"shard_params needs a mesh with a second axis, beside {axis_name!r}, to shard over."
        )
    program = _Program(Objective(loss_fn, has_aux, weight_fn), optax.with_extra_args_support(tx), layout)
    return DataParallel(program.init, jax.jit(program.step, donate_argnames="state"))


@dataclasses.dataclass(frozen=True, eq=False)
class _Program:
    objective: Objective
    tx: optax.GradientTransformationExtraArgs
    layout: Layout

    def init(self, params: Any, *, model_state: Any = None, key: Any = None) -> TrainState:
        """Gives every worker a copy of `params`, `model_state` and `key`, and a fresh optimizer state."""
        layout, mesh = self.layout, self.layout.mesh
        self._warn_if_nothing_is_shared(params)
        dims = layout.split_dims([jnp.shape(x) for x in jax.tree.leaves(params)])
        specs = layout.param_specs(params, dims)
        params = jax.tree.map(lambda x, spec: put(x, NamedSharding(mesh, spec)), params, specs)
        rest = jax.tree.map(lambda x: put(x, NamedSharding(mesh, P())), (model_state, _key_data(key)))

        def on_device(params: Any, rest: Any) -> TrainState:
            return TrainState(jnp.zeros((), jnp.int32), *add_axis((params, self.tx.init(params), *rest)))

        out_specs = layout.state_specs(params, dims)
        mapped = jax.shard_map(on_device, mesh=mesh, in_specs=(specs, P()), out_specs=out_specs)
        return jax.jit(mapped)(params, rest)

    def step(self, state: TrainState, batch: Any, *, flush: Any = False) -> tuple[TrainState, Metrics | None]:
        """Trains on one batch, or with `batch=None` and `flush=True` only ends the open window."""
        layout, mesh = self.layout, self.layout.mesh
        self._check(state, batch, flush)
        dims = layout.split_dims([x.shape[1:] for x in jax.tree.leaves(state.params)])
        specs = layout.state_specs(state.params, dims)
        if batch is None:
            only_flush = jax.shard_map(
                lambda state, flush: self._flush(state, flush, dims),
                mesh=mesh,
                in_specs=(specs, P()),
                out_specs=specs,
            )
            return only_flush(state, flush), None

        devices = P(mesh.axis_names)
        batch_specs = jax.tree.map(lambda x: devices if x.ndim else P(), batch)
        if mesh.explicit_axes:
            batch = jax.tree.map(
                lambda x, spec: jax.reshard(x, NamedSharding(mesh, spec)), batch, batch_specs
            )
        train = jax.shard_map(
            lambda state, batch, extra: self._train(state, batch, extra, dims),
            mesh=mesh,
            in_specs=(specs, batch_specs, P()),
            out_specs=(specs, P(), devices),
        )
        state, means, arrays = train(state, batch, {} if flush is False else {"flush": flush})
        merged = jax.tree.map(lambda a, b: b if a is None else a, means, arrays, is_leaf=lambda x: x is None)
        return state, merged

    def _train(
        self, state: TrainState, batch: Any, extra: dict[str, Any], dims: list[int | None]
    ) -> tuple[TrainState, Metrics, Metrics]:
        layout = self.layout
        params, (opt_state, model_state, key) = blocks.read(state.params), drop_axis(state[2:])
        if key is not None:
            key = jax.random.fold_in(jax.random.wrap_key_data(key), state.step)
            key = jax.random.fold_in(key, lax.axis_index(layout.mesh.axis_names))
        result = self.objective(layout.per_device(layout.gather(params, dims)), batch, model_state, key)
        reported = _average(Metrics(result.loss, result.aux), result.weight, layout)
        if layout.within:
            result = self._merge_within(result, dims)
        # Equal weights change nothing in one exchange, but batches of different sizes can meet in a window.
        if not isinstance(result.weight, float) or open_window(opt_state) is not None:
            extra = {**extra, "weight": result.weight}
        state = self._apply(state, params, result.grads, dims, extra)
        step = optax.safe_increment(state.step)
        return state._replace(step=step, model_state=add_axis(result.model_state)), *reported

    def _flush(self, state: TrainState, flush: jax.Array, dims: list[int | None]) -> TrainState:
        # With no open window, a call of `tx` could still move the parameters, by momentum or a residual.
        is_open = open_window(drop_axis(state.opt_state))
        if is_open is None:
            return state
        before = drop_axis(state.params)
        flushed = self._apply(
            state, before, jax.tree.map(jnp.zeros_like, before), dims, {"weight": 0.0, "flush": True}
        )
        params, opt_state = select(is_open & flush, flushed[1:3], state[1:3])
        return state._replace(params=self.layout.agree_within(params, dims), opt_state=opt_state)

    def _apply(
        self, state: TrainState, params: Any, grads: Any, dims: list[int | None], extra: dict[str, Any]
    ) -> TrainState:
        layout = self.layout
        grads, seen = layout.per_device((grads, params)) if layout.shard_params else (grads, params)
        updates, opt_state = self.tx.update(grads, drop_axis(state.opt_state), seen, **extra)
        params = jax.tree.map(blocks.add, state.params, params, updates)
        return state._replace(params=layout.agree_within(params, dims), opt_state=add_axis(opt_state))

    def _merge_within(self, result: Result, dims: list[int | None]) -> Result:
        """Turns the results of a worker's devices into that worker's."""
        layout = self.layout
        if isinstance(result.weight, float):
            weight = result.weight * lax.axis_size(layout.within)
            fraction = result.weight / weight
        else:
            weight = lax.psum(layout.per_device(result.weight), layout.within)
            fraction = jnp.where(weight == 0, 1 / lax.axis_size(layout.within), result.weight / weight)

        def merge(x: jax.Array) -> jax.Array:
            if jnp.issubdtype(x.dtype, jnp.inexact):
                return layout.mean_within(layout.per_device(x), [None], fraction)
            return layout.first_within(x)

        grads = layout.mean_within(result.grads, dims, fraction)
        return result._replace(
            grads=grads, model_state=jax.tree.map(merge, result.model_state), weight=weight
        )

    def _check(self, state: Any, batch: Any, flush: Any) -> None:
        mesh = self.layout.mesh
        if not isinstance(state, TrainState):
            raise TypeError(f"state must be the TrainState that init returns, got {type(state).__name__}.")
        workers = mesh.shape[self.layout.axis_name]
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

    def _warn_if_nothing_is_shared(self, params: Any) -> None:
        if self.layout.mesh.shape[self.layout.axis_name] == 1:
            return
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(jnp.shape(x), jnp.result_type(x)), params)
        try:
            jax.eval_shape(lambda p: self.tx.update(p, self.tx.init(p), p), shapes)
        except NameError:
            return  # It needs a mapped axis.
        warnings.warn(
            "tx exchanges nothing, so each worker will train a model of its own. Chain it with "
            f"jaxgrad.share(axis_name={self.layout.axis_name!r}), or use jaxgrad.shared_rmsprop.",
            stacklevel=3,
        )


def _key_data(key: Any) -> jax.Array | None:
    if key is None:
        return None
    data = jax.random.key_data(key) if is_key(key) else key
    default = jax.eval_shape(lambda: jax.random.key_data(jax.random.key(0)))
    if jnp.shape(data) != default.shape or jnp.result_type(data) != default.dtype:
        raise TypeError(f"key must be one key of JAX's default kind, such as jax.random.key(0), got {key!r}.")
    return data


def _average(metrics: Metrics, weight: Any, layout: Layout) -> tuple[Metrics, Metrics]:
    """Returns the means of the scalars, which travel as one buffer, and apart from them the other arrays."""
    scalars, treedef = jax.tree.flatten(jax.tree.map(lambda x: None if x.ndim else x, metrics))
    dtype = jnp.result_type(jnp.float32, *scalars)
    packed = jnp.stack([jnp.asarray(x, dtype) for x in layout.per_device([*scalars, jnp.ones((), dtype)])])
    sums = lax.psum(packed * weight, layout.mesh.axis_names)
    means = sums[:-1] / jnp.where(sums[-1] == 0, 1, sums[-1])
    means = [mean if jnp.iscomplexobj(x) else mean.real for mean, x in zip(means, scalars, strict=True)]
    return treedef.unflatten(means), jax.tree.map(lambda x: x[None] if x.ndim else None, metrics)
