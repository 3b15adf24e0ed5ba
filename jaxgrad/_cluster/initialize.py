"""Joins this process to its job, whichever launcher started it."""

import importlib.util
import math
import numbers
import os
import signal
import socket
import sys
import threading
from types import TracebackType
from typing import Any

import jax

from jaxgrad._cluster import cache, gpus, network, overlap, peers, service
from jaxgrad._cluster.environment import Place, find_place, in_kubernetes_job, in_tpu_pod, parse_number

_CLEANUP_SECONDS = 5


def initialize(*, timeout: float = 300, peer_timeout: float | None = None) -> None:
    """Connects the processes of a job, so that `jax.devices()` lists the devices of all of them.

    Call it in every process, before anything that uses a device. It reads the variables of `jaxgrad launch`,
    torchrun, Azure ML, MPI, Slurm, Kubeflow, a Kubernetes job or a TPU pod. In a process that is alone, or already
    connected, it connects nothing. Processes that see the same GPUs divide them. In a job that may be restarted, it
    turns on JAX's compilation cache, if all processes see the same `~/.cache`. It adds to `XLA_FLAGS`, and on a single
    core sets `PJRT_NPROC`, so that a CPU can [compute beside an exchange](overlap.md#what-the-compiler-needs).

    Args:
        timeout: The seconds to wait for the coordinator, which rank 0 runs, and then for the other processes.
            If one has not joined by then, JAX aborts the rest with `DEADLINE_EXCEEDED`.
        peer_timeout: The seconds after which a process that is lost, frozen or cut off ends the job. One that is only
            slow is waited for. The default is `$JAXGRAD_PEER_TIMEOUT`, or 30.

    Raises:
        ValueError: The variables are incomplete or contradictory, or there are too few GPUs.
        TimeoutError: The coordinator could not be reached.
        OSError: The coordinator's port is in use.
        RuntimeError: JAX has already used a device, or an indexed Kubernetes job lacks `jax[k8s]`.
    """
    if peer_timeout is None:
        text = os.environ.get(peers.TIMEOUT_VARIABLE) or str(peers.DEFAULT_TIMEOUT)
        peer_timeout = parse_number(text, peers.TIMEOUT_VARIABLE, low=1)
    for name, value in {"timeout": timeout, "peer_timeout": peer_timeout}.items():
        if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 < float(value) < 2**31 - 1:
            raise ValueError(f"{name} must be a positive, finite number of seconds, not {value!r}")
    if jax.distributed.is_initialized():
        return
    timeouts = {
        "initialization_timeout": math.ceil(timeout),
        "heartbeat_timeout_seconds": math.ceil(peer_timeout),
    }
    place, watch = find_place(os.environ), None
    if place:
        overlap.prepare()
        _connect(place, timeout, timeouts)
        watch = peers.Watch(place.rank, _introduce(place), peer_timeout)
        watch.start()
        cache.turn_on(lambda topic, value: service.exchange(topic, place.rank, place.count, value))
    elif in_tpu_pod(os.environ) or in_kubernetes_job(os.environ):
        if not (in_tpu_pod(os.environ) or importlib.util.find_spec("kubernetes")):
            raise RuntimeError(
                "This pod of an indexed Kubernetes job would train alone, because JAX cannot ask for the others: "
                "pip install 'jax[k8s]'. If it should be alone, set WORLD_SIZE=1."
            )
        _start(**timeouts)
    else:
        cache.turn_on(lambda topic, value: [value])
        return
    _exit_soon_after_an_exception(watch)


def _connect(place: Place, timeout: float, timeouts: dict[str, int]) -> None:
    address = network.join(place.host, place.port)
    bind_address = os.environ.get("JAX_COORDINATOR_BIND_ADDRESS")
    # The first of several machines may call itself localhost.
    is_local = network.is_loopback(place.host) and not place.spans_machines
    if is_local:
        bind_address = bind_address or address
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    if place.rank == 0:
        fix = "set JAX_COORDINATOR_PORT to a free one in every process"
        network.check_port(place.host if is_local else "", place.port, fix)
    else:
        network.wait_for_coordinator(place.host, place.port, timeout)
    network.bypass_proxy(place.host)
    _start(
        coordinator_address=address,
        num_processes=place.count,
        process_id=place.rank,
        # JAX's own detection would give every Slurm or MPI process a single GPU.
        cluster_detection_method="deactivate",
        coordinator_bind_address=bind_address,
        **timeouts,
    )
    network.bind_gloo(place.host, place.port, is_local=is_local)


def _start(**options: Any) -> None:
    """JAX takes SIGTERM for its preemption service, after which it ends nothing. This gives it back."""
    handler = signal.getsignal(signal.SIGTERM)
    jax.distributed.initialize(**options)
    is_wanted = "JAX_ENABLE_PREEMPTION_SERVICE" in os.environ
    if handler is not None and not is_wanted and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)


def _introduce(place: Place) -> list[str]:
    """Takes this process's share of the GPUs, and returns the name of each process's machine."""
    may_divide = not os.environ.get("JAX_LOCAL_DEVICE_IDS") and jax.config.values["jax_platforms"] != "cpu"
    visible = gpus.identify(os.environ) if may_divide and place.local_count != 1 else []
    everyone = service.exchange("hosts", place.rank, place.count, [socket.gethostname(), visible])
    if chosen := gpus.choose_gpus(place, [each for _, each in everyone]):
        for option in ("jax_cuda_visible_devices", "jax_rocm_visible_devices"):
            jax.config.update(option, ",".join(map(str, chosen)))
    return [host for host, _ in everyone]


def _exit_soon_after_an_exception(watch: peers.Watch | None) -> None:
    """At exit JAX waits five minutes for the other processes, which hides a failure from the launcher."""
    previous = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        previous(kind, error, traceback)
        if not sys.flags.inspect and not hasattr(sys, "ps1"):
            if watch:
                watch.expect_a_loss()
            timer = threading.Timer(_CLEANUP_SECONDS, os._exit, [1])
            timer.daemon = True
            timer.start()
            sys.stdout.flush()

    sys.excepthook = hook
