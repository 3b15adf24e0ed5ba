"""nanoGPT's published Shakespeare run, and the other optimizers on the same examples. Stop it at any time."""

import argparse
import functools
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

import jaxgrad
from benchmarks.report import markdown
from benchmarks.study import measure, nanogpt, report, sent, training
from benchmarks.study.results import Results
from benchmarks.study.settings import Setting
from jaxgrad._measure.groups import RING_MULTIPLES
from jaxgrad._measure.named import AXIS

NAME, WORKERS = "shakespeare", 4
PUBLISHED = Path(__file__).with_name("shakespeare.jsonl")
_TITLES = {
    "nanogpt": "AdamW, as nanoGPT sets it",
    "adamw": "AdamW",
    "dense_muon": "Muon",
    "soap": "`jaxgrad.soap`",
    "shared_soap": "`shared_soap`, 4 workers",
    "island_soap": "`island_soap`, 4 processes",
}
_STARTS = dict.fromkeys(_TITLES, 4e-3) | {"dense_muon": 8e-3, "island_soap": 3e-3}


def _build(recipe: str, peak: Any, setting: Setting) -> optax.GradientTransformation:
    rate = nanogpt.schedule(peak) if recipe == "nanogpt" else training.schedule(peak, setting.steps)
    if recipe in ("nanogpt", "adamw", "soap"):
        dense = jaxgrad.soap(rate, weight_decay=0.1) if recipe == "soap" else nanogpt.adamw(rate)
        return optax.chain(jaxgrad.share(axis_name=AXIS), dense)
    return training.build(recipe, rate, setting.workers)


def setting_for(text: np.ndarray) -> Setting:
    return Setting(
        "Shakespeare",
        functools.partial(nanogpt.load, text),
        WORKERS,
        nanogpt.BATCH // WORKERS,
        nanogpt.STEPS,
        _STARTS,
        refine=False,
        grid={"nanogpt": (nanogpt.RATE,)},
        build=_build,
    )


def table(results: Results, setting: Setting) -> str:
    """The finished recipes."""
    rows = report.rows_of(results, NAME, setting)
    size = sum(x.nbytes for x in jax.tree.leaves(nanogpt.init(np.random.default_rng(0))))
    dense = RING_MULTIPLES["all-reduce"](WORKERS) * size
    lines = [
        [
            _TITLES[name],
            f"{dense / row.bytes:,.0f}×",
            f"{row.rate:g}",
            str(len(row.grid)),
            report.spread(row.loss, 3),
        ]
        for name, row in rows.items()
    ]
    return markdown(["Optimizer", "Fewer bytes", "Rate", "Rates tried", "Held-out loss"], lines)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.study.shakespeare", description=__doc__)
    parser.add_argument("text", type=Path, help="your copy of char-rnn's tinyshakespeare/input.txt")
    parser.add_argument("--recipes", nargs="+", choices=_TITLES, default=_TITLES, help="run only these")
    parser.add_argument(
        "--results",
        type=Path,
        default=Path("build/shakespeare.jsonl"),
        metavar="FILE",
        help="where runs are kept",
    )
    args = parser.parse_args()
    setting, results = setting_for(nanogpt.read(args.text)), Results(args.results)
    args.results.parent.mkdir(parents=True, exist_ok=True)
    for recipe in args.recipes:
        measure.complete(results, NAME, setting, [recipe])
        sent.complete(results, NAME, setting)
    print(
        f"\n{table(results, setting)}\n\nnanoGPT reports {nanogpt.PUBLISHED_LOSS}. The runs are in {args.results}."
    )


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        raise SystemExit("Stopped. The same command goes on from here.") from None
