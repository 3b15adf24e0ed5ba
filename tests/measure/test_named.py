"""Each named recipe: its line of code, and what `plan` calculates for it, against the compiled program."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import jaxgrad
from jaxgrad._measure.named import RECIPES
from jaxgrad._measure.plan import bytes_per_step, exchanges_of, hops_per_step

LEAF = jax.ShapeDtypeStruct((256, 512), jnp.float32)
LAPS = {"all-reduce": 2, "all-gather": 1, "all-to-all": 1}


def lower(tx, workers, **extra):
    @jax.shard_map(
        mesh=Mesh(np.array(jax.devices()[:workers]), ("workers",)),
        out_specs=P("workers"),
        in_specs=P("workers"),
    )
    def step(*stacked):
        return jax.tree.map(lambda x: x[None], tx.update(*jax.tree.map(lambda x: x[0], stacked), **extra))

    arguments = (LEAF, jax.eval_shape(tx.init, LEAF), LEAF)
    return jax.jit(step).lower(
        *jax.tree.map(lambda x: jax.ShapeDtypeStruct((workers, *x.shape), x.dtype), arguments)
    )


@pytest.mark.slow
@pytest.mark.parametrize("workers", [2, 8])
@pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
def test_the_line_of_code_sends_what_plan_says(recipe, workers):
    extra = {"weight": 1.0} if recipe.every > 1 else {}  # As `fit` does.
    written = lower(
        eval(recipe.code(workers), {"jaxgrad": jaxgrad, "optax": optax, "lr": 0.01}), workers, **extra
    )
    report = jaxgrad.traffic(written)
    in_a_long_run = recipe.mean_bytes(report, 10**9)
    exchanges = exchanges_of(recipe, [LEAF], workers)
    assert bytes_per_step(recipe, exchanges) == pytest.approx(in_a_long_run, rel=0.06)
    if recipe.warm_up:
        dense = bytes_per_step(RECIPES["dense"], exchanges_of(RECIPES["dense"], [LEAF], workers))
        assert recipe.mean_bytes(report, 2 * recipe.warm_up) == pytest.approx((dense + in_a_long_run) / 2)
        return
    laps = sum(LAPS[each.kind] * each.runs_per_step for each in report.collectives)
    assert hops_per_step(recipe, exchanges) == laps * (workers - 1)


def test_our_own_windows_are_averaged():
    inner = jaxgrad.local_steps(optax.sgd(0.1), 5, axis_name="workers")
    report = jaxgrad.traffic(lower(jaxgrad.accumulate(inner, 4), 4))
    assert report.bytes_per_worker == pytest.approx(1.5 * 4 * LEAF.size / 20, rel=1e-3)
    assert "in a window of 4, in a window of 5" in str(report)
