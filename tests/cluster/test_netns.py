import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import netns
from tests.cluster.support import needs_namespaces

pytestmark = [pytest.mark.slow, needs_namespaces]

RECEIVE = """
import socket
with socket.create_server((socket.gethostname(), 7000)) as server:
    print("listening", flush=True)
    print(len(server.accept()[0].makefile("rb").read()))
"""
SEND = "import socket, sys; socket.create_connection((sys.argv[1], 7000)).sendall(bytes(1_000_000))"


def test_counters_see_what_crosses_a_limited_link():
    with netns.two_machines(bits_per_second=1e8) as (first, second):
        receive = first.command([sys.executable, "-c", RECEIVE])
        with subprocess.Popen(receive, stdout=subprocess.PIPE, text=True) as receiver:
            assert receiver.stdout.readline() == "listening\n"
            subprocess.run(second.command([sys.executable, "-c", SEND, first.address]), check=True)
            assert receiver.stdout.read() == "1000000\n"
        assert 1_000_000 < second.bytes_sent() < 1_500_000
        assert first.bytes_sent() < 100_000 < first.bytes_received()
        for machine in (first, second):
            assert "rate 100Mbit" in subprocess.check_output(machine.command(["tc", "qdisc"]), text=True)


def test_an_error_leaves_no_namespace_and_no_process():
    with pytest.raises(KeyError), netns.two_machines() as machines:
        words = machines[0].command(["sh", "-c", "echo; exec sleep 600"])
        process = subprocess.Popen(words, stdout=subprocess.PIPE)
        process.stdout.readline()
        raise KeyError
    process.communicate(timeout=60)
    assert process.returncode == -9
    assert not any(Path("/run/netns", machine.namespace).exists() for machine in machines)
