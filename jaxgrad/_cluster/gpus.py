"""Counts a machine's GPUs without starting a JAX backend, and divides them among its processes."""

import ctypes
import itertools
import socket
import warnings

from jaxgrad._cluster.environment import Environment, Place

_VISIBLE = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")


def count_gpus(env: Environment) -> int:
    """Returns the number of GPUs that a process with these variables sees."""
    listed = _listed(env)
    return len(_in_driver() if listed is None else listed)


def identify(env: Environment) -> list[str]:
    """Names the visible GPUs so that processes can compare them. A container or a cgroup numbers its own from 0."""
    listed = _listed(env)
    return [] if listed == [] else _in_driver() or [f"{socket.gethostname()}:{each}" for each in listed or []]


def choose_gpus(place: Place, visible: list[list[str]]) -> list[int] | None:
    """Returns this process's share of its visible GPUs, as indices among them, or `None` to keep them all.

    Args:
        place: This process's.
        visible: What `identify` returned in each process.
    """
    own = visible[place.rank]
    sharers = [rank for rank, each in enumerate(visible) if set(each) == set(own)]
    # A process that is shown a single GPU, or as many as Slurm gives each task, already has its share.
    if len(sharers) == 1 or len(own) <= max(place.own_gpus, 1):
        return None
    (each, idle), turn = divmod(len(own), len(sharers)), sharers.index(place.rank)
    if each == 0:
        raise ValueError(
            f"{len(sharers)} processes on this machine cannot divide {len(own)} visible GPU(s): "
            "start fewer, or set JAX_PLATFORMS=cpu"
        )
    if idle and turn == 0:
        warnings.warn(f"{len(sharers)} processes leave {idle} of {len(own)} GPUs idle", stacklevel=4)
    return [own.index(gpu) for gpu in visible[sharers[0]][turn * each : (turn + 1) * each]]


def _listed(env: Environment) -> list[str] | None:
    for name in _VISIBLE:
        if name in env:
            # CUDA stops at the first entry that names no device, such as -1.
            return list(itertools.takewhile(_names_a_gpu, env[name].replace(" ", "").split(",")))
    return None


def _names_a_gpu(entry: str) -> bool:
    return entry.isdigit() or entry.startswith(("GPU-", "MIG-"))


def _in_driver() -> list[str]:
    """The UUID of each GPU that CUDA shows this process."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    count, device, uuid, found = ctypes.c_int(0), ctypes.c_int(0), ctypes.create_string_buffer(16), []
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return []
    for index in range(count.value):
        driver.cuDeviceGet(ctypes.byref(device), index)
        driver.cuDeviceGetUuid_v2(uuid, device)  # The first version gives all slices of a GPU the same.
        found.append(uuid.raw.hex())
    return found
