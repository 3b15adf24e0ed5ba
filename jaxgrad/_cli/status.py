"""`jaxgrad status`: shows who trains a run of islands, and what that costs."""

import argparse
import json
import time
from collections.abc import Callable
from typing import Any

from rich import filesize
from rich.console import Console, Group
from rich.table import Table
from rich.text import Text

from jaxgrad._cli.errors import UsageError
from jaxgrad._islands.run import Run, open_run
from jaxgrad._islands.status import status
from jaxgrad._islands.store import Store

_WATCH_EVERY = 5.0
_COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "Member": ("name", str),
    "Devices": ("devices", str),
    "State": ("state", str),
    "Last heard": ("seconds_silent", lambda x: f"{x:,.0f} s" if x < 120 else f"{x / 60:,.0f} min"),
    "Steps": ("steps", "{:,}".format),
    "Steps/s": ("steps_per_second", "{:g}".format),
    "Late by": ("lateness", "{:,.0f}".format),
    "Up": ("uploaded", filesize.decimal),
    "Down": ("downloaded", filesize.decimal),
    "Requests": ("requests", "{:,}".format),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the run, and how to show it."""
    parser.add_argument("run", help="the run's URL, such as s3://lab/run-7, or its folder")
    parser.add_argument("--watch", action="store_true", help="show it anew every 5 seconds, until Ctrl-C")
    parser.add_argument("--json", action="store_true", help="print one line of JSON each time")


def run(args: argparse.Namespace) -> int:
    """Prints the status, once or again and again."""
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = 1000  # A log's lines are never folded.
    try:
        found = open_run(Store(args.run))
        _show(console, found, args)
    except (OSError, ValueError, TypeError) as error:
        raise UsageError(str(error)) from None
    while args.watch:
        time.sleep(_WATCH_EVERY)
        try:
            _show(console, found, args)
        except BrokenPipeError:
            break
        except OSError as error:  # An outage is just what one watches for.
            Console(stderr=True).print(Text(f"jaxgrad status: {error}"))
    return 0


def _show(console: Console, found: Run, args: argparse.Namespace) -> None:
    facts = status(found)
    if args.json:
        print(json.dumps(facts), flush=True)
        return
    if args.watch and console.is_terminal:
        console.clear()
    console.print(_page(facts))


def _page(facts: dict[str, Any]) -> Group:
    table = Table(box=None, pad_edge=False, collapse_padding=True)
    for title, (_, form) in _COLUMNS.items():
        table.add_column(title, justify="left" if form is str else "right", overflow="fold")
    for member in facts["members"]:
        member = {**member, "name": f"{member['name'] or ''} {member['id'][:4]}".strip()}
        table.add_row(
            *(_text("" if member[key] is None else form(member[key])) for key, form in _COLUMNS.values())
        )
    training = [member for member in facts["members"] if member["state"] == "training"]
    speed = sum(member["steps_per_second"] or 0 for member in training)
    snapshot = (
        "no snapshot" if facts["snapshot_step"] is None else f"a snapshot of step {facts['snapshot_step']:,}"
    )
    return Group(
        _text(f"{facts['run']}: step {facts['step']:,}, {speed:,.1f} steps/s"),
        _text(f"Members: {len(training)} training, of {facts['members_ever']} so far"),
        _text(
            f"Model: {facts['parameters']:,} parameters, {filesize.decimal(facts['message_bytes'])} a message "
            f"by {', '.join(facts['codecs'])}"
        ),
        _text(f"Stored: {filesize.decimal(facts['bytes'])} in {facts['objects']:,} objects, with {snapshot}"),
        *([Text(), table] if facts["members"] else []),
    )


def _text(text: str) -> Text:
    """Members choose their names, which must reach the terminal as text."""
    return Text("".join(x if x.isprintable() else "?" for x in text))
