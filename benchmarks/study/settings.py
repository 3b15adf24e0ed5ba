"""What the study runs: each setting, and where each recipe's search for a rate starts in it."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

from benchmarks.study import adapters, corpus, images, language, text, training
from benchmarks.study.task import Task

SEEDS = (0, 1, 2)
_SOAP: tuple[str, ...] = ("dense_soap", "shared_soap")
_BEST = ("dense_muon", *_SOAP)

# Each recipe's first rate, as a multiple of the setting's. A poor guess only costs runs.
_STARTS = {
    "dense_adamw": 1,
    "dense": 1 / 8,
    "dense_muon": 2,
    "dense_soap": 2,
    "shared_soap": 2,
    "shared_rmsprop": 2,
    "shared_soap_1000": 4,
    "muloco": 2,
    "shared_adamw": 1,
    "sparse_loco": 1,
    "diloco": 1 / 4,
    "powersgd": 1,
    "dl4j": 1 / 2,
    "dgc": 64,
    "one_bit_adam": 1 / 8,
}
_ON_CLASSIFIERS = [name for name in _STARTS if name != "shared_soap_1000"]


def _named(recipe: str, peak: Any, setting: "Setting") -> Any:
    return training.build(recipe, training.schedule(peak, setting.steps), setting.workers)


@dataclasses.dataclass(frozen=True)
class Setting:
    """A task, with the sizes that all recipes train it at. `batch_size` is one worker's."""

    title: str
    load: Callable[[], Task]
    workers: int
    batch_size: int
    steps: int
    starts: Mapping[str, float]
    tuning_seeds: tuple[int, ...] = SEEDS[:1]
    seeds: tuple[int, ...] = SEEDS
    refine: bool = True  # Whether the search tries a rate between two powers of 2.
    # Where a search costs too much: the rates that a recipe tries.
    grid: Mapping[str, tuple[float, ...]] = dataclasses.field(default_factory=dict)
    build: Callable[[str, Any, "Setting"], Any] = _named  # From a recipe's name and its peak rate.


def _starts(rate: float, *names: str) -> dict[str, float]:
    return {name: rate * _STARTS[name] for name in names or _STARTS}


def _source(width: int, layers: int, steps: int, third_rates: dict[str, float]) -> Setting:
    """A setting on the source task. A run takes minutes, so it has one seed and three rates."""
    title = f"Source, {language.size(width, layers, 128) / 1e6:.2f}M parameters"
    load, rates = (
        functools.partial(language.load, corpus.source, width, layers, 128),
        dict.fromkeys(third_rates, 16e-3),
    )
    grid = {recipe: (8e-3, 16e-3, third) for recipe, third in third_rates.items()}
    return Setting(title, load, 4, 8, steps, rates, seeds=SEEDS[:1], grid=grid)


def _english(width: int, workers: int, examples: int, grid: dict[str, tuple[float, ...]]) -> Setting:
    """A setting on Debian's English, with so many examples a step among all workers, and one seed."""
    title = f"{language.size(width, 3, 64) / 1e6:.2f}M"
    load = functools.partial(language.load, corpus.english, width, 3, 64)
    starts = {recipe: rates[0] for recipe, rates in grid.items()}
    return Setting(title, load, workers, examples // workers, 512, starts, seeds=SEEDS[:1], grid=grid)


# The classifiers have about 500 examples to validate on, too few for one run to tell two rates apart.
TASKS = {
    "text": Setting("Text", text.load, 4, 2, 2048, _starts(4e-3)),
    "images": Setting("Images", images.load, 4, 8, 1024, _starts(4e-3, *_ON_CLASSIFIERS), SEEDS),
    "adapters": Setting("Adapters", adapters.load, 4, 4, 512, _starts(2e-3, *_ON_CLASSIFIERS), SEEDS),
    "text16": Setting(
        "Text, 16 workers",
        text.load,
        16,
        1,
        2048,
        _starts(4e-3, "dense_adamw", "dense", "shared_rmsprop")
        | dict.fromkeys(_BEST, 16e-3)
        | {"shared_soap": 8e-3},
        seeds=SEEDS[:1],
    ),
    "source": _source(128, 5, 512, dict.fromkeys(_BEST, 22.6e-3) | {"shared_soap": 11.3e-3}),
}
BY_SIZE = {
    "english_64": _english(
        64, 4, 32, {"dense_muon": (8e-3, 16e-3, 32e-3, 64e-3), "shared_soap": (8e-3, 16e-3, 32e-3)}
    ),
    "english_160": _english(
        160, 4, 32, {"dense_muon": (8e-3, 16e-3, 32e-3), "shared_soap": (4e-3, 8e-3, 16e-3)}
    ),
    "english_384": _english(384, 4, 32, dict.fromkeys(("dense_muon", "shared_soap"), (8e-3, 16e-3))),
}
# A dense run does not depend on how its batch is split, so the first serves them all.
BY_WORKERS = {
    "english_4x16": _english(
        64, 4, 64, {"dense_muon": (16e-3, 32e-3, 64e-3), "shared_soap": (8e-3, 16e-3, 32e-3)}
    ),
    "english_16x4": _english(64, 16, 64, {"shared_soap": (8e-3, 11.3e-3, 16e-3)}),
    "english_64x1": _english(64, 64, 64, {"shared_soap": (8e-3, 11.3e-3, 16e-3)}),
}
SETTINGS = TASKS | BY_SIZE | BY_WORKERS
