"""The study's tables, its targets and its plot, all from the raw results."""

import dataclasses
from pathlib import Path

import numpy as np

from benchmarks.report import markdown
from benchmarks.study.results import Results
from benchmarks.study.settings import BASELINES, SETTINGS

# Setting, recipe, how many times fewer bytes, and the most percent of loss and points of accuracy lost.
_TARGETS = (
    ("text", "shared_rmsprop", 100, 1, None),
    ("images", "shared_rmsprop", 100, 1, 0.5),
    ("adapters", "shared_rmsprop", 100, 1, 0.5),
    ("adapters12", "shared_rmsprop", 100, 1, 0.5),
    ("text16", "shared_rmsprop", 100, 2, None),
    ("text", "muloco", 1000, 5, None),
)
_SOONER = 3
_PLOTTED = ("text", "images", "adapters", "text16")


@dataclasses.dataclass(frozen=True)
class Row:
    """A recipe at its best rate. The scores are on the test split, one a seed, and NaN if it diverged."""

    recipe: str
    rate: float
    grid: list[float]
    bytes: float
    loss: np.ndarray
    accuracy: np.ndarray


def rows_of(results: Results, setting: str) -> dict[str, Row]:
    """The finished recipes, in the setting's order. Empty until the baselines are finished."""
    rows, seeds = {}, SETTINGS[setting].seeds
    for recipe in SETTINGS[setting].starts:
        for sent in results.find("bytes", setting=setting, recipe=recipe):
            tuned = results.find("tuned", setting=setting, recipe=recipe)[0]
            runs = results.find("run", setting=setting, recipe=recipe)
            best = {run["seed"]: run for run in runs if run["rate"] == tuned["rate"]}
            scores = (np.array([best[seed][key] for seed in seeds], float) for key in ("test", "accuracy"))
            rows[recipe] = Row(
                recipe, tuned["rate"], sorted({run["rate"] for run in runs}), sent["per_step"], *scores
            )
    return rows if set(BASELINES) <= set(rows) else {}


def baseline(rows: dict[str, Row]) -> Row:
    """The dense recipe with the lower test loss."""
    return min((rows[name] for name in BASELINES), key=lambda row: row.loss.mean())


def _excess(row: Row, dense: Row) -> float:
    return 100 * (row.loss.mean() / dense.loss.mean() - 1)


def _spread(values: np.ndarray, digits: int) -> str:
    return (
        "diverged"
        if np.isnan(values).any()
        else f"{values.mean():.{digits}f} ± {values.std(ddof=1):.{digits}f}"
    )


def setting_table(results: Results, setting: str) -> str:
    """Every recipe of one setting, in Markdown."""
    rows = rows_of(results, setting)
    lines = [["Recipe", "Fewer bytes", "Test loss", "Against dense", "Accuracy, %", "Rate", "Rates tried"]]
    for row in rows.values():
        dense, diverged = baseline(rows), np.isnan(row.loss).any()
        lines.append(
            [
                f"`{row.recipe}`",
                f"{dense.bytes / row.bytes:,.0f}×",
                _spread(row.loss, 3),
                "" if diverged else "baseline" if row is dense else f"{_excess(row, dense):+.1f}%",
                "" if diverged else _spread(row.accuracy, 1),
                f"{row.rate:g}",
                f"{len(row.grid)}, {row.grid[0]:g} to {row.grid[-1]:g}",
            ]
        )
    return markdown(lines[0], lines[1:])


def summary_table(results: Results) -> str:
    """Each recipe's saving, and its test loss against the baseline's, in every setting."""
    columns = {name: rows_of(results, name) for name in SETTINGS}

    def cell(rows: dict[str, Row], recipe: str) -> str:
        if recipe not in rows:
            return ""
        row, dense = rows[recipe], baseline(rows)
        if row is dense or np.isnan(row.loss).any():
            return f"**{_spread(row.loss, 3)}**"
        return f"{_excess(row, dense):+.1f}% at {dense.bytes / row.bytes:,.0f}×"

    lines = (
        [f"`{name}`", *(cell(rows, name) for rows in columns.values())] for name in SETTINGS["text"].starts
    )
    return markdown(["Recipe", *(setting.title for setting in SETTINGS.values())], list(lines))


def target_table(results: Results) -> str:
    """Each target whose runs are finished, and whether it is met."""
    lines = [["Setting", "Recipe", "Target", "Measured", "Met"]]
    for setting, recipe, fewer, percent, points in _TARGETS:
        rows = rows_of(results, setting)
        if recipe not in rows:
            continue
        row, dense, start = rows[recipe], baseline(rows), [SETTINGS[setting].title, f"`{recipe}`"]
        saving, excess = dense.bytes / row.bytes, _excess(row, dense)
        checks = [(f"loss within {percent}%", f"{excess:+.1f}%", excess <= percent)]
        if points:
            gain = row.accuracy.mean() - max(rows[name].accuracy.mean() for name in BASELINES)
            checks.append((f"accuracy within {points} points", f"{gain:+.2f} points", gain >= -points))
        for target, measured, met in checks:
            verdict = "yes" if met and saving >= fewer else "**no**"
            lines.append([*start, f"{fewer:,}×, {target}", f"{saving:,.0f}×, {measured}", verdict])
    return markdown(lines[0], [*lines[1:], *_clock_lines(results)])


def _clock_lines(results: Results) -> list[list[str]]:
    timed = {record["recipe"]: record for record in results.find("clock")}
    dense = next((timed[name] for name in BASELINES if name in timed), None)
    ours = timed.get("shared_rmsprop")
    if not (dense and ours):
        return []
    goal, slow = dense["test"][-1], dense["seconds"][-1]
    fast = next((s for s, loss in zip(ours["seconds"], ours["test"], strict=True) if loss <= goal), None)
    measured = f"{slow / fast:.1f}×: {fast:.0f} s against {slow:.0f} s" if fast else "never reached"
    verdict = "yes" if fast and slow / fast >= _SOONER else "**no**"
    target = f"dense's final loss {_SOONER}× sooner"
    return [["Text, 2 processes, 100 Mbit/s", "`shared_rmsprop`", target, measured, verdict]]


def plot(results: Results, path: Path) -> None:
    """Test loss against the bytes that a worker sends in a whole run."""
    from matplotlib import colormaps
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 7), layout="constrained")
    names = list(SETTINGS["text"].starts)
    colors = iter(colormaps["tab10"].colors)
    styles = {name: {"color": "black" if name.startswith("dense") else next(colors)} for name in names}
    for name, marker in zip(names, "sD**do^vP<>X", strict=True):
        styles[name] |= {"marker": marker, "markersize": 13 if marker == "*" else 6}
    handles = {}
    for axes, name in zip(figure.subplots(2, 2).flat, _PLOTTED, strict=True):
        setting, rows = SETTINGS[name], rows_of(results, name)
        for row in rows.values():
            point = row.bytes * setting.steps / 1e6, row.loss.mean(), row.loss.std(ddof=1)
            handles[row.recipe] = axes.errorbar(*point, linestyle="", capsize=3, **styles[row.recipe])
        if rows:
            axes.axhline(baseline(rows).loss.mean(), color="black", linestyle=":", linewidth=1)
        axes.set(
            title=setting.title, xscale="log", xlabel="MB that a worker sends in the run", ylabel="Test loss"
        )
    figure.legend(handles.values(), handles.keys(), loc="outside right center", frameon=False)
    figure.savefig(path, dpi=90)
