"""The note in a checkpoint by which a resumed run sees that its program has changed."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
from jax.sharding import Mesh

from jaxgrad._train import turns
from jaxgrad._train.meetings import Turn
from jaxgrad._train.programs import Program


def note(program: Program, turn: Turn, mesh: Mesh) -> dict[str, Any]:
    """Describes a run by the program of one step."""
    batches = [[process, *batch] for process, batch in turn.batches.items()]
    return {
        "setting": _setting(mesh),
        "batches": batches,
        "digest": program.digest(),
        "numbers": program.numbers(),
    }


def _setting(mesh: Mesh) -> str:
    """What else changes a program."""
    return f"jax {jax.__version__}, {jax.process_count()} processes, {mesh.size} devices"


def warn_if_changed(
    saved: dict[str, Any], own: dict[str, Any] | None, trace: Callable[[Any], Any], mesh: Mesh, path: Path
) -> None:
    """Compares a checkpoint's note with this run's. If there is none for the same batch, it traces the step anew."""
    if saved["setting"] != _setting(mesh):
        return
    if own is None or own["batches"] != saved["batches"]:
        turn = Turn({process: (size, form) for process, size, form in saved["batches"]}, [], 0.0)
        size, form = turn.batches.get(jax.process_index(), (0, saved["batches"][0][2]))
        if not turns.is_plain(form):
            return
        try:
            own = note(Program(trace(turns.placed(turn, turns.zeros(size, form), None, mesh))), turn, mesh)
        except Exception:  # A loss that cannot take the saved run's batch is another loss.
            own = {"digest": None, "numbers": saved["numbers"]}
    if own["digest"] != saved["digest"] and jax.process_index() == 0:
        old, new = (
            sorted(set(a["numbers"]) - set(b["numbers"]))[:5] for a, b in [(saved, own), (own, saved)]
        )
        numbers = f" It had the constants [{', '.join(old)}] where this one has [{', '.join(new)}]."
        warnings.warn(
            f"{path} was saved by a run with another recipe or loss.{numbers if old or new else ''} If it is "
            "another job's, give this one its own folder.",
            stacklevel=1,
        )
