"""Copies the processes' output to the launcher's, a whole line at a time, each with its rank.

When all fall quiet, an unfinished line is shown too: it may be a prompt.
"""

import os
import select
import selectors
import threading
from typing import IO

_CHUNK_BYTES = 2**16
_MAX_LINE_BYTES = 2**20
_QUIET_SECONDS = 0.1


class Relay:
    """A thread of its own, so that a stalled reader of the output never delays stopping the job."""

    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        self._closing = threading.Event()
        self._open: dict[int, _Lines] = {}  # By descriptor, whose line has been shown in part.
        self._thread = threading.Thread(target=self._copy, daemon=True)

    def add(self, source: IO[bytes], descriptor: int, rank: int) -> None:
        """Adds a pipe to copy to `descriptor`. Call it before `start`."""
        self._selector.register(source, selectors.EVENT_READ, _Lines(source, descriptor, rank, self._open))

    def start(self) -> None:
        """Starts copying."""
        self._thread.start()

    def close(self) -> None:
        """Copies what is left in the pipes, and closes them."""
        self._closing.set()
        if self._thread.is_alive():
            self._thread.join()
        for key in list(self._selector.get_map().values()):
            key.data.close()
        self._selector.close()

    def _copy(self) -> None:
        while self._selector.get_map():
            closing = self._closing.is_set()
            ready = self._selector.select(_QUIET_SECONDS)
            if closing and not ready:
                return
            for key in () if ready else self._selector.get_map().values():
                key.data.show_unfinished()
            for key, _ in ready:
                if chunk := os.read(key.fd, _CHUNK_BYTES):
                    key.data.feed(chunk)
                else:
                    self._selector.unregister(key.fileobj)
                    key.data.close()


class _Lines:
    def __init__(
        self, source: IO[bytes], descriptor: int, rank: int, open_lines: dict[int, "_Lines"]
    ) -> None:
        self._source = source
        self._descriptor = descriptor
        self._prefix = f"[rank {rank}] ".encode()
        self._open = open_lines
        self._unfinished = b""

    def feed(self, chunk: bytes) -> None:
        # A carriage return ends a line too: progress bars never send a line feed.
        lines = (self._unfinished + chunk).splitlines(keepends=True)
        self._unfinished = b"" if chunk.endswith((b"\n", b"\r")) else lines.pop()
        self._show(lines)
        if len(self._unfinished) > _MAX_LINE_BYTES:
            self.feed(b"\n")

    def show_unfinished(self) -> None:
        if self._unfinished:
            self._show([self._unfinished])
            self._unfinished, self._open[self._descriptor] = b"", self

    def close(self) -> None:
        if self._unfinished or self._open.get(self._descriptor) is self:
            self.feed(b"\n")
        self._source.close()

    def _show(self, lines: list[bytes]) -> None:
        if lines:
            owner = self._open.pop(self._descriptor, None)
            start = b"" if owner is self else b"\n" + self._prefix if owner else self._prefix
            _write(self._descriptor, start + self._prefix.join(lines))


def _write(descriptor: int, data: bytes) -> None:
    while data:
        try:
            data = data[os.write(descriptor, data) :]
        except BlockingIOError:
            select.select([], [descriptor], [])
        except OSError:
            return  # The job goes on when nobody reads its output any more, as after `| head`.
