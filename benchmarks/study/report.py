"""The study's tables, its targets and its plot, all from the raw results."""

import dataclasses
from pathlib import Path

import numpy as np

from benchmarks.report import markdown
from benchmarks.study.results import Results
from benchmarks.study.settings import SETTINGS, TASKS
from jaxgrad._measure.named import DENSE

# Setting, recipe, how many times fewer bytes, and the most percent of loss above the baseline.
_TARGETS = (
    *((task, "shared_soap", 100, 1) for task in ("text", "images", "adapters", "source")),
    ("text16", "shared_soap", 100, 2),
    ("text", "shared_soap_1000", 1000, 8),
)
_SOONER = 3
_SWEPT = ("text", "text_4x16", "text16", "text_64x1", "source_small", "source")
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
    return rows if set(DENSE) & set(SETTINGS[setting].starts) <= set(rows) else {}


def baseline(rows: dict[str, Row]) -> Row:
    """The dense recipe with the lowest test loss."""
    return min((rows[name] for name in DENSE if name in rows), key=lambda row: row.loss.mean())


def _excess(row: Row, dense: Row) -> float:
    return 100 * (row.loss.mean() / dense.loss.mean() - 1)


def _spread(values: np.ndarray, digits: int) -> str:
    if np.isnan(values).any():
        return "diverged"
    return f"{values.mean():.{digits}f}" + (f" ± {values.std(ddof=1):.{digits}f}" if len(values) > 1 else "")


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


def _cell(rows: dict[str, Row], recipe: str) -> str:
    if recipe not in rows:
        return ""
    row, dense = rows[recipe], baseline(rows)
    if row is dense or np.isnan(row.loss).any():
        return f"**{_spread(row.loss, 3)}**"
    return f"{_excess(row, dense):+.1f}%" + (
        "" if recipe in DENSE else f" at {dense.bytes / row.bytes:,.0f}×"
    )


def summary_table(results: Results) -> str:
    """Each recipe's saving, and its test loss against the baseline's, in every task."""
    columns = [rows_of(results, name) for name in TASKS]
    lines = [[f"`{name}`", *(_cell(rows, name) for rows in columns)] for name in TASKS["text"].starts]
    return markdown(["Recipe", *(setting.title for setting in TASKS.values())], lines)


def sweep_table(results: Results) -> str:
    """`shared_soap` against dense SOAP, by the model's size, the batch and the number of workers."""
    lines = []
    for name in _SWEPT:
        setting, rows = SETTINGS[name], rows_of(results, name)
        if "shared_soap" in rows:
            ours, dense = rows["shared_soap"], rows["dense_soap"]
            sizes = [str(setting.workers), str(setting.workers * setting.batch_size), f"{setting.steps:,}"]
            gap = f"{_excess(ours, dense):+.1f}% at {dense.bytes / ours.bytes:,.0f}×"
            lines.append(
                [setting.title.removesuffix(", 16 workers"), *sizes, f"{dense.loss.mean():.3f}", gap]
            )
    return markdown(["Task", "Workers", "Examples a step", "Steps", "`dense_soap`", "`shared_soap`"], lines)


def target_table(results: Results) -> str:
    """Each target whose runs are finished, and whether it is met."""
    lines = []
    for setting, recipe, fewer, percent in _TARGETS:
        rows = rows_of(results, setting)
        if recipe in rows:
            row, dense = rows[recipe], baseline(rows)
            saving, excess = dense.bytes / row.bytes, _excess(row, dense)
            met = saving >= fewer and excess <= percent
            met &= "dense_adamw" not in rows or row.loss.mean() <= rows["dense_adamw"].loss.mean()
            target = f"{fewer:,}×, loss within {percent}% and no worse than AdamW's"
            measured = f"{saving:,.0f}×, {excess:+.1f}%"
            lines.append(
                [SETTINGS[setting].title, f"`{recipe}`", target, measured, "yes" if met else "**no**"]
            )
    return markdown(["Setting", "Recipe", "Target", "Measured", "Met"], [*lines, *_clock_lines(results)])


def _clock_lines(results: Results) -> list[list[str]]:
    timed = {record["recipe"]: record for record in results.find("clock")}
    dense = timed.get("dense")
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
    colors = iter(colormaps["tab20"].colors)
    styles = {name: {"color": "black" if name.startswith("dense") else next(colors)} for name in names}
    for name, marker in zip(names, "sDhH*o*d^vP<>Xp", strict=True):
        styles[name] |= {"marker": marker, "markersize": 13 if marker == "*" else 6}
    handles = {}
    for axes, name in zip(figure.subplots(2, 2).flat, _PLOTTED, strict=True):
        setting, rows = SETTINGS[name], rows_of(results, name)
        for row in rows.values():
            point = (
                row.bytes * setting.steps / 1e6,
                row.loss.mean(),
                row.loss.std(ddof=min(len(row.loss) - 1, 1)),
            )
            handles[row.recipe] = axes.errorbar(*point, linestyle="", capsize=3, **styles[row.recipe])
        if rows:
            axes.axhline(baseline(rows).loss.mean(), color="black", linestyle=":", linewidth=1)
        axes.set(
            title=setting.title, xscale="log", xlabel="MB that a worker sends in the run", ylabel="Test loss"
        )
    figure.legend(handles.values(), handles.keys(), loc="outside right center", frameon=False)
    figure.savefig(path, dpi=90)
