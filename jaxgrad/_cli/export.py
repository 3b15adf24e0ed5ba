"""`jaxgrad export`: writes a checkpoint's parameters as safetensors."""

import argparse

from jaxgrad._cli.errors import UsageError
from jaxgrad._train.export import export


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the source, the target and the subtree."""
    parser.add_argument("checkpoint", help="a checkpoint, or a folder of them for its newest")
    parser.add_argument("file", help="the file to write, such as model.safetensors")
    parser.add_argument(
        "--subtree", metavar="PATH", help="where the parameters are, such as 0 in a pair (default: params)"
    )


def run(args: argparse.Namespace) -> int:
    """Writes the file, and prints its path."""
    try:
        print(export(args.checkpoint, args.file, subtree=args.subtree))
    except (OSError, ValueError, ImportError) as error:
        raise UsageError(str(error)) from None
    return 0
