"""How long a device takes for a step and for a recipe's update, from its memory bandwidth and its arithmetic."""

import math
import re
from typing import Any, NamedTuple

import jax
from jax.extend.core import Jaxpr, jaxprs_in_params

from jaxgrad._kernels.conditional import SCOPE


class Device(NamedTuple):
    """What a device sustains in a second. `flops` is for a model's products, and `float32_flops` for an optimizer's."""

    name: str
    memory: float
    bandwidth: float
    flops: float
    float32_flops: float


def _accelerator(name: str, gb: float, gb_per_second: float, tflops: float, float32_tflops: float) -> Device:
    """From published peaks. AdamW reaches 88% of an H100's bandwidth. The 40% of the arithmetic is assumed."""
    return Device(
        name, gb * 1e9, 0.88 * gb_per_second * 1e9, 0.4 * tflops * 1e12, 0.4 * float32_tflops * 1e12
    )


CPU = Device("cpu", math.inf, 32e9, 100e9, 100e9)  # One core of an AMD EPYC, as measured.
# The GPUs' figures are NVIDIA's, without sparsity, and with TF32 where they have it. The TPUs' are JAX's, for a chip.
DEVICES = (
    _accelerator("T4", 16, 300, 65, 8.1),
    _accelerator("L4", 24, 300, 121, 60),
    _accelerator("A10", 24, 600, 125, 62.5),
    _accelerator("L40S", 48, 864, 362, 183),
    _accelerator("A100-40GB", 40, 1555, 312, 156),
    _accelerator("A100", 80, 2039, 312, 156),
    _accelerator("H100", 80, 3350, 989, 495),
    _accelerator("H200", 141, 4800, 989, 495),
    _accelerator("TPU-v4", 34, 1230, 275, 275),
    _accelerator("TPU-v5e", 17, 820, 197, 197),
    _accelerator("TPU-v5p", 103, 2460, 459, 459),
    _accelerator("TPU-v6e", 34, 1640, 920, 920),
    CPU,
)

# What each kind of work takes on an accelerator and on a CPU, as a number of passes over a float32 copy of the model.
# All but the first come on top of AdamW's. The first column follows from `make check-device` on an H100, unless it is
# marked as counted. The second is fitted to the link benchmarks, unless it is marked as scaled from the time alone.
_PASSES = {
    "adamw": (7, 12),
    "best_of": (3.6, 17),
    "top_k": (17, 22),  # Counted, and scaled.
    "threshold": (21, 30),  # Counted, and scaled.
    "quantize": (10, 150),
    "cast": (6, 90),  # Scaled.
    "random_k": (5.5, 50),
    "low_rank": (13, 90),  # Scaled.
    "all_to_all": (7.3, 3),  # Scaled.
    "delay": (3, 20),  # Counted.
    "window": (3, 27),  # Counted.
    "soap": (16, 250),  # Counted.
    "muon": (30, 0),  # Counted.
}
_SOAP_FLOPS = 3100  # For each entry of a matrix, in blocks of 256.
_MUON_FLOPS = 18  # The same, for each entry of its shorter side: three iterations of three products.


def find_device(name: str) -> Device:
    """The device of this name, in any case."""
    for device in DEVICES:
        if str(name).lower() == device.name.lower():
            return device
    raise ValueError(f"unknown device {name!r}; take the nearest of {', '.join(x.name for x in DEVICES)}")


def flops_in(jaxpr: Jaxpr) -> float:
    """The operations in matrix products and convolutions. XLA's own count takes the layers of a `scan` for one."""
    total = 0.0
    for equation in jaxpr.eqns:
        name, params = equation.primitive.name, equation.params
        if name in ("dot_general", "conv_general_dilated"):
            arrays: list[Any] = [x.aval for x in (*equation.invars, *equation.outvars)]
            _, right, result = (x.shape for x in arrays)
            axes = params["dimension_numbers"]
            summed = axes[0][1] if name == "dot_general" else axes.rhs_spec[1:]
            total += 2 * math.prod(result) * math.prod(right[axis] for axis in summed)
        inner = [flops_in(each) for each in jaxprs_in_params(params)]
        period = re.search(rf"{SCOPE}([1-9]\d*)", str(equation.source_info.name_stack))
        runs = params["length"] if name == "scan" else 1 / int(period[1]) if period and name == "while" else 1
        total += max(inner) if name == "cond" else sum(inner) * runs
    return total


def flops_of(work: str, leaf: jax.ShapeDtypeStruct) -> float:
    """The operations in an optimizer's matrix products."""
    if leaf.ndim < 2:
        return 0
    return leaf.size * {"soap": _SOAP_FLOPS, "muon": _MUON_FLOPS * min(leaf.shape[-2:])}.get(work, 0)


def seconds_for(work: str, leaf: jax.ShapeDtypeStruct, device: Device) -> float:
    """What one kind of work takes on one leaf."""
    passes = _PASSES[work][device is CPU]
    return passes * 4 * leaf.size / device.bandwidth + flops_of(work, leaf) / device.float32_flops
