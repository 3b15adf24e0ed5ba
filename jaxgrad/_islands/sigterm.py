"""Holding back SIGTERM until the islands of this process have sent what they have."""

import os
import signal
import threading
from types import FrameType

_holders: set[object] = set()
_pid, _received = 0, False


def hold(holder: object) -> None:
    """Notes the signal from now on, unless the program handles it itself."""
    global _pid, _received
    _holders.add(holder)
    if (
        threading.current_thread() is threading.main_thread()
        and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    ):
        _pid, _received = os.getpid(), False
        signal.signal(signal.SIGTERM, _note)


def release(holder: object) -> None:
    """Undoes `hold`."""
    _holders.discard(holder)
    if not _holders and threading.current_thread() is threading.main_thread():
        _restore()


def was_received() -> bool:
    return _received and signal.getsignal(signal.SIGTERM) is _note


def exit_status() -> SystemExit:
    """Ends the program as a shell would report the signal."""
    return SystemExit(128 + signal.SIGTERM)


def _restore() -> None:
    if signal.getsignal(signal.SIGTERM) is _note:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _note(number: int, frame: FrameType | None) -> None:
    global _received
    if os.getpid() != _pid or not _holders:  # A fork, such as a loader's worker, has nothing to send.
        _restore()
        signal.raise_signal(number)
    _received = True
