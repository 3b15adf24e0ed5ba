"""The named recipes that `compare` trains and `plan` ranks, each with the line that a user would write."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import optax

from jaxgrad._compress.cast import cast
from jaxgrad._compress.compressor import Compressor
from jaxgrad._compress.error_feedback import error_feedback
from jaxgrad._compress.low_rank import low_rank
from jaxgrad._compress.quantize import quantize
from jaxgrad._compress.random_k import random_k
from jaxgrad._compress.threshold import threshold
from jaxgrad._compress.top_k import top_k
from jaxgrad._measure.traffic import Traffic
from jaxgrad._recipes import (
    MULOCO_BLOCK,
    MULOCO_EVERY,
    POOL,
    WEIGHT_DECAY,
    diloco,
    muloco,
    muon,
    recipe_method,
    recipe_signs,
    shared_rmsprop,
)
from jaxgrad._rmsprop import rmsprop
from jaxgrad._share.local_steps import local_steps
from jaxgrad._share.momentum import share_adam_momentum, share_masked_momentum
from jaxgrad._share.share import share

AXIS = "workers"

_MOMENTUM = 0.9
# Momentum adds up past steps, so it wants a lower rate. Both rates were tuned on the built-in task.
_RATE_WITH_MOMENTUM = 0.06
_DILOCO_EVERY = 16
_WARM_UP = 200
# As `shared_rmsprop` has them, so that a comparison shows what compression costs and nothing else.
_RMSPROP: dict[str, Any] = {
    "decay": 0.999,
    "eps": 1e-16,
    "bias_correction": True,
    "weight_decay": WEIGHT_DECAY,
    "decoupled_weight_decay": True,
}
_RMSPROP_LINE = f"jaxgrad.rmsprop(lr, {', '.join(f'{name}={value}' for name, value in _RMSPROP.items())}{{}})"
_ADAMW_LINE = "optax.adamw(lr, weight_decay=0.1)"
_WITH_ADAMW: dict[str, Any] = {"rate_factor": 0.5, "momentum": _MOMENTUM}


@dataclasses.dataclass(frozen=True)
class Recipe:
    """A named chain, and what `plan` must know of it.

    Attributes:
        name: Its name on the command line.
        line: Its code, in which `{method}` stands for the `method` argument.
        chain: Builds it from a learning rate and a method.
        compressor: What it sends by a method.
        method: The method for a number of workers.
        rate_factor: Its learning rate, as a multiple of the one that suits RMSprop without momentum.
        momentum: That of its optimizer.
        every: The steps between two exchanges.
        sums: The all-reduces in one exchange, if its payloads add.
        warm_up: The first steps, which are dense.
    """

    name: str
    line: str
    chain: Callable[[optax.ScalarOrSchedule, str], optax.GradientTransformation]
    compressor: Callable[[str], Compressor | None] = lambda method: None
    method: Callable[[int], str] = lambda workers: "auto"
    rate_factor: float = 1.0
    momentum: float | None = None
    every: int = 1
    sums: int = 1
    warm_up: int = 0

    def build(self, learning_rate: optax.ScalarOrSchedule, workers: int) -> optax.GradientTransformation:
        """The transformation that `code` spells out."""
        return self.chain(learning_rate, self.method(workers))

    def code(self, workers: int) -> str:
        """An expression in `jaxgrad`, `optax` and a learning rate `lr`."""
        method = self.method(workers)
        return self.line.format(method=', method="all_to_all"' if method == "all_to_all" else "")

    def mean_bytes(self, step: Traffic, steps: int) -> float:
        """What a worker sends per step in a whole run. `traffic` counts a warm-up's branch at every step."""
        if not self.warm_up:
            return step.bytes_per_worker
        later = sum(
            each.bytes_per_run for each in step.collectives if not each.conditions or not each.runs_per_step
        )
        dense_share = min(1, self.warm_up / steps)
        return dense_share * step.bytes_per_worker + (1 - dense_share) * later


def _adamw(lr: optax.ScalarOrSchedule) -> optax.GradientTransformation:
    return optax.adamw(lr, weight_decay=0.1)


