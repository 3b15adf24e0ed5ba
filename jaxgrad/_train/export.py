"""Taking a model out for use: its parameters alone, as safetensors."""

import math
import os
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgrad._cluster.service import say
from jaxgrad._train.folder import as_path
from jaxgrad._train.processes import on_first_process
from jaxgrad._train.replicate import on_host, unreplicate
from jaxgrad._train.snapshot import as_box, describe
from jaxgrad._train.source import alone, find
from jaxgrad._train.worker_axis import worker_axis
from jaxgrad._train.writer import wait_for_saves

# One key of a `jax.tree_util.keystr`: a quoted key, an index or another key, or an attribute.
_KEY = re.compile(r"""\['(.*?)'\]|\["(.*?)"\]|\[(?:<flat index )?(.*?)>?\]|\.(\w+)""")


class _Tree(NamedTuple):
    """A state or a checkpoint. `read` takes a leaf's index, and whether to keep only one worker's values."""

    leaves: list[dict[str, Any]]
    per_worker: set[int]
    read: Callable[[int, bool], np.ndarray]


def export(source: Any, file: str | os.PathLike[str], *, subtree: str | None = None) -> Path:
    """Writes a model's parameters, whole and without a worker axis, to a safetensors file.

    Each is named by its path, such as `layers.0.kernel`, or `params` if it is the only array. Where workers hold
    different parameters, as in an open `local_steps` window, they are the first worker's.

    Args:
        source: A `TrainState` or any other pytree, sharded or not; then all processes call this, and the first writes.
            Or the path of a checkpoint, or of a folder of them for its newest finite one; that needs no model, no
            optimizer and no other process.
        file: Where to write. It is replaced only once the new one is complete.
        subtree: Where the parameters are, such as `"0"` in `(params, opt_state)`, or `""` for everything. By default it
            is `params` if there is such a field or key, or else everything, unless that includes an optimizer's state.

    Returns:
        The file's path.

    Raises:
        FileNotFoundError: If there is no complete checkpoint.
        ValueError: If the parameters cannot be found, or the checkpoint is damaged.
    """
    from_disk = isinstance(source, str | os.PathLike)
    tree = _of_checkpoint(source) if from_disk else _of_state(source)
    names = _names(tree.leaves, subtree)
    has_axis = all(i in tree.per_worker for i in names.values() if tree.leaves[i]["shape"])
    tensors = {name: tree.read(i, has_axis and i in tree.per_worker) for name, i in names.items()}
    target = Path(file).expanduser().absolute()
    if from_disk:
        _write(target, tensors)
    else:
        on_first_process(lambda: _write(target, tensors))
    return target


def _of_state(state: Any) -> _Tree:
    leaves = jax.tree.leaves(state)

    def read(index: int, one_worker: bool) -> np.ndarray:
        return on_host(unreplicate(leaves[index]) if one_worker else leaves[index])

    return _Tree(describe(state), set(worker_axis(state)[1]), read)


def _of_checkpoint(path: str | os.PathLike[str]) -> _Tree:
    wait_for_saves()
    if not (source := find(as_path(path), alone, finite=True)):
        raise FileNotFoundError(f"There is no complete checkpoint in {os.fspath(path)}.")
    if not source.manifest.get("finite", True):
        say(f"{source.path} was saved after its run had diverged")
    leaves = source.manifest["leaves"]

    def read(index: int, one_worker: bool) -> np.ndarray:
        shape = leaves[index]["shape"]
        if not math.prod(shape):
            return np.zeros(shape[one_worker:], jnp.dtype(leaves[index]["dtype"]))
        rows = (slice(source.survivors[0], source.survivors[0] + 1),) if one_worker else ()
        if (
            index in source.per_worker
            and not one_worker
            and len(source.survivors) < source.manifest["workers"]
        ):
            raise ValueError(f"{source.path} lacks other machines' parts of state{leaves[index]['path']}.")
        (value,) = source.read([(index, as_box(rows, shape))])
        return value[0].copy() if one_worker else value

    return _Tree(leaves, source.per_worker, read)


def _names(leaves: list[dict[str, Any]], subtree: str | None) -> dict[str, int]:
    """The index of each leaf to write, by its name in the file."""
    paths = [".".join(map("".join, _KEY.findall(leaf["path"]))) for leaf in leaves]
    tops = list(dict.fromkeys(path.split(".")[0] for path in paths))
    is_mixed = "params" not in tops and any(re.search(r"\.(count|trace|mu|nu)\b", x["path"]) for x in leaves)
    prefix = subtree if subtree is not None else "params" if "params" in tops else ""
    chosen = [i for i, path in enumerate(paths) if not prefix or f"{path}.".startswith(f"{prefix}.")]
    if not chosen or (subtree is None and is_mixed):
        fault = "This state also holds an optimizer's" if chosen else f"This state has nothing at {prefix!r}"
        raise ValueError(f"{fault}. Say which subtree is the model: its top level has {tops}.")
    names = {}
    for i in chosen:
        name = paths[i].removeprefix(prefix).removeprefix(".") or "params"
        if name in names:
            raise ValueError(
                f"{leaves[names[name]]['path']} and {leaves[i]['path']} would both be named {name!r}."
            )
        if leaves[i]["dtype"].startswith("key"):
            raise ValueError(f"state{leaves[i]['path']} is a random key, which safetensors cannot hold.")
        names[name] = i
    return names


def _write(file: Path, tensors: dict[str, np.ndarray]) -> None:
    import safetensors.numpy

    file.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=file.parent) as folder:
        draft = Path(folder, file.name)
        draft.touch()
        mode = draft.stat().st_mode  # safetensors would let only the owner read it.
        try:
            safetensors.numpy.save_file(
                {name: np.asarray(x, order="C") for name, x in tensors.items()}, draft
            )
        except safetensors.SafetensorError as error:
            raise ValueError(f"Could not write {file}: {error}") from error
        draft.chmod(mode)
        draft.replace(file)
