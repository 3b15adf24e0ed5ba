"""What is measured on an accelerator, be it real or described, and the table of the results."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import NamedTuple

import optax

import jaxgrad
from benchmarks import models, report
from benchmarks.accelerators.programs import AXIS
from benchmarks.schemes import SCHEMES

ADAMW, MUON, ONE_LEAF = "`optax.adamw`", "`optax.contrib.muon`", "4096 × 4096"
LEAVES = {**models.MODELS, ONE_LEAF: models.one_leaf}


class Case(NamedTuple):
    """An update among so many workers. With None there is no exchange and no worker axis."""

    name: str
    make: Callable[[], optax.GradientTransformation]
    workers: int | None = None
    also_correcting: bool = False  # Whether it is also timed while it corrects for different data.


@dataclasses.dataclass(frozen=True)
class Figures:
    """Of one update and its application. `temporaries` is in units of the parameters."""

    mean_us: float
    slowest_us: float
    operations: float  # In matrix products.
    temporaries: float
    compile_seconds: float
    correcting_us: float | None = None


def _shared(recipe: Callable[..., optax.GradientTransformation], workers: int, **options: object) -> Case:
    name = f"`{recipe.__name__}`" + "".join(f", `{key}={value}`" for key, value in options.items())
    return Case(name, functools.partial(recipe, 1e-3, axis_name=AXIS, **options), workers, not options)


def cases(leaves: str) -> list[Case]:
    """AdamW comes first."""
    adamw = Case(ADAMW, functools.partial(optax.adamw, 1e-3))
    if leaves == ONE_LEAF:
        share = functools.partial(functools.partial, jaxgrad.share, axis_name=AXIS)
        return [adamw, *(Case(f"`{name}`", share(scheme), 4) for name, scheme in SCHEMES.items())]
    return [
        adamw,
        Case(MUON, functools.partial(optax.contrib.muon, 1e-3)),
        _shared(jaxgrad.shared_soap, 4),
        _shared(jaxgrad.shared_soap, 16, iid=True),
        Case("`island_soap`, between messages", functools.partial(jaxgrad.island_soap, 1e-3)),
        _shared(jaxgrad.shared_rmsprop, 4),
        *(_shared(jaxgrad.shared_rmsprop, workers, iid=True) for workers in (4, 16, 64)),
    ]


def table(leaves: str, results: Iterable[tuple[Case, Figures]]) -> str:
    """Times are multiples of the first result's."""
    results = list(results)
    unit = results[0][1].mean_us

    def line(case: Case, x: Figures) -> list[str]:
        gflop = round(x.operations / 1e9)
        return [
            case.name,
            str(case.workers or ""),
            f"{x.mean_us:,.0f} µs" if case.name == ADAMW else f"{x.mean_us / unit:.2f}×",
            f"{x.slowest_us / unit:.2f}×" if gflop else "",
            f"{x.correcting_us / unit:.2f}×" if x.correcting_us else "",
            f"{gflop:,}" if gflop else "",
            f"{x.temporaries:.2f}×",
            f"{x.compile_seconds:.1f} s",
        ]

    head = [
        leaves,
        "Workers",
        "Time",
        "Slowest step",
        "While correcting",
        "GFLOP",
        "Temporaries",
        "Compiling",
    ]
    lines = [line(*result) for result in results]
    used = [i for i in range(len(head)) if any(cells[i] for cells in lines)]
    return report.markdown([head[i] for i in used], [[cells[i] for i in used] for cells in lines])
