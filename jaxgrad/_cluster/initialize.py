"""Joins this process to its job, whichever launcher started it."""

import math
import numbers
import os
import sys
import threading
from types import TracebackType

import jax

from jaxgrad._cluster import network
from jaxgrad._cluster.environment import Place, find_place, in_tpu_pod
from jaxgrad._cluster.gpus import choose_gpus

_CLEANUP_SECONDS = 5


def initialize(*, timeout: float = 300) -> None:
    """Connects the processes of a job, so that `jax.devices()` lists the devices of all of them.

    Call it in every process, before anything that uses a device. It reads the variables of `jaxgrad launch`,
    torchrun, Azure ML, MPI, Slurm or a TPU pod. In a process that is alone, or already connected, it does
    nothing. One process on a machine keeps all its GPUs, and several divide those that are visible.

    Args:
        timeout: The seconds to wait for the coordinator, which rank 0 runs, and then for the other processes.
            If one has not joined by then, JAX aborts the rest with `DEADLINE_EXCEEDED`.

    Raises:
        ValueError: The variables are incomplete or contradictory, or there are too few GPUs.
        TimeoutError: The coordinator could not be reached.
        OSError: The coordinator's port is in use.
        RuntimeError: JAX has already used a device.
    """
    if isinstance(timeout, bool) or not isinstance(timeout, numbers.Real) or not 0 < timeout < 2**31 - 1:
        raise ValueError(f"timeout must be a positive, finite number of seconds, not {timeout!r}")
    if jax.distributed.is_initialized():
        return
    if place := find_place(os.environ):
        _connect(place, choose_gpus(place, os.environ) if _may_divide_gpus() else None, timeout)
        network.bind_gloo(place.host, place.port)
    elif in_tpu_pod(os.environ):
        jax.distributed.initialize(initialization_timeout=math.ceil(timeout))
    else:
        return
    _exit_soon_after_an_exception()


def _may_divide_gpus() -> bool:
    return not os.environ.get("JAX_LOCAL_DEVICE_IDS") and jax.config.values["jax_platforms"] != "cpu"


def _connect(place: Place, gpus: list[int] | None, timeout: float) -> None:
    address = network.join(place.host, place.port)
    bind_address = os.environ.get("JAX_COORDINATOR_BIND_ADDRESS")
    if network.is_loopback(place.host):
        bind_address = bind_address or address
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    if place.rank == 0:
        network.check_port(place.host, place.port, "set JAX_COORDINATOR_PORT to a free one in every process")
    else:
        network.wait_for_coordinator(place.host, place.port, timeout)
    network.bypass_proxy(place.host)
    jax.distributed.initialize(
        coordinator_address=address,
        num_processes=place.count,
        process_id=place.rank,
        local_device_ids=gpus,
        # JAX's own detection would give every Slurm or MPI process a single GPU.
        cluster_detection_method="deactivate",
        initialization_timeout=math.ceil(timeout),
        coordinator_bind_address=bind_address,
    )


def _exit_soon_after_an_exception() -> None:
    """At exit JAX waits five minutes for the other processes, which hides a failure from the launcher."""
    previous = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        previous(kind, error, traceback)
        if not sys.flags.inspect and not hasattr(sys, "ps1"):
            timer = threading.Timer(_CLEANUP_SECONDS, os._exit, [1])
            timer.daemon = True
            timer.start()
            sys.stdout.flush()

    sys.excepthook = hook
