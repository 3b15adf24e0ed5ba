"""Finds the collectives of a compiled program, what each one sends and how often it runs."""

import math
import re
import sysconfig
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from jaxgrad._kernels.conditional import SCOPE
from jaxgrad._measure import hlo
from jaxgrad._measure.groups import (
    POINT_TO_POINT,
    RING_MULTIPLES,
    Axes,
    Groups,
    MeshShape,
    axes_of,
    read_groups,
)

_OTHER_COMMUNICATION = re.compile(
    r'\b(replica_groups|source_target_pairs)=|has_communication\\?": ?true'
    r'|custom_call_target="(?!AsyncCollective)[^"]*(?i:nccl|nvshmem|mpi_|collective|all_?(reduce|gather|to_?all))'
)
WINDOW = re.compile(rf"{SCOPE}(\d+)\)*/while$")
_USE_CPUS = "Compile the step for a mesh of the same shape on virtual CPU devices (jax_num_cpu_devices)."
LIBRARY_FOLDERS = (str(Path(__file__).parents[1]), *map(sysconfig.get_path, ("purelib", "stdlib")))

AT_FLUSH = "at a flush"
IN_COND = "under a cond"
IN_UNKNOWN_LOOP = "in a loop of unknown length"


@dataclass(frozen=True)
class Collective:
    """One collective of a compiled step.

    Attributes:
        kind: XLA's name for it, such as `"all-reduce"`.
        dtype: The dtype on the wire. A tuple of mixed arrays gives several, joined by `+`.
        entries: The entries that one device puts in.
        group_size: The devices in its largest group, or `None` if that could not be read.
        bytes_per_run: What one device sends each time it runs. NaN if that could not be read.
        runs_per_step: How often it is counted in a step: 8 in a scan of 8, 0.25 in a window of 4.
        conditions: What decides whether it runs, outermost first. Empty if it always does.
        source: `file:line` of the code that made it, in the user's own code where possible.
        op_name: JAX's name for it, with the transformations and named scopes around it.
        note: Says if autodiff inserted it or the compiler widened it.
        axes: The mesh axes that its groups span, or `None` if the groups or the mesh could not be read.
    """

    kind: str
    dtype: str
    entries: int
    group_size: int | None
    bytes_per_run: float
    runs_per_step: float
    conditions: tuple[str, ...]
    source: str
    op_name: str
    note: str
    axes: Axes | None = None
    _groups: Groups | None = field(default=None, repr=False)

    @property
    def bytes_per_worker(self) -> float:
        """What it adds to the bytes that one device sends per step."""
        return self.bytes_per_run * self.runs_per_step


class _Cond(NamedTuple):
    """A `cond` whose branch is not known. Which is the costliest depends on the link that is asked about."""

    branches: tuple[tuple["Node", ...], ...]


Node = Collective | _Cond


def find_collectives(program: hlo.Program, mesh: MeshShape | None) -> list[Node]:
    """Every collective that the entry computation can reach, in program order."""
    unvisited = dict(program.computations)

    def walk(name: str) -> list[Node]:
        computation = program.computations[name]
        unvisited.pop(name, None)
        # A TPU spreads a collective over several fusions, and each holds a copy. The one that starts it counts.
        targets = {each.target for each in computation.values()}
        starts = "AsyncCollectiveStart" in targets
        if not starts and ("AsyncCollectiveDone" in targets or name.startswith("async_collective_fusion")):
            return []
        nodes = [found for each in computation.values() for found in visit(each, computation)]
        if starts and not nodes:
            raise ValueError(f"cannot tell what the AsyncCollectiveStart in %{name} sends. {_USE_CPUS}")
        return nodes

    def visit(instruction: hlo.Instruction, computation: hlo.Computation) -> list[Node]:
        opcode = instruction.opcode
        if opcode in ("send", "recv") and "megascale" in instruction.rest:
            raise ValueError(
                f"cannot count what goes between TPU slices, by megascale's {opcode}. {_USE_CPUS}"
            )
        if opcode.endswith(("-done", "-update")) or opcode == "recv":
            return []  # The start of an asynchronous pair, or the send, has been counted.
        if opcode == "while":
            condition, body = (walk_all(instruction.callees(name)) for name in ("condition", "body"))
            return _in_loop(instruction, condition, body)
        if opcode == "conditional":
            branches = instruction.callees("branch_computations", "false_computation", "true_computation")
            return _repeat([_Cond(tuple(tuple(walk(branch)) for branch in branches))], 1, IN_COND)
        if _communicates(instruction):
            return [_read(program, instruction, computation, mesh)]
        return walk_all(instruction.callees("calls", "to_apply", "called_computations"))

    def walk_all(names: list[str]) -> list[Node]:
        return [found for name in names for found in walk(name)]

    nodes = walk(program.entry)
    for name, computation in unvisited.items():
        if any(map(_communicates, computation.values())):
            raise ValueError(f"cannot read the compiled program: %{name} sends, but nothing seems to call it")
    return nodes


