"""`jaxgrad plan`: which recipe is fastest on my link?"""

import argparse
import dataclasses
import json
from collections.abc import Callable
from pathlib import Path

from rich.console import Console

from jaxgrad._cli import flags
from jaxgrad._cli.errors import UsageError
from jaxgrad._measure import units
from jaxgrad._measure.named import PLANNED, RECIPES
from jaxgrad._measure.plan import plan
from jaxgrad._measure.shapes import model_leaves

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the flags."""
    parser.add_argument("model", help="the number of parameters, such as 124M or 7B")
    parser.add_argument("--workers", required=True, type=flags.whole_number(2, 10**6), metavar="N")
    parser.add_argument(
        "--bandwidth",
        required=True,
        type=_checked(units.parse_bandwidth, "--bandwidth"),
        metavar="RATE",
        help="of each worker in each direction, such as 1Gbit or 125MB/s",
    )
    parser.add_argument(
        "--compute-time",
        required=True,
        type=_checked(units.parse_seconds, "--compute-time"),
        metavar="TIME",
        help="of a step on one worker alone, optimizer included, such as 300ms",
    )
    parser.add_argument(
        "--latency",
        default="0",
        type=_checked(units.parse_seconds, "--latency"),
        metavar="TIME",
        help="one way, which is half of a ping, such as 5ms (default: 0)",
    )
    parser.add_argument(
        "--recipes",
        type=flags.recipe_list,
        default=",".join(PLANNED),
        metavar="A,B,C",
        help=f"any of {', '.join(RECIPES)} (default: the first {len(PLANNED)})",
    )
    parser.add_argument(
        "--plot", metavar="FILE", help="save step time against bandwidth as .png, .svg or .pdf"
    )
    parser.add_argument(
        "--devices-per-worker",
        type=flags.whole_number(1, 10**6),
        default=1,
        metavar="N",
        help="that each worker shards the model over, as in FSDP (default: 1)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of the table")


def run(args: argparse.Namespace) -> int:
    """Prints the plan."""
    try:
        leaves = model_leaves(args.model, args.devices_per_worker)
    except ValueError as error:
        raise UsageError(str(error)) from error
    plot_file = None if args.plot is None else _plot_file(args.plot)
    with Console(stderr=True).status("Compiling and timing the codecs"):
        result = plan(
            leaves,
            workers=args.workers,
            bandwidth=args.bandwidth,
            compute_time=args.compute_time,
            latency=args.latency,
            recipes=[recipe.name for recipe in args.recipes],
            devices_per_worker=args.devices_per_worker,
        )
    print(
        json.dumps(dataclasses.asdict(result) | {"best": result.best.name}, indent=2) if args.json else result
    )
    if plot_file:
        result.plot(plot_file)
        if not args.json:
            print(f"\nSaved {plot_file}.")
    return 0


def _checked(parse: Callable[[str, str], float], flag: str) -> Callable[[str], str]:
    """An argparse type that leaves the text for `plan` to read, but names the flag if it is bad."""

    def check(text: str) -> str:
        try:
            parse(text, flag)
        except ValueError as error:
            raise UsageError(str(error)) from error
        return text

    return check


def _plot_file(path: str) -> Path:
    if Path(path).suffix.lower() not in _PLOT_SUFFIXES:
        raise UsageError(f"--plot {path!r} must end in one of {', '.join(_PLOT_SUFFIXES)}")
    return flags.writable("--plot", Path(path))
