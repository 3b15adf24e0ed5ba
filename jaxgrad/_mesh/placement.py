"""Checks that arrays lie where they should, so that none crosses between workers unasked."""

import re
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.interpreters import ad, batching, mlir
from jax.sharding import NamedSharding

from jaxgrad._checks import is_traced
from jaxgrad._mesh.workers import Workers, axes_of

# For each dimension, the mesh axes that it is split over.
Spec = list[tuple[str, ...]]


def _lower(context: Any, x: Any, *, check: Callable[[Spec], None]) -> list[Any]:
    if isinstance(x.owner, ir.Block):
        attributes, number = x.owner.owner.attributes, ir.BlockArgument(x).arg_number
        text = str(ir.ArrayAttr(attributes["arg_attrs"])[number]) if "arg_attrs" in attributes else ""
        if found := re.search(r"sdy\.sharding<.*?, \[(\{.*?)\]", text):
            check([tuple(re.findall(r'"(.*?)"', entry)) for entry in re.findall(r"\{(.*?)\}", found[1])])
    return [x]


# The identity. How an argument of `jit` lies on Auto axes is known only when the program is lowered. Nothing of this
# is left in the program, whereas `inspect_array_sharding` would keep it from being cached or exported.
_checked = Primitive("checked_sharding")
_checked.def_impl(lambda x, check: x)
_checked.def_abstract_eval(lambda x, check: x)
ad.primitive_jvps[_checked] = lambda xs, tangents, check: (xs[0], tangents[0])
batching.primitive_batchers[_checked] = lambda xs, axes, check: (xs[0], axes[0])
mlir.register_lowering(_checked, _lower, cacheable=False)


def _require(tree: Any, name: str, workers: Workers, fault: Callable[[Spec], str | None]) -> Any:
    def one(path: Any, x: Any) -> Any:
        def check(spec: Spec) -> None:
            spec = [tuple(axis for axis in entry if workers.mesh.shape.get(axis) != 1) for entry in spec]
            is_on_mesh = all(axis in workers.mesh.shape for entry in spec for axis in entry)
            if is_on_mesh and (message := fault(spec or [()])):
                shown = ", ".join(
                    repr(entry if len(entry) > 1 else next(iter(entry), None)) for entry in spec
                )
                raise ValueError(f"{name}{jax.tree_util.keystr(path)} is sharded as P({shown}), {message}")

        if workers.count == 1 or not getattr(x, "ndim", 0) or not x.size:
            return x
        if is_traced(x) and not set(workers.names) <= set(workers.mesh.explicit_axes):
            return _checked.bind(x, check=check)
        sharding = jax.typeof(x).sharding if is_traced(x) else getattr(x, "sharding", None)
        if isinstance(sharding, NamedSharding) and not sharding.mesh.empty:
            check([axes_of(entry) for entry in sharding.spec])
        return x

    return jax.tree.map_with_path(one, tree)


def common(tree: Any, name: str, workers: Workers, fix: str) -> Any:
    """The tree, if every worker has the whole of each array."""

    def fault(spec: Spec) -> str | None:
        if any(axis in workers.names for entry in spec for axis in entry):
            return (
                f"so all of it would cross between the workers of {workers.axis_name!r} on every step. {fix}"
            )
        return None

    return _require(tree, name, workers, fault)


def split(tree: Any, name: str, workers: Workers, fix: str) -> Any:
    """The tree, if each array's first axis is split among the workers."""
    names = tuple(axis for axis in workers.names if workers.mesh.shape[axis] > 1)
    message = f"but its first axis must be split over the workers of {workers.axis_name!r} first. {fix}"
    return _require(tree, name, workers, lambda spec: None if spec[0][: len(names)] == names else message)


def by_worker(tree: Any, name: str, workers: Workers, fix: str) -> Any:
    """The tree, if each array has a leading worker axis."""
    for path, x in jax.tree.leaves_with_path(tree):
        if (shape := getattr(x, "shape", ()))[:1] != (workers.count,):
            raise ValueError(
                f"{name}{jax.tree_util.keystr(path)} has the shape {shape}, without a leading axis of "
                f"{workers.count} workers. {fix}"
            )
    return split(tree, name, workers, fix)


def parameters(params: Any, workers: Workers, per_worker: bool) -> Any:
    """The parameters, if they are as `per_worker_params` says."""
    if per_worker:
        return by_worker(
            params, "params", workers, "With per_worker_params=True, make them by jaxgrad.replicate."
        )
    fix = (
        f"Shard the parameters only over the other axes, {workers.within}, and check axis_name. If they have a "
        "worker axis, pass per_worker_params=True."
    )
    return common(params, "params", workers, fix)
