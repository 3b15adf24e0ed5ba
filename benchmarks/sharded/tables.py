"""Prints the rows for one compiler: `CPU` or `H100`. The times are CPU seconds, over all threads."""

import dataclasses
import functools
import sys
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import P

import jaxgrad
from benchmarks.accelerators import compilers
from benchmarks.sharded.llama import Llama

_WORKERS, _FSDP = "workers", "fsdp"
_SMALL = Llama(stacked=True, layers=16, width=1024, key_width=256, hidden=3584, vocabulary=8192)
HEAD = [
    "Model",
    "Workers × devices",
    "Compiler",
    "Temporaries",
    "Memory on a device",
    "Compiling",
    "Between workers",
]


@dataclasses.dataclass(frozen=True)
class _Figures:
    temporaries: float
    memory: float
    seconds: float
    between: float


def compiled(
    model: Llama, mesh: Any, length: int, tx: optax.GradientTransformation | None
) -> tuple[Any, float]:
    """The step with a sequence for each device, and the CPU's seconds to compile it. No `tx` is dense AdamW."""
    params = model.shapes(mesh, _FSDP)
    if tx is None:
        tx, grad_fn = (
            optax.adamw(1e-3),
            jax.value_and_grad(functools.partial(model.loss, batch_axes=mesh.axis_names)),
        )
        count = jax.ShapeDtypeStruct((), jnp.int32, sharding=jax.NamedSharding(mesh, P()))
        state = optax.tree.set(jax.eval_shape(tx.init, params), count=count, mu=params, nu=params)
    else:
        tx = jaxgrad.on_mesh(tx, mesh, axis_name=_WORKERS)
        grad_fn = jaxgrad.value_and_grad(
            functools.partial(model.loss, batch_axes=(_FSDP,)), mesh, axis_name=_WORKERS
        )
        state = tx.init(params)

    def step(params: Any, state: Any, batch: jax.Array) -> Any:
        loss, grads = grad_fn(params, batch)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss

    batch = jax.ShapeDtypeStruct(
        (mesh.size, length + 1), jnp.int32, sharding=jax.NamedSharding(mesh, P(mesh.axis_names))
    )
    jax.clear_caches()
    start = time.process_time()
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        program = jax.jit(step, donate_argnums=(0, 1)).lower(params, state, batch).compile()
    return program, time.process_time() - start


def _measured(program: Any, seconds: float) -> _Figures:
    sizes = program.memory_analysis()
    kept = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    between = jaxgrad.traffic(program).between_workers(_WORKERS)
    return _Figures(sizes.temp_size_in_bytes, kept + sizes.temp_size_in_bytes, seconds, between)


def _row(name: str, model: Llama, shape: tuple[int, int], length: int, target: str) -> str:
    devices = jax.devices() if target == "CPU" else compilers.described_devices(target, shape[0] * shape[1])
    mesh = jax.sharding.Mesh(np.reshape(devices, shape), (_WORKERS, _FSDP))
    recipe = jaxgrad.shared_rmsprop(1e-3, axis_name=_WORKERS, iid=True)
    dense, ours = (_measured(*compiled(model, mesh, length, tx)) for tx in (None, recipe))
    cells = [
        name,
        f"{shape[0]} × {shape[1]}",
        target,
        f"{ours.temporaries / 1e9:.2f} GB, {ours.temporaries / dense.temporaries:.2f}×",
        f"{ours.memory / 1e9:.2f} GB, {ours.memory / dense.memory:.2f}×",
        f"{ours.seconds:.0f} s, {ours.seconds / dense.seconds:.1f}×",
        f"{ours.between / 1e6:,.1f} MB, {dense.between / ours.between:.0f}× fewer",
    ]
    return f"| {' | '.join(cells)} |"


def main(target: str) -> None:
    jax.config.update("jax_num_cpu_devices", 8)
    print(_row("235M, stacked", _SMALL, (2, 4), 128, target), flush=True)
    models = {"stacked": Llama(True), "stacked, float32": Llama(True, "float32"), "291 leaves": Llama(False)}
    for name, model in models.items() if target == "H100" else ():
        print(_row(f"Llama-8B, {name}", model, (4, 8), 2048, target), flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
