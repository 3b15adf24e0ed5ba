"""Saving and restoring a state with Orbax."""

import dataclasses
import glob
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, Sharding

from jaxgrad._checks import static_integer
from jaxgrad._train import folder as folders
from jaxgrad._train.layout import TrainState
from jaxgrad._train.migrations import Saved, SavedLeaf, migrate
from jaxgrad._train.processes import on_first_process
from jaxgrad._train.replicate import is_key
from jaxgrad._train.resize import count_workers, resize

T = TypeVar("T")


def save(folder: str | os.PathLike[str], state: Any, *, keep: int | None = None) -> Path:
    """Adds a checkpoint of `state` to a folder.

    It holds every worker's own values, residuals and open windows included, and appears only once it is
    complete. With many processes, all call this with one folder on a file system that they share.

    Args:
        folder: Where one run's checkpoints go. A local or mounted path, not a URL, created if need be.
        state: A `TrainState`, or any other pytree of arrays and numbers.
        keep: If given, all but the newest `keep` checkpoints in the folder are then deleted.

    Returns:
        The new checkpoint's path.

    Raises:
        ValueError: If the processes do not see the same folder. `fit` checks that before its first step.
    """
    import orbax.checkpoint as ocp

    root = folders.local_path(folder)
    keep = None if keep is None else static_integer("keep", keep, 1)
    contents = {"workers": count_workers(state), "leaves": _describe(state)}
    leaves = map(_storable, jax.tree.leaves(state))
    arrays = {str(i): leaf for i, leaf in enumerate(leaves) if leaf.size}  # Orbax refuses empty arrays.
    if not arrays:
        raise ValueError("state holds no values to save.")
    jax.block_until_ready(arrays)
    step = int(state.step) if isinstance(state, TrainState) else None
    folders.create_shared(root)
    partial = Path(on_first_process(lambda: str(folders.begin(root, step))))
    # Orbax finds the parts of its packed format with an unescaped glob, and loses them under "run[1]".
    with ocp.PyTreeCheckpointer(use_ocdbt=glob.escape(str(root)) == str(root)) as checkpointer:
        checkpointer.save(partial / folders.ARRAYS, arrays)
    return Path(on_first_process(lambda: str(folders.commit(partial, contents, keep))))


def restore(folder: str | os.PathLike[str], like: T) -> T:
    """Loads the newest checkpoint in a folder.

    If `like` has another number of workers, each gets the mean of the saved workers' floating-point values,
    so the mean of what was not yet sent stays the same. A checkpoint of an older format is converted as it is
    read. With many processes, all call this.

    Args:
        folder: A folder that `save` wrote to, or the path of one checkpoint in it.
        like: A state of the same model and optimizer, such as a fresh one from `init`. It gives the structure
            and the devices; its values are not used.

    Returns:
        The saved state, placed as `like` is.

    Raises:
        FileNotFoundError: If there is no complete checkpoint.
        ValueError: If the checkpoint is damaged, is of another model, or has a newer format. The message names
            the file, the first leaf that differs, or both versions. Delete a damaged checkpoint to use the one
            before.
    """
    root = folders.local_path(folder)
    wanted, workers = _describe(like), count_workers(like)

    def verified_newest() -> str | None:
        try:
            checkpoint = folders.find(root)
        except FileNotFoundError:
            return None
        folders.verify(checkpoint)
        return str(checkpoint)

    found = on_first_process(verified_newest)
    if found is None:
        raise FileNotFoundError(f"There is no complete checkpoint in {root}.")
    checkpoint = Path(found)
    saved = _open(checkpoint, like)
    _check_same_model(checkpoint, saved, wanted, workers)
    leaves, treedef = jax.tree.flatten(like)
    stored = {str(i): _stored_form(leaf) for i, leaf in enumerate(leaves)}
    if saved.workers and workers and saved.workers != workers:
        # One leaf at a time, because all workers' values of it have to meet on the host.
        resized = resize(like, saved.workers, workers, lambda i: saved.leaves[i].read())
        arrays = {str(i): _place(value, stored[str(i)]) for i, value in resized}
    else:
        arrays = _load(checkpoint, saved, stored)
    for name in stored.keys() - arrays.keys():
        arrays[name] = _place(np.zeros(stored[name].shape, stored[name].dtype), stored[name])
    return treedef.unflatten(_as_type_of(leaf, arrays[str(i)]) for i, leaf in enumerate(leaves))


def _describe(tree: Any) -> list[dict[str, Any]]:
    described = []
    for path, leaf in jax.tree.leaves_with_path(tree):
        name = jax.tree_util.keystr(path)
        array = leaf if hasattr(leaf, "dtype") else np.asarray(leaf)
        if not any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.number, bool, jax.dtypes.prng_key)):
            raise TypeError(f"A checkpoint holds only arrays and numbers, but state{name} is {leaf!r}.")
        described.append({"path": name, "shape": list(array.shape), "dtype": str(array.dtype)})
    return described


