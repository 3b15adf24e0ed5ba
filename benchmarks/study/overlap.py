"""What a delay and fragments cost in loss: `python -m benchmarks.study.overlap` prints the table of docs/quality.md."""

import functools
import statistics
from pathlib import Path
from typing import Any

from benchmarks.report import markdown
from benchmarks.study import training
from benchmarks.study.results import Results
from benchmarks.study.search import best_rate
from benchmarks.study.settings import SETTINGS
from jaxgrad._measure.named import RECIPES

RESULTS = Results(Path(__file__).with_name("overlap.jsonl"))
_STUDY = Results(Path(__file__).with_name("results.jsonl"))
_TEXT = SETTINGS["text"]
_PAIRS = {
    "shared_rmsprop_delay": "shared_rmsprop",
    "shared_soap_delay": "shared_soap",
    "muloco_streaming": "muloco",
}


_RETUNED = ("shared_rmsprop_delay",)  # The others run at the rate that was tuned for their plain recipe.


def _rate(recipe: str) -> float:
    found = RESULTS.find("tuned", recipe=recipe) or _STUDY.find(
        "tuned", setting="text", recipe=_PAIRS.get(recipe, recipe)
    )
    return found[0]["rate"]


def complete(recipe: str) -> None:
    """Makes the runs that one recipe still lacks."""
    task = _TEXT.load()
    evaluate = training.evaluator(task)

    def make(rate: Any) -> Any:
        return RECIPES[recipe].build(training.schedule(rate, _TEXT.steps), _TEXT.workers)

    train = training.trainer(
        task, make, workers=_TEXT.workers, batch_size=_TEXT.batch_size, steps=_TEXT.steps
    )

    def result(rate: float, seed: int) -> dict[str, Any]:
        if not RESULTS.find("run", **(run := {"recipe": recipe, "rate": rate, "seed": seed})):
            params, _ = train(rate, seed)
            parts = ("validation", "test") if recipe in _RETUNED else ("test",)
            RESULTS.add("run", **run, **{x: round(evaluate(params, getattr(task, x))[0], 5) for x in parts})
        return RESULTS.find("run", **run)[0]

    if recipe in _RETUNED and not RESULTS.find("tuned", recipe=recipe):
        RESULTS.add(
            "tuned", recipe=recipe, rate=best_rate(lambda x: result(x, 0)["validation"], _rate(recipe))
        )
    for seed in _TEXT.seeds:
        result(_rate(recipe), seed)


def table() -> str:
    """The mean test loss over the seeds."""

    def mean(find: Any, recipe: str, rate: float) -> float:
        return statistics.fmean(
            find("run", recipe=recipe, rate=rate, seed=seed)[0]["test"] for seed in _TEXT.seeds
        )

    lines = []
    for recipe, plain in _PAIRS.items():
        own = mean(RESULTS.find, recipe, _rate(recipe))
        base = mean(functools.partial(_STUDY.find, setting="text"), plain, _rate(plain))
        lines.append([f"`{recipe}`", f"{own:.3f}", f"{base:.3f}", f"{own / base - 1:+.1%}"])
    return markdown(["Recipe", "Test loss", "Without", "Difference"], lines)


if __name__ == "__main__":
    for name in _PAIRS:
        complete(name)
    print(table())
