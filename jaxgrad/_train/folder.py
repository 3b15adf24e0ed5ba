"""A folder of checkpoints: their names, their manifests, and how one becomes visible.

A checkpoint is written under a name that ends in `.partial`, synced, and then renamed, so a folder with a
final name was once complete. Its manifest holds a checksum of every file: Orbax keeps none of the arrays.
"""

import json
import os
import re
import shutil
import uuid
import zlib
from pathlib import Path
from typing import Any

from jaxgrad._train.processes import gather, on_first_process

FORMAT_VERSION = 2  # Each step up needs an entry in `migrations.MIGRATIONS`.
MANIFEST = "jaxgrad.json"
ARRAYS = "arrays"

_NAME = re.compile(r"checkpoint-(\d+)(-step-\d+)?")
_PARTIAL = ".partial"


def local_path(path: str | os.PathLike[str]) -> Path:
    """Returns the absolute form of a user's path."""
    text = os.fspath(path)
    if not text or "://" in text:
        raise ValueError(f"A checkpoint folder must be a local or mounted path, got {text!r}.")
    return Path(text).expanduser().absolute()


def create_shared(folder: Path) -> None:
    """Creates a folder, and checks that it can be written and is the same one for every process."""

    def leave_mark() -> str:
        mark = folder / f".probe-{uuid.uuid4().hex}"
        mark.mkdir(parents=True)
        return mark.name

    mark = folder / on_first_process(leave_mark)
    sees_it = gather(mark.exists())
    on_first_process(mark.rmdir)
    if not all(sees_it):
        raise ValueError(
            f"Process {sees_it.index(False)} does not see the first process's checkpoint folder. Give every "
            f"process the same path, on a file system that they share. This one was given {folder}."
        )


def checkpoints(folder: Path) -> list[Path]:
    """The complete checkpoints in a folder, oldest first."""
    found = [path for path in folder.iterdir() if _NAME.fullmatch(path.name)] if folder.is_dir() else []
    return sorted(found, key=_number)


def _number(checkpoint: Path) -> int:
    return int(checkpoint.name.split("-")[1])


def begin(folder: Path, step: int | None) -> Path:
    """Clears what interrupted saves left, and makes the folder in which to write the next checkpoint."""
    for path in folder.glob(f"*{_PARTIAL}"):
        if _NAME.fullmatch(path.stem):
            shutil.rmtree(path)
    # Numbered in the order of saving, so that a second save at one step never overwrites the first.
    number = max(map(_number, checkpoints(folder)), default=0) + 1
    partial = folder / f"checkpoint-{number:06d}{'' if step is None else f'-step-{step}'}{_PARTIAL}"
    partial.mkdir()
    return partial


def commit(partial: Path, contents: dict[str, Any], keep: int | None) -> Path:
    """Writes the manifest, gives the checkpoint its final name, and only then removes old ones."""
    files = sorted(path for path in partial.rglob("*") if path.is_file())
    checksums = {path.relative_to(partial).as_posix(): _checksum(path) for path in files}
    manifest = {"format_version": FORMAT_VERSION, **contents, "files": checksums}
    manifest["checksum"] = _own_checksum(manifest)
    (partial / MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n", encoding="utf-8")
    for path in [*partial.rglob("*"), partial]:
        _sync(path)
    final = partial.rename(partial.with_suffix(""))
    _sync(final.parent)
    for old in checkpoints(final.parent)[:-keep] if keep else []:
        shutil.rmtree(old.rename(old.with_suffix(_PARTIAL)))
    return final


def find(path: Path) -> Path:
    """Returns `path` if it is one checkpoint, or else the newest in it."""
    if path.suffix == _PARTIAL:
        raise ValueError(f"{path} is a half-written checkpoint. Restore from {path.parent} instead.")
    if found := checkpoints(path):
        return found[-1]
    if (path / MANIFEST).exists() or (path / ARRAYS).is_dir():
        return path
    raise FileNotFoundError(f"There is no complete checkpoint in {path}.")


def read_manifest(checkpoint: Path) -> dict[str, Any]:
    """A checkpoint's manifest, unchecked."""
    return json.loads((checkpoint / MANIFEST).read_bytes())


def verify(checkpoint: Path) -> None:
    """Checks a checkpoint's manifest, and every file against it."""

    def damaged(fault: str) -> ValueError:
        return ValueError(
            f"The checkpoint {checkpoint} is damaged: {fault}. Delete it to use an earlier one."
        )

    try:
        manifest = read_manifest(checkpoint)
        is_newer = manifest["format_version"] > FORMAT_VERSION
    except (FileNotFoundError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise damaged(f"{MANIFEST} is missing or unreadable") from error
    if is_newer:
        raise ValueError(
            f"The checkpoint {checkpoint} has a newer format, version {manifest['format_version']}. This "
            f"jaxgrad reads up to version {FORMAT_VERSION}: upgrade it."
        )
    if manifest.pop("checksum", None) != _own_checksum(manifest):
        raise damaged(f"{MANIFEST} has changed")
    for name, checksum in manifest["files"].items():
        if not (checkpoint / name).is_file():
            raise damaged(f"{name} is missing")
        if _checksum(checkpoint / name) != checksum:
            raise damaged(f"{name} has changed")


def _own_checksum(manifest: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(manifest, sort_keys=True).encode())


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(1 << 22):
            checksum = zlib.crc32(chunk, checksum)
    return checksum


def _sync(path: Path) -> None:
    if os.name == "posix":  # Windows can open neither a folder nor a read-only file for this.
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
