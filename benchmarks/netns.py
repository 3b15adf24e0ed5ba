"""Two "machines" on one Linux host: two network namespaces joined by a veth pair.

    with two_machines(bits_per_second=1e9) as (first, second):
        process = subprocess.Popen(second.command([sys.executable, "worker.py", first.address]))
        ...
        print(second.bytes_sent())

Nothing but the other machine can be reached from either, and every port is free in both.
"""

import contextlib
import dataclasses
import functools
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

INTERFACE = "veth0"
_ADDRESSES = ("10.77.0.1", "10.77.0.2")
_MIN_BURST_BYTES = 16_384
# The address and the command arrive as arguments, so the shell never interprets them.
_SET_HOST_NAME = 'hostname "$0" && exec "$@"'


@dataclasses.dataclass(frozen=True)
class Machine:
    """One end of the link."""

    namespace: str
    address: str

    def command(self, words: Sequence[str | os.PathLike[str]]) -> list[str]:
        """Returns the command line that runs `words` on this machine, with no process in between.

        Gloo must listen on the link, not on loopback. Plain JAX takes the address that the host name resolves
        to, so the host name is the link's address; PyTorch and jaxgrad read `GLOO_SOCKET_IFNAME`.
        """
        return [
            *("ip", "netns", "exec", self.namespace),
            *("unshare", "--uts", "sh", "-c", _SET_HOST_NAME, self.address),
            *("env", f"GLOO_SOCKET_IFNAME={INTERFACE}"),
            *map(str, words),
        ]

    def bytes_sent(self) -> int:
        """Returns the bytes that have left by the link so far, headers and acknowledgements included."""
        return self._counters()["tx"]["bytes"]

    def bytes_received(self) -> int:
        """Returns the bytes that have arrived by the link so far, headers and acknowledgements included."""
        return self._counters()["rx"]["bytes"]

    def _counters(self) -> dict[str, dict[str, int]]:
        return json.loads(_run(f"ip -n {self.namespace} -json -stats link show {INTERFACE}"))[0]["stats64"]


@contextlib.contextmanager
def two_machines(
    *, bits_per_second: float | None = None, round_trip_ms: int = 0
) -> Iterator[tuple[Machine, Machine]]:
    """Makes two linked machines, and on exit removes them and whatever still runs on them.

    Args:
        bits_per_second: The link's rate in each direction, held by `tc tbf`. `None` sets no limit.
        round_trip_ms: Each direction is delayed by half of this, which needs what `why_no_delay` names.
    """
    name = f"jaxgrad-{uuid.uuid4().hex[:12]}"
    first, second = (Machine(f"{name}-{index}", address) for index, address in enumerate(_ADDRESSES))
    with contextlib.ExitStack() as cleanup:
        for machine in (first, second):
            _run(f"ip netns add {machine.namespace}")
            cleanup.callback(remove, machine)
        if round_trip_ms:
            _join_with_delay((first, second), round_trip_ms, cleanup)
        else:
            _run(
                f"ip -n {first.namespace} link add {INTERFACE} type veth peer {INTERFACE} netns {second.namespace}"
            )
        for machine in (first, second):
            bring_up(machine, bits_per_second)
            if (
                round_trip_ms
            ):  # Otherwise TCP starts slowly again after every pause, over several round trips.
                setting = "/proc/sys/net/ipv4/tcp_slow_start_after_idle"
                _run(f"ip netns exec {machine.namespace} tee {setting}", "0")
        yield first, second


@functools.cache
def why_unavailable() -> str | None:
    """Returns why `two_machines` cannot work here, or `None` if it can."""
    if sys.platform != "linux":
        return "network namespaces need Linux"
    if os.geteuid() != 0:
        return "network namespaces need root"
    if missing := [program for program in ("ip", "tc", "unshare", "hostname") if not shutil.which(program)]:
        return f"{', '.join(missing)} not found (Debian packages: iproute2, util-linux, hostname)"
    try:
        with two_machines(bits_per_second=1e9) as (machine, _):
            subprocess.run(machine.command(["true"]), check=True, capture_output=True)
    except (RuntimeError, subprocess.CalledProcessError) as error:
        return f"network namespaces do not work here: {error}"
    return None


def why_no_delay() -> str | None:
    """Returns why a link cannot be delayed here, or `None` if it can."""
    if not (shutil.which("vde_switch") and shutil.which("wirefilter")):
        return "a delayed link needs Debian's vde-switch and vde-wirefilter"
    return why_unavailable()


def _join_with_delay(machines: Sequence[Machine], round_trip_ms: int, cleanup: contextlib.ExitStack) -> None:
    """Through two bridges in a third namespace, with `wirefilter` between them. Not every kernel has netem."""
    middle = Machine(f"{machines[0].namespace}-wire", "")
    _run(f"ip netns add {middle.namespace}")
    folder = cleanup.enter_context(tempfile.TemporaryDirectory())
    cleanup.callback(remove, middle)
    ip = f"ip -n {middle.namespace}"
    for i, machine in enumerate(machines):
        _run(f"{ip} link add end{i} type veth peer {INTERFACE} netns {machine.namespace}")
        _run(f"{ip} tuntap add tap{i} mode tap")
        _run(f"{ip} link add bridge{i} up type bridge")
        for port in (f"end{i}", f"tap{i}"):
            _run(f"{ip} link set {port} master bridge{i} up")
    inside = ["ip", "netns", "exec", middle.namespace]
    quiet: Any = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    hub = ["vde_switch", "--daemon", "--hub", "--tap", "tap0", "--sock", f"{folder}/hub"]
    subprocess.run([*inside, *hub], stdin=subprocess.DEVNULL, check=True, **quiet)
    wire = ["wirefilter", "-v", f"{folder}/hub:tap://tap1", "-d", str(round_trip_ms / 2)]
    cleanup.callback(
        cleanup.enter_context(subprocess.Popen([*inside, *wire], stdin=subprocess.PIPE, **quiet)).kill
    )


def bring_up(machine: Machine, bits_per_second: float | None = None) -> None:
    """Gives a machine's link its address, and its rate if there is one."""
    ip = f"ip -n {machine.namespace}"
    # With no IPv6 address, an idle link sends nothing that would show in the counters.
    _run(f"{ip} link set {INTERFACE} addrgenmode none")
    _run(f"{ip} address add {machine.address}/24 dev {INTERFACE}")
    _run(f"{ip} link set {INTERFACE} up")
    _run(f"{ip} link set lo up")
    if bits_per_second is not None:
        # A burst travels at full speed, so it is kept to a millisecond of the link.
        burst = max(round(bits_per_second / 8 / 1000), _MIN_BURST_BYTES)
        limit = f"rate {round(bits_per_second)}bit burst {burst} latency 200ms"
        _run(f"tc -n {machine.namespace} qdisc add dev {INTERFACE} root tbf {limit}")


def remove(machine: Machine) -> None:
    """Deletes a machine, and kills what runs on it."""
    for pid in _run(f"ip netns pids {machine.namespace}").split():
        with contextlib.suppress(ProcessLookupError):
            os.kill(int(pid), signal.SIGKILL)
    _run(f"ip netns delete {machine.namespace}")


def _run(command: str, text: str | None = None) -> str:
    result = subprocess.run(command.split(), input=text, capture_output=True, text=True, check=False)
    if result.returncode:
        raise RuntimeError(f"`{command}` failed: {result.stderr.strip()}")
    return result.stdout
