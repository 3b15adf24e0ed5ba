"""Prints a table of what one compiler makes of each recipe and scheme: `H100` or `v5e`."""

import dataclasses
import sys
from collections.abc import Iterator, Mapping

import optax

import jaxgrad
from benchmarks import models, report
from benchmarks.accelerators import programs
from benchmarks.accelerators.compilers import Compiled, compile_for
from benchmarks.schemes import SCHEMES

_ADAMW = optax.adamw(1e-3)
_ON_AXIS = {"axis_name": programs.AXIS}
_OTHER_RECIPES = {
    "shared_rmsprop(density=0.0175)": jaxgrad.shared_rmsprop(1e-3, density=0.0175, iid=True, **_ON_AXIS),
    "diloco(adamw, 16)": jaxgrad.diloco(_ADAMW, 16, iid=True, **_ON_AXIS),
    "muloco": jaxgrad.muloco(1e-3, iid=True, **_ON_AXIS),
}
_ROUNDS = 3


def _counts(slow: Mapping[str, int]) -> str:
    return "/".join(str(slow.get(kind, 0)) for kind in programs.SLOW)


def _steady(target: str, tx: optax.GradientTransformation, shapes: models.Shapes, workers: int) -> Compiled:
    """With the median of a few compile times."""
    runs = [compile_for(target, tx, shapes, workers) for _ in range(_ROUNDS)]
    return dataclasses.replace(runs[0], seconds=sorted(run.seconds for run in runs)[_ROUNDS // 2])


def _cases() -> Iterator[tuple[str, models.Shapes, list[tuple[str, optax.GradientTransformation, int]]]]:
    default = jaxgrad.shared_rmsprop(1e-3, iid=True, **_ON_AXIS)
    for model, shapes in models.MODELS.items():
        yield model, shapes(), [("shared_rmsprop", default, workers) for workers in (4, 16)]
    others = [(name, tx, 4) for name, tx in _OTHER_RECIPES.items()]
    for name, scheme in SCHEMES.items():
        others += [(name, jaxgrad.share(scheme, **_ON_AXIS), workers) for workers in (4, 16, 64)]
        if not scheme.codec.additive:
            others.append((f"{name}, all_to_all", jaxgrad.share(scheme, method="all_to_all", **_ON_AXIS), 64))
    yield "4096 × 4096", models.one_leaf(), others


def main(target: str) -> None:
    head = [
        "Leaves",
        "Work",
        "Workers",
        "Estimate",
        "Temporaries",
        "Compiling",
        "Left out",
        "In the TPU export",
    ]
    lines = []
    for model, shapes, cases in _cases():
        peer = _steady(target, _ADAMW, shapes, 1)
        facts = [
            f"{peer.estimate_us:,.0f} µs",
            f"{peer.temporaries:.2f}×",
            f"{peer.seconds:.1f} s",
            _counts(peer.slow),
        ]
        lines.append(
            [model, "`optax.adamw`", "1", *facts, _counts(programs.slow_in_export(_ADAMW, shapes, 1))]
        )
        for name, tx, workers in cases:
            own = (_steady if model in models.MODELS else compile_for)(target, tx, shapes, workers)
            facts = [
                f"{own.estimate_us / peer.estimate_us:.2f}×",
                f"{own.temporaries:.2f}×",
                f"{own.seconds:.1f} s, {own.seconds / peer.seconds:.1f}×",
                _counts(own.slow),
                _counts(programs.slow_in_export(tx, shapes, workers)),
            ]
            lines.append([model, f"`{name}`", str(workers), *facts])
            print(*lines[-1], sep=" | ", file=sys.stderr)
    print(report.markdown(head, lines))


if __name__ == "__main__":
    main(sys.argv[1])
