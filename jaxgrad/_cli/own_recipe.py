"""How a user's `module:function` becomes one of the recipes that `jaxgrad compare` trains."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import optax

from jaxgrad import _checks
from jaxgrad._cli.errors import UsageError
from jaxgrad._cli.task import Task, find_function, users_code
from jaxgrad._measure.named import AXIS, RECIPES, Recipe
from jaxgrad._share.axes import exchanged_over


@dataclasses.dataclass(frozen=True, kw_only=True)
class OwnRecipe(Recipe):
    """A recipe that a user's function builds from the learning rate. Its line only shows the call."""

    spec: str
    function: Callable[[Any], Any]

    def build(self, learning_rate: optax.ScalarOrSchedule, workers: int) -> optax.GradientTransformation:
        with users_code("--tx", self.spec):
            tx = self.function(learning_rate)
            _checks.transformation("its result", tx)
        return tx

    def check(self, task: Task, workers: int) -> None:
        """Traces one update, so that a mistake shows before the other recipes have trained."""
        tx = self.build(optax.constant_schedule(task.peak_rate(self)), workers)
        with users_code("--tx", self.spec):
            update = jax.make_jaxpr(lambda p: tx.update(p, tx.init(p), p), axis_env=[(AXIS, workers)])
            if AXIS not in exchanged_over(update(task.params).jaxpr):
                raise UsageError(
                    f'its workers exchange nothing: chain it with jaxgrad.share(axis_name="{AXIS}")'
                )


def load_recipes(specs: list[str]) -> list[OwnRecipe]:
    """Each is named after its function."""
    found: dict[str, OwnRecipe] = {}
    for spec in specs:
        name = spec.rpartition(":")[2]
        with users_code("--tx", spec):
            function = find_function(spec)
            if name in RECIPES or name in found:
                raise UsageError(f"another recipe is called {name}: rename the function")
        found[name] = OwnRecipe(name, f"{name}(lr)", spec=spec, function=function)
    return list(found.values())