@dataclasses.dataclass(frozen=True)
class _OnDisk:
    """The `read` of a leaf whose values are as they were saved."""

    checkpoint: Path
    name: str

    def __call__(self) -> np.ndarray:
        return _read(self.checkpoint, {self.name: None})[self.name]


def _open(checkpoint: Path, like: Any) -> Saved:
    """What a checkpoint holds, in the current format."""

    def leaf(index: int, path: str, shape: list[int], dtype: str) -> SavedLeaf:
        read = _OnDisk(checkpoint, str(index)) if math.prod(shape) else lambda: np.zeros(shape, dtype)
        return SavedLeaf(path, tuple(shape), dtype, read)

    manifest = folders.read_manifest(checkpoint)
    leaves = tuple(leaf(i, **described) for i, described in enumerate(manifest["leaves"]))
    return migrate(Saved(manifest["workers"], leaves), manifest["format_version"], like)


def _check_same_model(checkpoint: Path, saved: Saved, wanted: list[dict], workers: int | None) -> None:
    def different(fault: str) -> ValueError:
        return ValueError(f"The checkpoint {checkpoint} is of another model or optimizer: {fault}.")

    saved_paths, paths = [leaf.path for leaf in saved.leaves], [leaf["path"] for leaf in wanted]
    if saved_paths != paths:
        if lacking := set(paths) - set(saved_paths):
            raise different(f"it has no state{min(lacking)}")
        if extra := set(saved_paths) - set(paths):
            raise different(f"it also has state{min(extra)}")
        raise different("its leaves are in another order")
    for old, new in zip(saved.leaves, wanted, strict=True):
        shape = list(old.shape)
        if shape and saved.workers and workers:
            shape[0] = shape[0] // saved.workers * workers
        if (shape, old.dtype) != (new["shape"], new["dtype"]):
            raise different(
                f"its state{old.path} is {old.dtype}{list(old.shape)}, not {new['dtype']}{new['shape']}"
            )


def _storable(leaf: Any) -> jax.Array | np.ndarray:
    leaf = jax.random.key_data(leaf) if is_key(leaf) else leaf
    return leaf if _spread(leaf) else np.asarray(leaf)


def _spread(leaf: Any) -> bool:
    """Whether Orbax should handle a leaf shard by shard. In a job, it takes only arrays that span the job."""
    sharding = getattr(leaf, "sharding", None)
    if sharding is None or len(sharding.device_set) == 1:
        return False
    return jax.process_count() == 1 or not sharding.is_fully_addressable


def _stored_form(leaf: Any) -> jax.ShapeDtypeStruct:
    sharding: Sharding | None = getattr(leaf, "sharding", None)
    if isinstance(getattr(sharding, "mesh", None), AbstractMesh):
        sharding = None
    array = jax.eval_shape(jax.random.key_data, leaf) if is_key(leaf) else leaf
    array = array if hasattr(array, "dtype") else np.asarray(array)
    return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)


def _load(checkpoint: Path, saved: Saved, forms: dict[str, jax.ShapeDtypeStruct]) -> dict[str, Any]:
    """Places each leaf that is not empty. Those that a migration computes pass through the host, one at a time."""
    arrays, direct = {}, {}
    for leaf, (name, form) in zip(saved.leaves, forms.items(), strict=True):
        if not form.size:
            continue
        # A migration may give one saved array to several leaves, and each needs its own copy.
        if isinstance(leaf.read, _OnDisk) and leaf.read.name not in direct:
            direct[leaf.read.name] = name
        else:
            arrays[name] = _place(np.asarray(leaf.read()), form)
    shardings = {old: forms[new].sharding if _spread(forms[new]) else None for old, new in direct.items()}
    for old, value in _read(checkpoint, shardings).items() if direct else ():
        arrays[direct[old]] = _place(value, forms[direct[old]])
    return arrays


def _read(checkpoint: Path, shardings: Mapping[str, Sharding | None]) -> dict[str, Any]:
    """Reads the named arrays, each onto its sharding or else onto the host."""
    import orbax.checkpoint as ocp

    how = {
        name: ocp.RestoreArgs(restore_type=np.ndarray)
        if sharding is None
        else ocp.ArrayRestoreArgs(sharding=sharding)
        for name, sharding in shardings.items()
    }
    request = ocp.args.PyTreeRestore(dict.fromkeys(shardings, 0), restore_args=how, partial_restore=True)
    with ocp.PyTreeCheckpointer() as checkpointer:
        return checkpointer.restore(checkpoint / folders.ARRAYS, args=request)


def _place(value: Any, form: jax.ShapeDtypeStruct) -> Any:
    if form.sharding is None or isinstance(value, jax.Array):
        return value
    return jax.make_array_from_callback(form.shape, form.sharding, lambda index: np.array(value[index]))


def _as_type_of(leaf: Any, value: Any) -> Any:
    if is_key(leaf):
        return jax.random.wrap_key_data(value, dtype=leaf.dtype)
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return jnp.asarray(value)
    if isinstance(leaf, jax.Array | np.ndarray):
        return value
    return type(leaf)(value[()])
