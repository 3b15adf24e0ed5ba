"""The `jaxgrad` command. Each command's module has `add_arguments(parser)` and `run(args) -> int`."""

import argparse
import importlib
import sys
from collections.abc import Sequence
from typing import NoReturn

from jaxgrad._cli.errors import UsageError

VERSION = "0.1.0"  # The build reads it from here, so a checkout that is not installed knows it too.
_COMMANDS = {
    "compare": "train one model with and without compression, and compare loss and bytes",
    "export": "write the parameters of a checkpoint, or of a run of islands, as safetensors",
    "launch": "start a script as several processes, with torchrun's flags",
    "plan": "predict which recipe is fastest on a link",
    "status": "show the members of a run of islands, their speed and their traffic",
}
_BAD_INPUT = 2
_INTERRUPTED = 130


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(message)


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command line and returns its exit code."""
    words = list(sys.argv[1:] if argv is None else argv)
    top = _Parser(prog="jaxgrad", description="Gradient compression and sharing for JAX.")
    top.add_argument("--version", action="version", version=f"jaxgrad {VERSION}")
    commands = top.add_subparsers(dest="command", required=True)
    for name, summary in _COMMANDS.items():
        commands.add_parser(name, help=summary)
    prog = "jaxgrad"
    try:
        # Only the first word is parsed here, so that the rest reaches the command untouched.
        name = top.parse_args(words[:1]).command
        prog = f"jaxgrad {name}"
        command = importlib.import_module(f"jaxgrad._cli.{name}")
        parser = _Parser(prog=prog, description=_COMMANDS[name], allow_abbrev=False)
        command.add_arguments(parser)
        return command.run(parser.parse_args(words[1:]))
    except UsageError as error:
        print(f"{prog}: {error}", file=sys.stderr)
        return _BAD_INPUT
    except KeyboardInterrupt:
        print(f"{prog}: interrupted", file=sys.stderr)
        return _INTERRUPTED
