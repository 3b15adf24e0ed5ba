import contextlib
import os
import select
from concurrent.futures import ThreadPoolExecutor

from jaxgrad._cluster.output import Relay


def relay_to(descriptor, data):
    source, sink = os.pipe()
    with contextlib.closing(Relay()) as relay, open(sink, "wb") as writer:
        relay.add(open(source, "rb"), descriptor, 3)  # noqa: SIM115
        relay.start()
        return writer.write(data)


def relayed(data, *, blocking=True):
    source, sink = os.pipe()
    os.set_blocking(sink, blocking)
    with ThreadPoolExecutor() as pool, open(source, "rb") as reader:
        result = pool.submit(reader.read)
        relay_to(sink, data)
        os.close(sink)
        return result.result()


def test_progress_bars_and_bytes_that_are_not_text():
    assert relayed(b"1%\r2%\r\n\xff\n\n") == b"[rank 3] 1%\r[rank 3] 2%\r\n[rank 3] \xff\n[rank 3] \n"


def test_a_prompt_shows_at_once_and_its_line_goes_on():
    (shown, sink), pipes = os.pipe(), [os.pipe(), os.pipe()]
    with contextlib.closing(Relay()) as relay:
        for rank, (source, _) in enumerate(pipes):
            relay.add(open(source, "rb"), sink, rank)  # noqa: SIM115
        relay.start()
        for rank, text, expected in [
            (0, b"(Pdb) ", b"[rank 0] (Pdb) "),
            (0, b"1\n", b"1\n"),
            (0, b"(Pdb) ", b"[rank 0] (Pdb) "),
            (1, b"x\n", b"\n[rank 1] x\n"),
        ]:
            os.write(pipes[rank][1], text)
            assert select.select([shown], [], [], 60)[0] and os.read(shown, 100) == expected
    for descriptor in (shown, sink, pipes[0][1], pipes[1][1]):
        os.close(descriptor)


def test_an_endless_line_is_broken_and_a_full_pipe_loses_nothing():
    lines = relayed(b"x" * 3_000_000, blocking=False).splitlines()
    assert len(lines) == 3
    assert b"".join(line.removeprefix(b"[rank 3] ") for line in lines) == b"x" * 3_000_000


def test_a_process_can_still_write_when_nobody_reads():
    source, sink = os.pipe()
    os.close(source)
    assert relay_to(sink, b"x\n" * 100_000) == 200_000
    os.close(sink)
