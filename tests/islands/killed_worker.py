"""Forks a member for each request that a run of messages, snapshots and prunings makes, and kills it there."""

import itertools
import os
import resource
import signal
import sys
from pathlib import Path

from jaxgrad._islands import snapshots
from jaxgrad._islands.store import Store, StoreError
from tests.islands.protocol import Plain


class Doomed(Store):
    def __init__(self, folder, last, in_the_middle):
        super().__init__(folder)
        self.last, self.in_the_middle = last, in_the_middle

    def delete(self, keys):
        for key in keys:
            super().delete([key])

    def _request(self, verb, *args, **kwargs):
        if verb in ("write", "delete"):
            self.last -= 1
            if self.last < 0 and verb == "write" and self.in_the_middle:
                # The kernel ends the process, with no handler, once the file has 50 bytes.
                signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
                resource.setrlimit(resource.RLIMIT_FSIZE, (50, 50))
            elif self.last < 0:
                os.kill(os.getpid(), signal.SIGKILL)
        return super()._request(verb, *args, **kwargs)


def live(store, record):
    member = Plain(store, start=100)
    for sent in range(1, 4):
        member.send(1)
        record.write_text(str(sent))
        member.snapshot()


def fill_the_disk(folder):
    member, limits = Plain(folder), resource.getrlimit(resource.RLIMIT_FSIZE)
    message = member.compose(1)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50, limits[1]))
    try:
        member.member.store(*message)
    except StoreError as error:
        print(error)
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    member.member.store(*message)


if __name__ == "__main__":
    import obstore  # noqa: F401  Loaded once. It may only be used after the forks.

    root, snapshots.PART_BYTES = Path(sys.argv[1]), 16
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for in_the_middle in (False, True):
        for last in itertools.count():
            name = f"{in_the_middle}-{last}"
            (root / f"{name}.sent").write_text("0")
            if not (child := os.fork()):
                live(Doomed(root / name, last, in_the_middle), root / f"{name}.sent")
                os._exit(0)
            code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            assert code in (0, -signal.SIGKILL, -signal.SIGXFSZ)
            if not code:
                break
    fill_the_disk(root / "full")
