"""The study's tables, all from the raw results."""

import dataclasses
from typing import Any

import numpy as np

from benchmarks.report import markdown
from benchmarks.study.results import Results
from benchmarks.study.settings import BY_SIZE, BY_WORKERS, SETTINGS, TASKS, Setting
from jaxgrad._measure.groups import RING_MULTIPLES
from jaxgrad._measure.named import DENSE

_SWEPT = ("text", "text16", "source")


@dataclasses.dataclass(frozen=True)
class Row:
    """A recipe at its best rate. The scores are on the test split, one a seed, and NaN if it diverged."""

    recipe: str
    rate: float
    grid: list[float]
    bytes: float
    loss: np.ndarray
    accuracy: np.ndarray


def rows_of(results: Results, name: str, setting: Setting | None = None) -> dict[str, Row]:
    """The finished recipes, in the setting's order. In the study's own settings, none until the baselines are."""
    baselines = set() if setting else set(DENSE) & set(SETTINGS[name].starts)
    rows, setting = {}, setting or SETTINGS[name]
    for recipe in setting.starts:
        for sent in results.find("bytes", setting=name, recipe=recipe):
            rate = results.find("tuned", setting=name, recipe=recipe)[0]["rate"]
            runs = results.find("run", setting=name, recipe=recipe)
            rows[recipe] = row_of(recipe, runs, {"rate": rate}, setting.seeds, sent["per_step"])
    return rows if baselines <= set(rows) else {}


def row_of(recipe: str, runs: list[Any], best: dict[str, float], seeds: tuple[int, ...], sent: float) -> Row:
    """From all of a recipe's runs, and the settings of the best."""
    by_seed = {run["seed"]: run for run in runs if best.items() <= run.items()}
    scores = (np.array([by_seed[seed][key] for seed in seeds], float) for key in ("test", "accuracy"))
    return Row(recipe, best["rate"], sorted({run["rate"] for run in runs}), sent, *scores)


def baseline(rows: dict[str, Row]) -> Row:
    """The dense recipe with the lowest test loss."""
    return min((rows[name] for name in DENSE if name in rows), key=lambda row: row.loss.mean())


def excess(row: Row, dense: Row) -> float:
    return 100 * (row.loss.mean() / dense.loss.mean() - 1)


def spread(values: np.ndarray, digits: int) -> str:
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
                spread(row.loss, 3),
                "" if diverged else "baseline" if row is dense else f"{excess(row, dense):+.1f}%",
                "" if diverged else spread(row.accuracy, 1),
                f"{row.rate:g}",
                f"{len(row.grid)}, {row.grid[0]:g} to {row.grid[-1]:g}",
            ]
        )
    return markdown(lines[0], lines[1:])


def _cell(rows: dict[str, Row], recipe: str) -> str:
    if recipe not in rows:
        return ""
    row, dense = rows[recipe], baseline(rows)
    return (
        "best" if row is dense else "diverged" if np.isnan(row.loss).any() else f"{excess(row, dense):+.1f}%"
    )


def _saving(rows: dict[str, Row], recipe: str) -> str:
    return f"{baseline(rows).bytes / rows[recipe].bytes:,.0f}×" if recipe in rows else ""


def summary_table(results: Results) -> str:
    """Each recipe's saving on text, and its test loss against the baseline's in the tasks with several seeds."""
    tasks = {
        setting.title: rows_of(results, name) for name, setting in TASKS.items() if len(setting.seeds) > 1
    }
    lines = [
        [f"`{name}`", _saving(tasks["Text"], name), *(_cell(rows, name) for rows in tasks.values())]
        for name in TASKS["text"].starts
    ]
    best = [spread(baseline(rows).loss, 3) if rows else "" for rows in tasks.values()]
    return markdown(["Recipe", "Fewer bytes", *tasks], [*lines, ["The best loss", "", *best]])


def sweep_table(results: Results) -> str:
    """`shared_soap` against the baseline, by the model's size, the batch and the number of workers."""
    lines = []
    for name in _SWEPT:
        setting, rows = SETTINGS[name], rows_of(results, name)
        if "shared_soap" in rows:
            sizes = [str(setting.workers), str(setting.workers * setting.batch_size)]
            figures = [_saving(rows, "shared_soap"), _cell(rows, "shared_soap")]
            lines.append([setting.title.removesuffix(", 16 workers"), *sizes, *figures])
    return markdown(["Task", "Workers", "Examples a step", "Fewer bytes", "Loss"], lines)


def gap_to_muon(results: Results, name: str) -> tuple[Row, Row, float]:
    """Dense Muon and `shared_soap` in an English setting, and how many percent the second ends above the first."""
    muon = rows_of(results, next(iter(BY_WORKERS)) if name in BY_WORKERS else name)["dense_muon"]
    ours = rows_of(results, name)["shared_soap"]
    return muon, ours, excess(ours, muon)


def scale_table(results: Results) -> str:
    """The English settings."""
    lines = []
    for name, setting in (BY_SIZE | BY_WORKERS).items():
        muon, ours, gap = gap_to_muon(results, name)
        sizes = setting.title, str(setting.workers), str(setting.workers * setting.batch_size)
        rates = f"{len(muon.grid)}, {len(ours.grid)}"
        # Muon ran on the first setting's workers.
        ran_on = next(iter(BY_WORKERS.values())).workers if name in BY_WORKERS else setting.workers
        copies = RING_MULTIPLES["all-reduce"]
        dense = muon.bytes * copies(setting.workers) / copies(ran_on)
        losses = spread(muon.loss, 3), spread(ours.loss, 3)
        lines.append([*sizes, f"{dense / ours.bytes:.0f}×", rates, *losses, f"{gap:+.1f}%"])
    head = "Parameters", "Workers", "Examples a step", "Fewer bytes", "Rates tried", "Dense Muon"
    return markdown([*head, "`shared_soap`", "Gap"], lines)


def clock_line(results: Results) -> str:
    """When `shared_rmsprop` reaches the final loss of `dense`, on two processes over 100 Mbit/s."""
    timed = {record["recipe"]: record for record in results.find("clock")}
    if not {"dense", "shared_rmsprop"} <= set(timed):
        return "not timed"
    dense, ours = timed["dense"], timed["shared_rmsprop"]
    reached = [s for s, loss in zip(ours["seconds"], ours["test"], strict=True) if loss <= dense["test"][-1]]
    return f"{reached[0]:.0f} s against {dense['seconds'][-1]:.0f} s" if reached else "never reached"
