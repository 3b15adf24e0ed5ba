"""Checks of the flags that `compare` and `plan` share."""

import argparse
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

from jaxgrad._checks import static_integer
from jaxgrad._cli.errors import UsageError
from jaxgrad._measure.named import Recipe, find_recipes


def whole_number(lowest: int, highest: int) -> Callable[[str], int]:
    """An argparse type for an integer in a range."""

    def parse(text: str) -> int:
        try:
            return static_integer("it", int(text), lowest, highest)
        except ValueError:
            message = f"must be a whole number from {lowest} to {highest:,}, not {text!r}"
            raise argparse.ArgumentTypeError(message) from None

    return parse


def recipe_list(text: str) -> list[Recipe]:
    """An argparse type for names with commas between them."""
    try:
        return find_recipes(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def writable(flag: str, file: Path) -> Path:
    """Makes the file's folder, and proves before the slow work starts that the file can be written."""
    file = Path(os.path.expanduser(file))
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("ab") if file.exists() else tempfile.TemporaryFile(dir=file.parent):
            return file
    except FileExistsError as error:
        raise UsageError(f"{flag}: {error.filename!r} is a file, not a folder") from error
    except OSError as error:
        raise UsageError(f"{flag}: cannot write {str(file)!r}: {error.strerror}") from error