def _of_gradients(name: str, written: str, compressor: Compressor | None, **facts: Any) -> Recipe:
    """What loses little can come before the optimizer, which then keeps its momentum."""
    return Recipe(
        name,
        f'optax.chain(jaxgrad.share({written}{", " if written else ""}axis_name="{AXIS}"{{method}}), '
        f"{_RMSPROP_LINE.format(f', momentum={_MOMENTUM}')})",
        lambda lr, method: optax.chain(
            share(compressor, axis_name=AXIS, method=method), rmsprop(lr, momentum=_MOMENTUM, **_RMSPROP)
        ),
        lambda _: compressor,
        rate_factor=_RATE_WITH_MOMENTUM,
        momentum=_MOMENTUM,
        **facts,
    )


def _of_updates(name: str, arguments: str, compressor: Compressor, **facts: Any) -> Recipe:
    """What drops most entries comes after the optimizer, with a residual in place of momentum."""
    compressor = error_feedback(compressor)
    return Recipe(
        name,
        f"optax.chain({_RMSPROP_LINE.format('')}, "
        f'jaxgrad.share(jaxgrad.error_feedback(jaxgrad.{name}({arguments})), axis_name="{AXIS}"{{method}}))',
        lambda lr, method: optax.chain(
            rmsprop(lr, **_RMSPROP), share(compressor, axis_name=AXIS, method=method)
        ),
        lambda _: compressor,
        **facts,
    )


def _fewest_bytes(workers: int) -> str:
    """From three workers on, gathering payloads as large as these would undo much of the saving."""
    return "all_gather" if workers <= 2 else "all_to_all"


_TABLE = (
    _of_gradients("dense", "", None),
    Recipe(
        "shared_rmsprop",
        f'jaxgrad.shared_rmsprop(lr, axis_name="{AXIS}")',
        lambda lr, _: shared_rmsprop(lr, axis_name=AXIS),
        recipe_signs,
        recipe_method,
    ),
    _of_gradients("cast", 'jaxgrad.cast("bfloat16")', cast("bfloat16"), method=_fewest_bytes),
    _of_gradients(
        "quantize",
        "jaxgrad.error_feedback(jaxgrad.quantize(4))",
        error_feedback(quantize(4)),
        method=_fewest_bytes,
    ),
    _of_updates("top_k", "density=0.01", top_k(density=0.01), method=recipe_method),
    _of_updates(
        "threshold",
        "1e-3, density=0.02, max_density=0.03, tau_decay=0.8",
        threshold(1e-3, density=0.02, max_density=0.03, tau_decay=0.8),
        method=recipe_method,
    ),
    _of_updates("low_rank", "4", low_rank(4), sums=2),
    _of_updates("random_k", "density=0.1", random_k(density=0.1)),
    Recipe(
        "diloco",
        f'jaxgrad.diloco({_ADAMW_LINE}, {_DILOCO_EVERY}, axis_name="{AXIS}")',
        lambda lr, _: diloco(_adamw(lr), _DILOCO_EVERY, axis_name=AXIS),
        every=_DILOCO_EVERY,
        **_WITH_ADAMW,
    ),
)

_SIGNS = error_feedback(recipe_signs("all_gather"))
_POWER = error_feedback(low_rank(1))
_EXACT = error_feedback(top_k(density=0.003))
_ONE_BIT = error_feedback(quantize(1))
_DL4J = error_feedback(threshold(1e-4, density=(1e-4, 1e-2), max_density=0.015), clip=5, clip_every=5)
_IN_BLOCKS = error_feedback(top_k(density=1 / 32, bits=1, block_size=4096), decay=0.95)

