"""`value_and_grad`: each worker's own gradient."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh

from jaxgrad import _checks
from jaxgrad._mesh import keys, placement, weights
from jaxgrad._mesh.workers import (
    AxisName,
    Workers,
    add_axis,
    drop_axis,
    hide_constants,
    is_key,
    show_constants,
)
from jaxgrad._share.inner import or_zeros, select


def value_and_grad(
    loss_fn: Callable[..., Any],
    mesh: Mesh,
    *,
    axis_name: AxisName,
    has_aux: bool = False,
    batch_argnums: int | Sequence[int] = 1,
    per_worker_params: bool = False,
    average: bool = True,
) -> Callable[..., Any]:
    """As `jax.value_and_grad`, but each worker differentiates its part of the batch and keeps its own gradient.

    The result is called as `loss_fn` is, under plain `jit`. Each worker gets the whole of any argument that is not a
    batch, with its own index folded into typed random keys and into the keyword `key`. Two keywords are special:

    - `weight=` says what each worker's loss is a mean over. It is any array whose first axis is split among the
      workers, such as the tokens' mask, and a worker's weight is the sum of its part. It does not reach `loss_fn`.
      A worker of weight 0 is ignored, even if its loss is NaN. Pass the same to `update`.
    - `model_state=` has a leading worker axis, from `replicate`. `loss_fn` gets one worker's, with its index folded
      into typed keys too, and returns the next. Its floating-point leaves stay as they were if the loss is not finite.

    Args:
        loss_fn: `loss_fn(params, batch, ...)` returns the mean loss over `batch`: `loss`, `(loss, aux)`,
            `(loss, model_state)` or `(loss, model_state, aux)`. It sees one worker's arrays, so the shardings that it
            names must leave out `axis_name`.
        mesh: With Auto or Explicit axes. The parameters may be sharded in any way over those within a worker.
        axis_name: The mesh's axis of workers, or a tuple of several.
        has_aux: Whether `loss_fn` returns an auxiliary pytree last.
        batch_argnums: The arguments whose arrays are split among the workers, along their first axis.
        per_worker_params: Whether the parameters have a leading worker axis, as for `on_mesh`.
        average: False leaves the loss and the scalars of `aux` with a worker axis too, so that nothing is sent.

    Returns:
        A function that gives what `loss_fn` returns, and the gradients. The loss and the scalars of `aux` are the
        workers' weighted mean, which is one all-reduce. All other arrays stay on their worker, and get a leading axis.

    Example:
        >>> mesh = jax.make_mesh((2,), ("workers",))
        >>> grad_fn = jaxgrad.value_and_grad(lambda w, x: w * x.mean(), mesh, axis_name="workers")
        >>> batch = jax.device_put(jnp.arange(4.0), jax.NamedSharding(mesh, jax.P("workers")))
        >>> loss, grads = grad_fn(2.0, batch)
        >>> loss.tolist(), grads.tolist()
        (3.0, [0.5, 2.5])
    """
    if not callable(loss_fn):
        raise TypeError(f"loss_fn must be a function of (params, batch), got {type(loss_fn).__name__}.")
    given = batch_argnums if isinstance(batch_argnums, Sequence) else [batch_argnums]
    batches = tuple(_checks.static_integer("batch_argnums", number, 1) for number in given)
    gradient = _Gradient(loss_fn, Workers.of(mesh, axis_name), has_aux, batches, per_worker_params, average)
    run = jax.jit(gradient.run)

    def grad_fn(params: Any, *args: Any, weight: Any = None, model_state: Any = None, **keywords: Any) -> Any:
        arguments = gradient.checked(params, args, keywords, weight, model_state)
        try:
            return run(*arguments)
        except (TypeError, ValueError) as error:
            error.add_note(
                "loss_fn runs on one worker. It gets a part of the arguments in batch_argnums and the whole of the "
                f"others, and the shardings that it names must leave out {axis_name!r}."
            )
            raise

    return grad_fn


def named_outputs(output: Any, has_model_state: bool, has_aux: bool) -> dict[str, Any]:
    """What a loss returned, by name."""
    names = ["loss"] + ["model_state"] * has_model_state + ["aux"] * has_aux
    values = output if isinstance(output, tuple) else (output,)
    if len(values) != len(names):
        raise TypeError(
            f"loss_fn must return ({', '.join(names)}), but it returned {len(values)} value(s). It returns "
            "model_state if it is given one, and aux with has_aux=True."
        )
    if jnp.ndim(values[0]):
        raise TypeError(
            f"loss_fn must return a scalar, the mean over its batch, but got shape {values[0].shape}."
        )
    return dict(zip(names, values, strict=True))


def like_model_state(new: Any, old: Any) -> Any:
    """Holds the returned model state to the shapes and dtypes of the one given."""
    given, returned = (jax.tree.map(jnp.shape, tree) for tree in (old, new))
    if jax.tree.structure(old) != jax.tree.structure(new) or jax.tree.leaves(given) != jax.tree.leaves(
        returned
    ):
        raise TypeError(f"loss_fn was given a model_state of shapes {given}, but returned {returned}.")
    return jax.tree.map(lambda a, b: a if jnp.result_type(a) == b.dtype else jnp.astype(a, b.dtype), new, old)


def _unless_spoiled(loss: Array, new: Array, old: Array) -> Array:
    """A bad batch shows in the loss, and its step may be skipped. Statistics would keep its NaN for ever."""
    return jnp.where(jnp.isfinite(loss), new, old) if jnp.issubdtype(old.dtype, jnp.inexact) else new


@dataclasses.dataclass(frozen=True, eq=False)
class _Gradient:
    loss_fn: Callable[..., Any]
    workers: Workers
    has_aux: bool
    batch_argnums: tuple[int, ...]
    per_worker_params: bool
    average: bool

    def checked(
        self, params: Any, args: tuple[Any, ...], keywords: Any, weight: Any, model_state: Any
    ) -> Any:
        """The arguments of `run`."""
        workers = self.workers
        if not self.batch_argnums or max(self.batch_argnums) > len(args):
            raise TypeError(
                f"batch_argnums is {self.batch_argnums}, but the call has {len(args) + 1} positional argument(s). "
                "Pass the parameters and the batch by position."
            )
        whole = "If it is a part of the batch, pass it by position and list that in batch_argnums."
        args = tuple(
            self._batch(x)
            if i in self.batch_argnums
            else placement.common(x, f"Argument {i}", workers, whole)
            for i, x in enumerate(args, 1)
        )
        return (
            placement.parameters(params, workers, self.per_worker_params),
            *hide_constants((args, placement.common(keywords, "keywords", workers, whole))),
            weights.checked(weight, workers),
            placement.by_worker(model_state, "model_state", workers, "Make it by jaxgrad.replicate."),
        )

    def _batch(self, batch: Any) -> Any:
        workers = self.workers
        for path, x in jax.tree.leaves_with_path(batch):
            if getattr(x, "ndim", 0) and (not len(x) or len(x) % workers.count):
                raise ValueError(
                    f"batch{jax.tree_util.keystr(path)} has {len(x)} examples, which do not divide among "
                    f"{workers.count} workers. Pad it to a multiple, and pass the mask as weight=."
                )
        fix = f"Use jax.device_put(batch, jax.NamedSharding(mesh, jax.P({workers.names + workers.within})))."
        return placement.split(batch, "batch", workers, fix)

    def run(self, params: Any, args: tuple[Any, ...], keywords: Any, weight: Any, model_state: Any) -> Any:
        """The loss's outputs and the gradients."""
        split = tuple(
            jax.tree.map(lambda x, i=i: i in self.batch_argnums and x.ndim > 0, arg)
            for i, arg in enumerate(args, 1)
        )
        mapped = self.workers.map(
            self._on_worker,
            (self.per_worker_params, split, False, weights.is_split(weight), True),
            (False, True, True),
        )
        means, own, grads = mapped(params, args, keywords, weight, model_state)
        outputs = jax.tree.map(lambda a, b: b if a is None else a, means, own, is_leaf=lambda x: x is None)
        return outputs if len(outputs) > 1 else outputs[0], grads

    def _on_worker(
        self, params: Any, args: tuple[Any, ...], keywords: Any, weight: Any, model_state: Any
    ) -> Any:
        worker, old, weight = lax.axis_index(self.workers.names), drop_axis(model_state), weights.own(weight)

        def own_keys(tree: Any, is_batch: bool = False, is_raw: bool = False) -> Any:
            def one(x: Array) -> Array:
                if (is_batch and x.ndim) or not (is_key(x) or (is_raw and x.dtype == jnp.uint32)):
                    return x
                return jax.vmap(one)(x) if x.ndim > (not is_key(x)) else jax.random.fold_in(x, worker)

            return show_constants(jax.tree.map(one, tree))

        args = tuple(own_keys(x, is_batch=i in self.batch_argnums) for i, x in enumerate(args, 1))
        keywords = {name: own_keys(x, is_raw=name == "key") for name, x in keywords.items()}
        keywords |= {} if old is None else {"model_state": keys.folded(old, worker)}

        def loss_of(params: Any) -> tuple[Array, dict[str, Any]]:
            outputs = named_outputs(self.loss_fn(params, *args, **keywords), old is not None, self.has_aux)
            return outputs.pop("loss"), outputs

        (loss, rest), grads = jax.value_and_grad(loss_of, has_aux=True)(
            drop_axis(params) if self.per_worker_params else params
        )
        new = keys.unfolded(like_model_state(rest.get("model_state"), old), old, worker)
        new = jax.tree.map(functools.partial(_unless_spoiled, loss), new, old)
        reported = loss, jax.tree.map(lambda x: x if is_key(x) else jnp.asarray(x), rest.get("aux"))
        if (
            weight is not None
        ):  # A mean over nothing is NaN, and must reach neither the optimizer nor the statistics.
            (reported, grads), new = or_zeros(weight != 0, (reported, grads)), select(weight != 0, new, old)

        def is_averaged(x: Array) -> bool:
            return self.average and not x.ndim and not is_key(x)

        means = self._mean(jax.tree.map(lambda x: x if is_averaged(x) else None, reported), weight)
        own = add_axis(jax.tree.map(lambda x: None if is_averaged(x) else x, reported))

        def as_returned(reported: Any, model_state: Any) -> tuple[Any, ...]:
            return reported[0], *[model_state] * (old is not None), *[reported[1]] * self.has_aux

        return as_returned(means, None), as_returned(own, add_axis(new)), add_axis(grads)

    def _mean(self, tree: Any, weight: Array | None) -> Any:
        """Of scalars, which travel as one buffer."""
        scalars, structure = jax.tree.flatten(tree)
        if not scalars:
            return tree
        dtype = jnp.result_type(jnp.float32, *scalars)
        packed = jnp.stack([jnp.asarray(x, dtype) for x in [*scalars, 1]])
        sums = lax.psum(packed if weight is None else packed * weight, self.workers.names)
        means = sums[:-1] / jnp.where(sums[-1] == 0, 1, sums[-1])
        return structure.unflatten(
            x if jnp.iscomplexobj(old) else x.real for x, old in zip(means, scalars, strict=True)
        )