def costliest_path(
    nodes: Sequence[Node], cost: Callable[[list[Collective]], float] | None = None
) -> list[Collective]:
    """The collectives, when each `cond` takes its costliest branch. The others' run 0 times."""
    cost = cost or total_bytes
    found = []
    for node in nodes:
        if isinstance(node, Collective):
            found.append(node)
            continue
        branches = [costliest_path(branch, cost) for branch in node.branches]
        costliest = max(branches, key=cost)
        for branch in branches:
            found += branch if branch is costliest else [replace(each, runs_per_step=0.0) for each in branch]
    return found


def total_bytes(collectives: Sequence[Collective]) -> float:
    """What one device sends per step in all of them."""
    return math.fsum(each.bytes_per_worker for each in collectives)


def _communicates(instruction: hlo.Instruction) -> bool:
    if instruction.kind in RING_MULTIPLES or instruction.kind in POINT_TO_POINT:
        return "is_host_transfer=true" not in instruction.rest
    return _OTHER_COMMUNICATION.search(instruction.rest) is not None


def _read(
    program: hlo.Program, instruction: hlo.Instruction, computation: hlo.Computation, mesh: MeshShape | None
) -> Collective:
    kind = instruction.kind
    buffers = hlo.operands(instruction, computation)
    groups = None if kind == "custom-call" else read_groups(program, instruction)
    if kind in POINT_TO_POINT:
        group_size = 2
        multiple = 0 if groups and all(len(set(pair)) == 1 for pair in groups) else 1
    else:
        group_size = max(map(len, groups)) if groups else None
        multiple = RING_MULTIPLES[kind](group_size) if kind in RING_MULTIPLES and group_size else math.nan
    notes = {
        "inserted by autodiff": "transpose(" in instruction.op_name,
        "widened by the compiler": any("_promoted" in name for name in instruction.callees("to_apply")),
    }
    return Collective(
        kind=instruction.target or kind,
        dtype="+".join(dict.fromkeys(buffer.dtype for buffer in buffers)),
        entries=sum(buffer.entries for buffer in buffers),
        group_size=group_size,
        bytes_per_run=multiple * sum(buffer.nbytes for buffer in buffers) if buffers else math.nan,
        runs_per_step=1.0,
        conditions=(),
        source=_source(program, instruction),
        op_name=instruction.op_name,
        note=", ".join(note for note, applies in notes.items() if applies),
        axes=axes_of(groups, mesh) if groups and mesh else None,
        _groups=groups,
    )


def _source(program: hlo.Program, instruction: hlo.Instruction) -> str:
    # Frames from `traffic` outwards say who asked for the report, not who made the collective.
    here = str(Path(__file__).parent)
    frames = list(takewhile(lambda frame: not frame.file.startswith(here), program.stack(instruction)))
    own = [frame for frame in frames if not frame.file.startswith(LIBRARY_FOLDERS)]
    return next((f"{frame.file}:{frame.line}" for frame in own or frames), "")


def _in_loop(loop: hlo.Instruction, condition: list[Node], body: list[Node]) -> list[Node]:
    if window := WINDOW.search(loop.op_name):  # It runs at most once: see `_kernels.conditional`.
        every = int(window[1])
        return (
            body
            if every == 1
            else _repeat(body, every and 1 / every, f"in a window of {every}" if every else AT_FLUSH)
        )
    trips = loop.find(r'known_trip_count\\?": ?\{\\?"n\\?": ?\\?"?(\d+)')
    if trips is None:
        return _repeat(condition + body, 1, IN_UNKNOWN_LOOP)
    return _repeat(condition, int(trips) + 1) + _repeat(body, int(trips))


def _repeat(nodes: Sequence[Node], times: float, *conditions: str) -> list[Node]:
    return [
        replace(node, runs_per_step=node.runs_per_step * times, conditions=conditions + node.conditions)
        if isinstance(node, Collective)
        else _Cond(tuple(tuple(_repeat(branch, times, *conditions)) for branch in node.branches))
        for node in nodes
    ]
