"""What the study runs: each setting, and where each recipe's search for a rate starts in it."""

import dataclasses
from collections.abc import Callable, Mapping

from benchmarks.study import adapters, images, text
from benchmarks.study.task import Task

SEEDS = (0, 1, 2)
_MANY_SEEDS = tuple(range(12))
BASELINES = ("dense_adamw", "dense")
_DECIDING = (*BASELINES, "shared_rmsprop")

# Each recipe's first rate, as a multiple of the setting's. A poor guess only costs runs.
_STARTS = {
    "dense_adamw": 1,
    "dense": 1 / 8,
    "shared_rmsprop": 2,
    "muloco": 2,
    "dense_muon": 2,
    "shared_adamw": 1,
    "sparse_loco": 1,
    "diloco": 1 / 4,
    "powersgd": 1,
    "dl4j": 1 / 2,
    "dgc": 64,
    "one_bit_adam": 1 / 8,
}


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


def _starts(rate: float, *names: str) -> dict[str, float]:
    return {name: rate * _STARTS[name] for name in names or _STARTS}


# The classifiers have about 500 examples to validate on, too few for one run to tell two rates apart.
SETTINGS = {
    "text": Setting("Text, 4 workers", text.load, 4, 2, 2048, _starts(4e-3)),
    "images": Setting("Images, 4 workers", images.load, 4, 8, 1024, _starts(4e-3), SEEDS),
    "adapters": Setting("Adapters, 4 workers", adapters.load, 4, 4, 512, _starts(2e-3), SEEDS),
    "text16": Setting("Text, 16 workers", text.load, 16, 1, 2048, _starts(4e-3, *_DECIDING)),
}
# Three seeds leave the gap on adapters about as uncertain as its target is wide.
SETTINGS["adapters12"] = dataclasses.replace(
    SETTINGS["adapters"],
    title="Adapters, 4 workers, 12 seeds",
    starts=_starts(2e-3, *_DECIDING),
    tuning_seeds=_MANY_SEEDS,
    seeds=_MANY_SEEDS,
)
