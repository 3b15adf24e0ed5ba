"""What a run's objects say of it. It reads listings, manifests and headers, but no payload."""

import collections
import contextlib
import math
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from jaxgrad._islands import codecs, files, messages, snapshots
from jaxgrad._islands.positions import START
from jaxgrad._islands.run import Run
from jaxgrad._islands.store import Entry

_SILENT = 30  # Seconds without a message, or four of a member's usual gaps.
_REQUESTS_AT_ONCE = 16
_TEXTS = ("name", "devices")
_NUMBERS = ("steps", "steps_per_second", "lateness", "requests", "uploaded", "downloaded")


def status(run: Run) -> dict[str, Any]:
    """For JSON. `members` has those with messages in the bucket, the latest first."""
    log = [entry for entry in run.store.list(messages.PREFIX) if messages.parse_key(run, entry.key)]
    saved = [
        entry
        for entry in run.store.list(snapshots.PREFIX)
        if snapshots.MANIFEST_KEY.fullmatch(entry.key) or snapshots.parse_part_key(run, entry.key)
    ]
    kept = snapshots.read_catalog(run).kept
    positions, logs = kept[0].positions if kept else {}, collections.defaultdict(list)
    for entry in sorted(log):
        logs[entry.key.split("/")[1]].append(entry)
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        members = list(pool.map(lambda item: _member(run, *item), logs.items()))
    steps = {member: each.steps for member, each in positions.items()}
    for member in members:
        member["steps"] = steps[member["id"]] = max(
            member["steps"] or 0, positions.get(member["id"], START).steps
        )
    return {
        "run": run.store.name,
        "step": sum(steps.values()),
        "parameters": sum(math.prod(leaf.shape) for leaf in run.model.leaves.values()),
        "codecs": list(map(codecs.as_text, run.model.codecs)),
        "message_bytes": run.model.payload_bytes,
        "snapshot_step": sum(each.steps for each in positions.values()) if kept else None,
        "objects": len(log) + len(saved),
        "bytes": sum(entry.size for entry in log + saved),
        "members_ever": len(steps),
        "members": sorted(members, key=lambda member: member["seconds_silent"]),
    }


def _member(run: Run, member: str, entries: list[Entry]) -> dict[str, Any]:
    last, number = entries[-1], int(entries[-1].key.rpartition("/")[2])
    message = messages.Message(member, number)
    with contextlib.suppress(files.Damaged):
        start = run.store.get_start(last.key, min(8 + files.HEADER_LIMIT, last.size)) if last.size else None
        message = messages.from_fields(run, member, number, files.header_of(start or b"")[1])
    report, silent = message.report or {}, max(time.time() - last.modified, 0)
    usual = (last.modified - entries[0].modified) / max(len(entries) - 1, 1)
    return {
        "id": member,
        "state": "left" if message.is_last else "silent" if silent > max(_SILENT, 4 * usual) else "training",
        "seconds_silent": round(silent, 1),
        "messages": number + 1,
        "gain": message.gain or None,
        **{name: x if isinstance(x := report.get(name), str) else None for name in _TEXTS},
        **{
            name: x if isinstance(x := report.get(name), int | float) and 0 <= x < 1e18 else None
            for name in _NUMBERS
        },
    }
