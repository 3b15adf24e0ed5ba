"""Says which machine has gone silent.

JAX's heartbeats decide when a job ends, because they do not depend on Python's lock. But JAX names no machine, and
Gloo only the neighbour that it lost, which may be a bystander.
"""

import atexit
import contextlib
import itertools
import threading
import time

import jax

from jaxgrad._cluster import service

DEFAULT_TIMEOUT = 30
TIMEOUT_VARIABLE = "JAXGRAD_PEER_TIMEOUT"

_BEAT_SECONDS = 0.75
_MISSED_BEATS = 3
_FOR_EVER_MS = 10**12


class Watch:
    """Gives signs of life, and follows those of the other processes, on threads."""

    def __init__(self, own: int, hosts: list[str], timeout: float) -> None:
        self._own, self._hosts = own, hosts
        self._beat = min(_BEAT_SECONDS, timeout / 10)
        self._patience = timeout * 0.4  # JAX's last heartbeat may be half a timeout older than the fault.
        self._timeout, self._failed = timeout, False
        self._answered = time.monotonic()
        self._signs = {process: ("", self._answered) for process in range(len(hosts)) if process != own}
        self._ended = threading.Event()
        jobs = [self._give, self._follow, *[self._hold_the_line] * (own != 0)]
        self._threads = [threading.Thread(target=job, daemon=True) for job in jobs]

    def start(self) -> None:
        """Watches until the program ends."""
        for thread in self._threads:
            thread.start()
        atexit.register(self._leave)

    def expect_a_loss(self) -> None:
        """After an exception, a few missed beats are enough to name a process."""
        self._patience, self._failed = min(self._patience, _MISSED_BEATS * self._beat), True

    def _give(self) -> None:
        store, key = service.client(), f"{service.SIGNS}{self._own}"
        with contextlib.suppress(jax.errors.JaxRuntimeError):  # The coordinator is gone, and JAX says so.
            for beat in itertools.count():
                store.key_value_set(key, str(beat), allow_overwrite=True)
                signs, now = dict(store.key_value_dir_get(service.SIGNS)), time.monotonic()
                for process, (before, _) in list(self._signs.items()):
                    if (sign := signs.get(f"{service.SIGNS}{process}", "")) != before or sign == service.LEFT:
                        self._signs[process] = sign, now
                self._answered = now
                if self._ended.wait(self._beat) or not jax.distributed.is_initialized():
                    return

    def _follow(self) -> None:
        named: set[int] = set()
        while not self._ended.wait(self._beat / 4) and jax.distributed.is_initialized():
            silent = {p for p, (_, last) in self._signs.items() if self._answered - last > self._patience}
            if self._own and time.monotonic() - self._answered > self._patience:
                silent = {0}  # It runs the store.
            for process in silent - named:
                self._name(process)
            named = silent

    def _hold_the_line(self) -> None:
        """JAX aborts moments after the coordinator's connection breaks, sooner than any beat is missed."""
        try:
            service.client().blocking_key_value_get(f"jaxgrad/hang up/{self._own}", _FOR_EVER_MS)
        except jax.errors.JaxRuntimeError as error:
            if "UNAVAILABLE" in str(error) and jax.distributed.is_initialized():
                self._name(0)

    def _name(self, process: int) -> None:
        service.say(
            f"process {process} on {self._hosts[process]} does not answer. "
            f"A job ends when one is gone, or has been silent for {self._timeout:g} seconds."
        )

    def _leave(self) -> None:
        if self._failed:
            time.sleep(self._patience + self._beat)
        self._ended.set()
        self._threads[0].join(self._timeout)
        if jax.distributed.is_initialized():
            with contextlib.suppress(jax.errors.JaxRuntimeError):
                for key in (f"{service.SIGNS}{self._own}", f"jaxgrad/hang up/{self._own}"):
                    service.client().key_value_set(key, service.LEFT, allow_overwrite=True)
                self._threads[-1].join(self._timeout)
