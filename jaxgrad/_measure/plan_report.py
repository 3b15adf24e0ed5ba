"""The result of `plan`: its model of time, its verdict, its table and its plot."""

import dataclasses
import os
from typing import Any

import numpy as np

from jaxgrad._measure.text import format_bandwidth, format_bytes, format_ratio, format_seconds, table

# Headers take 66 of the 1,514 bytes of a full Ethernet frame with TCP.
_PAYLOAD_SHARE = 1448 / 1514
# Times this close are a tie, which goes to the recipe that is listed first.
_TIE = 0.05


@dataclasses.dataclass(frozen=True)
class Option:
    """What one recipe would cost. Times are in seconds, and are averages per step.

    Attributes:
        name: The recipe's name.
        code: The line that builds it, given a learning rate `lr`.
        every: The steps between two exchanges.
        bytes_per_worker: What one worker, with all its devices, sends to the others per step.
        extra_memory: Bytes of state on each worker, beside the optimizer's own.
        codec_time: What its update takes beyond an optimizer alone, measured on the local device.
        latency_time: The wait for the link's latency.
        transfer_time: The wait for the link's bandwidth.
        step_time: The sum of those three and the compute time, less what is hidden.
        bytes_inside_worker: What a worker's devices send each other per step, for FSDP and for the scheme.
        memory_per_device: A device's share of the parameters, their gradients and all state.
        overlap_time: How much of the link's time can hide behind the gradient.
    """

    name: str
    code: str
    every: int
    bytes_per_worker: float
    extra_memory: int
    codec_time: float
    latency_time: float
    transfer_time: float
    step_time: float
    bytes_inside_worker: float
    memory_per_device: int
    overlap_time: float = 0.0

    def _waiting(self, slowdown: Any = 1) -> Any:
        return np.maximum(self.latency_time + self.transfer_time * slowdown - self.overlap_time, 0)


def transfer_time(bytes_per_worker: float, bits_per_second: float) -> float:
    """Seconds to send these bytes over a full-duplex link."""
    return 8 * bytes_per_worker / (bits_per_second * _PAYLOAD_SHARE)


@dataclasses.dataclass(frozen=True, repr=False)
class Plan:
    """The result of `plan`. Print it for a table and the verdict.

    Attributes:
        parameters: The size of the model.
        workers: The number of workers.
        bits_per_second: Each worker's bandwidth.
        latency: One way, in seconds.
        compute_time: A step with no exchange, in seconds.
        device: The kind of device on which the codecs were timed.
        options: One for each recipe, dense first.
        devices_per_worker: The devices that each worker shards the model over.
    """

    parameters: int
    workers: int
    bits_per_second: float
    latency: float
    compute_time: float
    device: str
    options: tuple[Option, ...]
    devices_per_worker: int = 1

    @property
    def best(self) -> Option:
        """The first option within 5% of the shortest step. That is dense unless compression clearly pays."""
        return _fastest(self.options)

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Saves a plot of step time against bandwidth, in the format that the path's suffix names."""
        from matplotlib.figure import Figure
        from matplotlib.ticker import EngFormatter

        given = self.bits_per_second
        bandwidths = np.geomspace(min(1e7, given / 10), max(1e11, given * 10), 200)
        figure = Figure(figsize=(8, 5), layout="constrained")
        axes = figure.subplots()
        for option in self.options:
            times = option.step_time + option._waiting(given / bandwidths) - option._waiting()
            axes.loglog(bandwidths, times, label=option.name, linewidth=3 if option is self.best else 1.5)
        axes.axvline(given, color="gray", linestyle="--", label=f"your link, {format_bandwidth(given)}")
        axes.set(xlabel="bandwidth of each worker", ylabel="predicted time a step")
        axes.xaxis.set_major_formatter(EngFormatter(unit="bit/s"))
        axes.yaxis.set_major_formatter(lambda seconds, _: format_seconds(seconds))
        axes.set_title(self._setting(), fontsize="medium")
        axes.grid(alpha=0.3)
        axes.legend()
        figure.savefig(path, dpi=120)

    def __repr__(self) -> str:
        dense = self.options[0]
        sharded = self.devices_per_worker > 1
        links = ("between workers", "inside a worker") if sharded else ("bytes a step",)
        header = (
            "recipe",
            *links,
            "extra memory",
            "on a device",
            "codec",
            "waiting",
            "time a step",
            "speed-up",
        )
        rows = [
            (
                option.name,
                format_bytes(option.bytes_per_worker),
                *([format_bytes(option.bytes_inside_worker)] if sharded else []),
                format_bytes(option.extra_memory),
                format_bytes(option.memory_per_device),
                format_seconds(option.codec_time),
                format_seconds(float(option._waiting())),
                format_seconds(option.step_time),
                format_ratio(dense.step_time, option.step_time),
            )
            for option in self.options
        ]
        caveat = (
            "This predicts time, not quality: `jaxgrad compare` measures the loss.\n"
            "A device holds its share of the parameters, gradients and state, and activations besides.\n"
            f"The codecs were timed on this machine ({self.device}), so run it on the kind that will train."
        )
        grid = table(header, rows, align="l".ljust(len(header), "r"))
        return "\n\n".join([self._setting(), grid, *self._verdict(), caveat])

    def _setting(self) -> str:
        devices = f" of {self.devices_per_worker:,} devices" if self.devices_per_worker > 1 else ""
        return (
            f"{self.parameters:,} parameters, {self.workers:,} workers{devices}, "
            f"{format_bandwidth(self.bits_per_second)}, latency {format_seconds(self.latency)}, "
            f"compute {format_seconds(self.compute_time)} a step"
        )

    def _verdict(self) -> list[str]:
        dense, best = self.options[0], self.best
        if best is dense:
            return [f"Best: stay dense. No recipe is more than {_TIE:.0%} faster.\ntx = {dense.code}"]
        verdict = [f"Best: {best.name}, the first listed within {_TIE:.0%} of the fastest.\ntx = {best.code}"]
        if best.every > 1:
            steady = _fastest(tuple(option for option in self.options if option.every == 1))
            verdict.append(f"Best that exchanges at every step: {steady.name}.\ntx = {steady.code}")
        return verdict


def _fastest(options: tuple[Option, ...]) -> Option:
    shortest = min(option.step_time for option in options)
    return next(option for option in options if option.step_time <= shortest * (1 + _TIE))
