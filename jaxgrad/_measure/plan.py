"""Which recipe is fastest on a link."""

from collections.abc import Iterable
from typing import Any

import jax
import optax

from jaxgrad._measure.codec_time import codec_times
from jaxgrad._measure.named import PLANNED, RECIPES, Recipe, find_recipes
from jaxgrad._measure.payloads import plans
from jaxgrad._measure.plan_report import Option, Plan, transfer_time
from jaxgrad._measure.shapes import Leaves, distinct, entries, model_leaves
from jaxgrad._measure.units import parse_bandwidth, parse_count, parse_seconds
from jaxgrad._optimizers.rmsprop import rmsprop


def plan(
    model: Any,
    *,
    workers: int,
    bandwidth: str,
    compute_time: float | str,
    latency: float | str = 0,
    recipes: Iterable[str] | None = None,
) -> Plan:
    """Predicts each recipe's bytes, extra memory and time a step. It says nothing about quality.

    Bytes and memory are calculated from shapes. The codecs are timed on the local device, on a sample.

    Args:
        model: A pytree of arrays or `jax.ShapeDtypeStruct`s, or a parameter count such as `"124M"`, `"7B"`,
            `1.3e9` or `"70 billion"`. A count is taken as the square float32 matrices of a transformer.
        workers: How many workers share the model, from 2.
        bandwidth: Each worker's, in each direction, such as `"1Gbit"`, `"1 Gbps"`, `"10GbE"`, `"125MB/s"` or
            `"120MiB/s"`. The ambiguous `"1G"`, `"100mb/s"` and `"1000"` are refused.
        compute_time: A step on one worker alone, optimizer included: seconds, or a text such as `"50us"`,
            `"300ms"`, `"1.5s"` or `"2min"`. The ambiguous `"20"` and `"5m"` are refused.
        latency: One way, which is half of a ping: seconds, or a text such as `"5ms"`.
        recipes: The names of those to consider beside `"dense"`. By default `shared_rmsprop`, `cast`, `quantize`,
            `top_k`, `threshold`, `low_rank`, `random_k` and `diloco`.

    Returns:
        A report with `.options`, `.best` and `.plot(path)`, which prints as a table with the verdict. An option
        has `name`, `code`, `every`, `bytes_per_worker`, `extra_memory`, `codec_time`, `latency_time`,
        `transfer_time` and `step_time`, in bytes and seconds. Extra memory is residuals, anchors and outer
        momentum, and not the buffers that live only during a step.

    Example:
        >>> link = {"workers": 8, "bandwidth": "10Mbit", "latency": "5ms"}
        >>> jaxgrad.plan("1M", **link, compute_time="50ms", recipes=["shared_rmsprop"]).best.code
        'jaxgrad.shared_rmsprop(lr, axis_name="workers")'
    """
    leaves = model_leaves(model)
    workers = parse_count(workers, "workers")
    if workers < 2:
        raise ValueError("workers must be at least 2: a worker that is alone sends nothing")
    bits_per_second = parse_bandwidth(bandwidth, "bandwidth")
    compute_seconds = parse_seconds(compute_time, "compute_time")
    latency_seconds = parse_seconds(latency, "latency")
    named = find_recipes(PLANNED if recipes is None else recipes)
    chosen = [recipe for recipe in RECIPES.values() if recipe.name == "dense" or recipe in named]

    timed = codec_times([recipe for recipe in chosen if recipe.name != "dense"], leaves, workers)
    options = []
    for recipe in chosen:
        sent = bytes_per_step(recipe, leaves, workers)
        parts = {
            "codec_time": timed.get(recipe.name, 0.0),
            "latency_time": latency_seconds * hops_per_step(recipe, leaves, workers),
            "transfer_time": transfer_time(sent, bits_per_second),
        }
        options.append(
            Option(
                name=recipe.name,
                code=recipe.code(workers),
                every=recipe.every,
                bytes_per_worker=sent,
                extra_memory=_extra_memory(recipe, leaves, workers),
                step_time=compute_seconds + sum(parts.values()),
                **parts,
            )
        )
    device = jax.local_devices()[0].device_kind
    return Plan(
        entries(leaves), workers, bits_per_second, latency_seconds, compute_seconds, device, tuple(options)
    )


def bytes_per_step(recipe: Recipe, leaves: Leaves, workers: int) -> float:
    """What one worker sends, on average."""
    sent = plans(recipe.build(1.0, workers), leaves, lambda origin: origin.plan(workers).bytes_per_worker())
    return sum(sent) / recipe.every


def hops_per_step(recipe: Recipe, leaves: Leaves, workers: int) -> float:
    """How many messages follow one another, on average, if every collective goes round a ring."""
    (groups,) = plans(recipe.build(1.0, workers), leaves, lambda origin: origin.plan(workers).groups)
    collectives = {each for group in groups for each in enumerate(group.collectives)}
    return sum(2 if kind == "psum" else 1 for _, kind in collectives) * (workers - 1) / recipe.every


def _extra_memory(recipe: Recipe, leaves: Leaves, workers: int) -> int:
    def state_bytes(tx: optax.GradientTransformation, leaf: jax.ShapeDtypeStruct) -> int:
        # Counters and other scalars come once for the model, not once for each leaf.
        return sum(
            x.size * x.dtype.itemsize for x in jax.tree.leaves(jax.eval_shape(tx.init, leaf)) if x.ndim
        )

    whole, optimizer = recipe.build(1.0, workers), rmsprop(1.0, momentum=recipe.momentum)
    return sum(count * (state_bytes(whole, x) - state_bytes(optimizer, x)) for x, count in distinct(leaves))