# Further baselines and the recipes of docs/cookbook.md, which `plan` ranks only if they are named.
_FOR_COMPARISON = (
    Recipe(
        "dense_adamw",
        f'optax.chain(jaxgrad.share(axis_name="{AXIS}"), {_ADAMW_LINE})',
        lambda lr, _: optax.chain(share(axis_name=AXIS), _adamw(lr)),
        **_WITH_ADAMW,
    ),
    Recipe(
        "dense_muon",
        f'optax.chain(jaxgrad.share(axis_name="{AXIS}"), '
        "optax.contrib.muon(lr, ns_steps=3, beta=0.9, weight_decay=0.1, consistent_rms=0.2))",
        lambda lr, _: optax.chain(share(axis_name=AXIS), muon(lr, 0.1)),
    ),
    Recipe(
        "muloco",
        f'jaxgrad.muloco(lr, axis_name="{AXIS}")',
        lambda lr, _: muloco(lr, axis_name=AXIS),
        lambda _: quantize(1, block_size=MULOCO_BLOCK),
        lambda _: "all_to_all",
        rate_factor=0.5,
        every=MULOCO_EVERY,
    ),
    Recipe(
        "shared_adamw",
        f"optax.chain({_ADAMW_LINE}, jaxgrad.share("
        f"jaxgrad.error_feedback(jaxgrad.top_k(density=0.0175, bits=1, pool={POOL})), "
        f'axis_name="{AXIS}"{{method}}))',
        lambda lr, method: optax.chain(_adamw(lr), share(_SIGNS, axis_name=AXIS, method=method)),
        lambda _: _SIGNS,
        recipe_method,
        **_WITH_ADAMW,
    ),
    Recipe(
        "powersgd",
        f'optax.chain(jaxgrad.share(jaxgrad.error_feedback(jaxgrad.low_rank(1)), axis_name="{AXIS}"), '
        f"{_ADAMW_LINE})",
        lambda lr, _: optax.chain(share(_POWER, axis_name=AXIS), _adamw(lr)),
        lambda _: _POWER,
        sums=2,
        **_WITH_ADAMW,
    ),
    Recipe(
        "dgc",
        "optax.chain(optax.clip_by_global_norm(1.0), jaxgrad.share_masked_momentum("
        f'jaxgrad.error_feedback(jaxgrad.top_k(density=0.003)), axis_name="{AXIS}"{{method}}), '
        "optax.sgd(lr))",
        lambda lr, method: optax.chain(
            optax.clip_by_global_norm(1.0),
            share_masked_momentum(_EXACT, axis_name=AXIS, method=method),
            optax.sgd(lr),
        ),
        lambda _: _EXACT,
        recipe_method,
        rate_factor=16,
    ),
    Recipe(
        "one_bit_adam",
        f"optax.chain(jaxgrad.share_adam_momentum(jaxgrad.error_feedback(jaxgrad.quantize(1)), {_WARM_UP}, "
        f'axis_name="{AXIS}"{{method}}), optax.add_decayed_weights(0.1), optax.scale_by_learning_rate(lr))',
        lambda lr, method: optax.chain(
            share_adam_momentum(_ONE_BIT, _WARM_UP, axis_name=AXIS, method=method),
            optax.add_decayed_weights(0.1),
            optax.scale_by_learning_rate(lr),
        ),
        lambda _: _ONE_BIT,
        _fewest_bytes,
        rate_factor=0.06,
        momentum=_MOMENTUM,
        warm_up=_WARM_UP,
    ),
    Recipe(
        "dl4j",
        f"optax.chain({_ADAMW_LINE}, jaxgrad.share(jaxgrad.error_feedback(jaxgrad.threshold(1e-4, "
        "density=(1e-4, 1e-2), max_density=0.015), clip=5, clip_every=5), "
        f'axis_name="{AXIS}", reduce="sum"{{method}}))',
        lambda lr, method: optax.chain(_adamw(lr), share(_DL4J, axis_name=AXIS, reduce="sum", method=method)),
        lambda _: _DL4J,
        recipe_method,
        rate_factor=0.125,
        momentum=_MOMENTUM,
    ),
    Recipe(
        "sparse_loco",
        f'jaxgrad.local_steps({_ADAMW_LINE}, {_DILOCO_EVERY}, axis_name="{AXIS}", compressor='
        "jaxgrad.error_feedback(jaxgrad.top_k(density=1 / 32, bits=1, block_size=4096), decay=0.95){method})",
        lambda lr, method: local_steps(
            _adamw(lr), _DILOCO_EVERY, axis_name=AXIS, compressor=_IN_BLOCKS, method=method
        ),
        lambda _: _IN_BLOCKS,
        recipe_method,
        every=_DILOCO_EVERY,
        **_WITH_ADAMW,
    ),
)
RECIPES = {recipe.name: recipe for recipe in (*_TABLE, *_FOR_COMPARISON)}
PLANNED = tuple(recipe.name for recipe in _TABLE)


def find_recipes(names: str | Iterable[str]) -> list[Recipe]:
    """The recipes of these names, once each. In a text, commas or spaces part the names."""
    names = names.replace(",", " ").split() if isinstance(names, str) else list(names)
    unknown = [name for name in names if name not in RECIPES]
    if unknown or not names:
        problem = f"unknown recipe {unknown[0]!r}" if unknown else "no recipe is named"
        raise ValueError(f"{problem}; the recipes are {', '.join(RECIPES)}")
    return [RECIPES[name] for name in dict.fromkeys(names)]
