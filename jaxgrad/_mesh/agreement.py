"""Which results of a traced update are the same on every worker, and which never meet the other workers' gradients.

`shard_map`'s own checks cannot tell: a state with a copy for each worker counts as differing, even if it never does.
"""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

from jax.extend import core

from jaxgrad._exchange.axes import EXCHANGES, exchanged_over, names

# What is known of a value: the names of the axes along which it may differ, and these marks.
Marks = frozenset[Hashable]
GRADIENT = object()  # It depends on a gradient,
EXCHANGED = object()  # and on one that has been exchanged.
STALLS = object()  # It comes of an exchange that only some workers may enter.
_SCRATCH = object()  # See `conditional.scratch_buffer`.
_FINITE_ALIKE = object()  # See `apply_if_finite.finite_on_all_or_none`.


@dataclasses.dataclass(frozen=True)
class Common:
    """The mark of what depends on a constant array or an argument that all workers have, which `index` may name."""

    index: int | None = None


@dataclasses.dataclass(frozen=True)
class Drawn:
    """The mark of what depends on random numbers from a key that is `Common` and differs along no axis."""

    index: int | None


_DRAWS = ("random_bits", "random_gamma")
_SAME_FOR_ALL = ("psum", "pmax", "pmin", "all_gather")
_ONE_FOR_ONE = ("optimization_barrier", "fence")


def repeated(jaxpr: Any, inputs: Sequence[Marks], carry: slice) -> list[Marks]:
    """The marks of a function's results over any number of calls, where the first few are its inputs at `carry`."""
    inputs = list(inputs)
    closed_over: list[Marks] = [frozenset()] * (len(jaxpr.invars) - len(inputs))  # Tracers, which come first.
    while True:
        results = follow(jaxpr, closed_over + inputs)
        merged = [a | b for a, b in zip(inputs[carry], results, strict=False)]
        if merged == inputs[carry]:
            return merged + results[len(merged) :]
        inputs[carry] = merged


def follow(jaxpr: Any, inputs: Sequence[Marks]) -> list[Marks]:
    """The marks of a function's results, given those of its inputs."""
    known: dict[Any, Marks] = dict.fromkeys(jaxpr.constvars, frozenset([Common()]))
    known.update(zip(jaxpr.invars, inputs, strict=True))

    def read(variables: Sequence[Any]) -> list[Marks]:
        return [frozenset() if isinstance(x, core.Literal) else known.get(x, frozenset()) for x in variables]

    for equation in jaxpr.eqns:
        known.update(zip(equation.outvars, _results(equation, read(equation.invars)), strict=True))
    return read(jaxpr.outvars)


def _results(equation: Any, inputs: list[Marks]) -> list[Marks]:
    params: Any = equation.params
    kind, count = equation.primitive.name, len(equation.outvars)
    every = frozenset().union(*inputs) - {_SCRATCH, _FINITE_ALIKE}
    inner: list[Any] = list(core.jaxprs_in_params(params))
    if params.get("name") == "gather_by_permutes":
        axes = tuple(follow(inner[0], [frozenset()])[0])  # Those of its permutations.
        return [every - set(axes) | ({EXCHANGED} if GRADIENT in every else set())]
    if params.get("name") == "scratch_buffer":
        return [every | {_SCRATCH}]
    if params.get("name") == "finite_on_all_or_none":
        return [every | {_FINITE_ALIKE}] * count
    if kind == "is_finite" and _FINITE_ALIKE in inputs[0]:
        return [frozenset()]
    if kind.startswith((*_SAME_FOR_ALL, *EXCHANGES, "axis_index")):
        axes = frozenset(names(params.get("axis_name", params.get("axes"))))
        every |= {EXCHANGED} if GRADIENT in every and kind.startswith(EXCHANGES) else set()
        return [every - axes if kind.startswith(_SAME_FOR_ALL) else every | axes] * count
    if kind in _DRAWS and not any(isinstance(mark, str) for mark in inputs[0]):
        return [every | {Drawn(mark.index) for mark in inputs[0] if isinstance(mark, Common)}] * count
    if kind in _ONE_FOR_ONE:
        return inputs
    if kind == "cond":
        branches = [follow(branch, inputs[1:]) for branch in inner]
        stalls = GRADIENT in inputs[0] and any(inputs[0] & set(exchanged_over(each)) for each in inner)
        return [inputs[0].union(*each, [STALLS] * stalls) for each in zip(*branches, strict=True)]
    if kind == "while":
        split, body = params["cond_nconsts"], params["body_jaxpr"].jaxpr
        start = [each - {_SCRATCH} for each in inputs[split:]]
        carry = repeated(body, start, slice(-count, None))
        (goes_on,) = follow(params["cond_jaxpr"].jaxpr, inputs[:split] + carry)
        if any(_SCRATCH in each for each in inputs):  # It runs at most once, and those count only if it does.
            ends = zip(inputs[-count:], follow(body, start), carry, strict=True)
            carry = [made if _SCRATCH in given else either for given, made, either in ends]
        return [each | goes_on for each in carry]
    if len(inner) != 1 or (len(inner[0].invars), len(inner[0].outvars)) != (len(inputs), count):
        return [every] * count
    if kind == "scan":  # The constants and the carry have the same rank inside as outside.
        end = sum(a.aval.ndim == b.aval.ndim for a, b in zip(equation.invars, inner[0].invars, strict=True))
        carried = sum(
            a.aval.ndim == b.aval.ndim for a, b in zip(equation.outvars, inner[0].outvars, strict=True)
        )
        return repeated(inner[0], inputs, slice(end - carried, end))
    return follow(inner[0], inputs)
