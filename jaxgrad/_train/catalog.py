"""What the folders of a job's machines hold, and which checkpoint to go on from when they share no disk."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jaxgrad._train import folder as folders

_MOST_LISTED = 10

# One folder's checkpoints, as `listing` describes them.
Listing = list[dict[str, Any]]


def parts_of(manifest: dict[str, Any]) -> dict[str, int]:
    """The checksum of each part, by its folder. In format 1 the checkpoint is its own only part."""
    return manifest.get("parts") or {"": manifest["checksum"]}


def newest_finite(checkpoints: list[Path]) -> Path | None:
    """The last of these that was not saved after the run had diverged."""
    return next((each for each in checkpoints[::-1] if folders.read_manifest(each).get("finite", True)), None)


def listing(root: Path) -> Listing:
    """The newest checkpoints in this process's folder whose manifest is whole, and the parts that it has of each."""
    found = []
    for checkpoint in folders.candidates(root)[-_MOST_LISTED:]:
        with contextlib.suppress(folders.DamagedError):
            manifest = folders.read_manifest(checkpoint)
            step = manifest.get("step") or folders.step_of(checkpoint) or 0
            entry = {
                "id": manifest.get("id", str(manifest["checksum"])),
                "path": str(checkpoint),
                "order": [manifest.get("finite", True), step, checkpoint.name],
                "parts": [part for part in parts_of(manifest) if (checkpoint / part).is_dir()],
                "follows": manifest.get("follows", {}),
            }
            found.append(entry)
    return found


def _held(listings: list[Listing]) -> set[str]:
    return {f"{entry['id']}/{part}" for each in listings for entry in each for part in entry["parts"]}


def best(listings: list[Listing]) -> str | None:
    """The id of the checkpoint that is furthest on, of those that cost no machine that is here its own state.

    A machine whose last save was cut short lacks its part, but has one that this part follows. One that is new,
    or was away at that save, has neither.
    """
    held = _held(listings)

    def rank(entry: dict[str, Any]) -> Any:
        lacking = [before for part, before in entry["follows"].items() if f"{entry['id']}/{part}" not in held]
        return entry["order"][0], not any(held.intersection(before) for before in lacking), entry["order"]

    entries = [entry for each in listings for entry in each if entry["parts"]]
    return max(entries, key=rank)["id"] if entries else None


def lineage(listings: list[Listing], part: Callable[[int], str]) -> dict[str, list[str]]:
    """For each part of a new checkpoint, the earlier parts in the same folder that it descends from."""
    before, found = best(listings), {}
    for process, each in enumerate(listings):
        for entry in (entry for entry in each if entry["id"] == before):
            older = {name for own in entry["parts"] for name in entry["follows"].get(own, [])}
            found[part(process)] = sorted(_held([[entry]]) | (older & _held([each])))
    return found
