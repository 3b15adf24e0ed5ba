"""What a compiled step really sends."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax

from jaxgrad._measure import hlo
from jaxgrad._measure.collectives import IN_COND, IN_UNKNOWN_LOOP, Collective, find_collectives
from jaxgrad._measure.text import format_bytes, table
from jaxgrad._measure.units import parse_bytes

_CAVEATS = {
    IN_COND: "A cond is counted as if its costliest branch ran at every step.",
    IN_UNKNOWN_LOOP: "A loop of unknown length is counted as one pass, so the step may send more.",
}


@dataclass(frozen=True, repr=False)
class Traffic:
    """The result of `traffic`. Print it for a table.

    Attributes:
        collectives: Each collective of the compiled program, in order.
        devices: How many devices the program runs on.
    """

    collectives: tuple[Collective, ...]
    devices: int

    @property
    def bytes_per_worker(self) -> float:
        """The bytes that one worker sends per step. NaN if a collective could not be read.

        A window of `accumulate` or `local_steps` counts as its average per step, any other `cond`
        as its costliest branch, and a loop of unknown length as one pass.
        """
        return math.fsum(each.bytes_per_worker for each in self.collectives)

    def assert_at_most(self, budget: float | str) -> None:
        """Raises `AssertionError`, with the table, unless the step is sure to stay within a budget.

        Args:
            budget: Bytes that one worker may send per step: a number, or a text such as `"2 MB"`.
        """
        __tracebackhide__ = True  # pytest then points at the caller's line.
        limit = parse_bytes(budget, "budget")
        sent = self.bytes_per_worker
        if math.isnan(sent):
            problem = "a collective could not be read"
        elif sent > limit:
            problem = f"a worker sends {sent:,.0f} bytes per step"
        elif any(IN_UNKNOWN_LOOP in each.conditions for each in self.collectives):
            problem = f"a collective is {IN_UNKNOWN_LOOP}"
        else:
            return
        raise AssertionError(f"the budget is {limit:,.0f} bytes, but {problem}\n\n{self}")

    def __repr__(self) -> str:
        if not self.collectives:
            where = "one device" if self.devices == 1 else f"{self.devices} devices"
            return f"No collectives in this program, which runs on {where}: a worker sends 0 B per step."
        always = [each for each in self.collectives if not each.conditions]
        sometimes = [each for each in self.collectives if each.conditions]
        parts = [_table(always)] if always else []
        if sometimes:
            parts.append(f"Not at every step:\n{_table(sometimes)}")
        if math.isnan(self.bytes_per_worker):
            total = "The total is unknown, because a collective could not be read."
        else:
            total = f"A worker sends {format_bytes(self.bytes_per_worker)} per step."
        met = {condition for each in sometimes for condition in each.conditions}
        parts.append("\n".join([total, *(text for key, text in _CAVEATS.items() if key in met)]))
        return "\n\n".join(parts)


def traffic(fn: Any, /, *args: Any, **kwargs: Any) -> Traffic:
    """Reads what a step sends between devices from its compiled program, without running it.

    Of `n` workers that each put in `p` bytes, one sends `2·(n−1)/n·p` in an all-reduce, `(n−1)·p` in an all-gather,
    `(n−1)/n·p` in a reduce-scatter or all-to-all, and `p` in a permute, broadcast or send. A tuple counts all its
    arrays, an asynchronous pair counts once, and of unequal groups the largest counts.

    A loop whose length the compiler has recorded counts for each pass, and any other once. A window counts `1/every`
    times, so early flushes send more. Any other `cond` counts as its costliest branch. The table shows the last three
    apart. What cannot be read, such as a ragged all-to-all or a custom call marked as a collective, is listed as
    `unknown` and makes `bytes_per_worker` NaN.

    Example:
        >>> step = jax.pmap(lambda x: jax.lax.pmean(x, "workers"), axis_name="workers")
        >>> report = jaxgrad.traffic(step, jax.ShapeDtypeStruct((4, 1000), "float32"))
        >>> report.bytes_per_worker
        6000.0
        >>> report.assert_at_most("10 kB")

    Args:
        fn: Any JAX function, under `jit`, `pmap` or `shard_map` or not. The result of
            `jit(fn).lower(...)` or of its `.compile()` works too, with no arguments.
        *args: Its arguments, as arrays or `jax.ShapeDtypeStruct`s. None is read or donated.
        **kwargs: Its keyword arguments.

    Returns:
        A report with `.bytes_per_worker`, `.collectives` and `.assert_at_most(budget)`, which
        prints as a table. `.devices` is the program's number of devices. Each collective has `kind`, `dtype`,
        `entries`, `group_size`, `bytes_per_run`, `runs_per_step`, `bytes_per_worker`, `conditions`, `source`,
        `op_name` and `note`. A budget is bytes, or a text such as `"8 MB"` or `"64 KiB"`. It also fails if no
        bound can be proved: for an `unknown` collective, or one in a loop of unknown length.
    """
    if isinstance(fn, jax.stages.Lowered | jax.stages.Compiled):
        if args or kwargs:
            raise TypeError("fn is already lowered for its arguments: call traffic(fn) without them")
    elif callable(fn):
        jitted: Any = fn if hasattr(fn, "lower") else jax.jit(fn)
        fn = jitted.lower(*args, **kwargs)
    else:
        raise TypeError(f"fn must be a function, not {type(fn).__name__}: write traffic(step, *args)")
    compiled = fn if isinstance(fn, jax.stages.Compiled) else fn.compile()
    return read_traffic(compiled.as_text() or "")


def read_traffic(hlo_text: str) -> Traffic:
    """The report for the text of a compiled program."""
    program = hlo.parse(hlo_text)
    return Traffic(tuple(find_collectives(program)), program.partitions * program.replicas)


def _table(collectives: Sequence[Collective]) -> str:
    header = ("collective", "dtype", "entries", "group", "sends", "runs", "per step", "source", "")
    rows = [
        (
            each.kind,
            each.dtype,
            f"{each.entries:,}",
            str(each.group_size or "?"),
            format_bytes(each.bytes_per_run),
            f"{each.runs_per_step:g}",
            format_bytes(each.bytes_per_worker),
            os.path.basename(each.source) or "?",
            ", ".join(filter(None, (*each.conditions, each.note))),
        )
        for each in collectives
    ]
    return table(header, rows, align="llrrrrrll")
