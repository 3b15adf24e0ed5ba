"""The example, under real launchers. The reference is one process with two devices, and no launcher."""

import importlib.util
import re
import shutil
import subprocess
import sys

import pytest

from benchmarks import netns
from tests.cluster.support import (
    LAUNCH,
    ROOT,
    finish,
    needs_namespaces,
    run,
    run_off_the_network,
    script,
    started,
)

pytestmark = pytest.mark.slow

EXAMPLE = ROOT / "examples/many_processes.py"

# Runs the example with one more listener, which can kill a worker and which fingerprints the final state.
WATCHED = """
    import hashlib, os, runpy, signal, sys, time
    from pathlib import Path
    import jax, jaxgrad, numpy

    class Watch(jaxgrad.Listener):
        def on_step(self, report):
            first_attempt = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
            if first_attempt and report.step == 50 and os.environ["RANK"] == os.environ.get("VICTIM"):
                while not list(Path(sys.argv[-1]).glob("*/jaxgrad.json")) or list(Path(sys.argv[-1]).glob("*.partial")):
                    time.sleep(0.01)  # The save of step 40 is still being written.
                os.kill(os.getpid(), signal.SIGKILL)

        def on_end(self, report):
            leaves = [numpy.asarray(leaf.addressable_data(0)) for leaf in jax.tree.leaves(report.state)]
            digest = hashlib.sha256(b"".join(leaf.tobytes() for leaf in leaves))
            print("state", jax.process_index(), digest.hexdigest())

    fit = jaxgrad.fit
    jaxgrad.fit = lambda *args, listeners, **more: fit(*args, listeners=[*listeners, Watch()], **more)
    runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""


def losses(out):
    return re.findall(r"step (\d+) loss (\S+)", out)


def states(out):
    return dict(re.findall(r"state (\d) (\w+)", out))


def on_machine(machine, rank, head, *words):
    return machine.command(
        [*LAUNCH, "--nnodes=2", f"--node-rank={rank}", f"--master-addr={head.address}", *words]
    )


@pytest.fixture(scope="module")
def reference():
    expected = losses(run([sys.executable, EXAMPLE], JAX_NUM_CPU_DEVICES=2)[0])
    assert float(expected[-1][1]) < float(expected[0][1]) / 4
    return expected


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    return run([*LAUNCH, "--nproc-per-node=2", script(folder, WATCHED), EXAMPLE])[0]


def test_launch(reference, unbroken):
    assert "[rank 1] process 1 of 2, 2 workers" in unbroken
    assert losses(unbroken) == reference


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="PyTorch is not installed (make torch)")
def test_torchrun(reference):
    torchrun = [sys.executable, "-m", "torch.distributed.run"]
    out, _ = run_off_the_network([*torchrun, "--standalone", "--nproc-per-node=2", EXAMPLE])
    assert "process 1 of 2" in out
    assert losses(out) == reference


@pytest.mark.skipif(not shutil.which("mpirun"), reason="mpirun is not installed (Debian: openmpi-bin)")
def test_mpirun(reference):
    is_open_mpi = "Open MPI" in subprocess.check_output(["mpirun", "--version"], text=True)
    flags = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"] if is_open_mpi else []
    out, _ = run_off_the_network(["mpirun", *flags, "-n", 2, sys.executable, EXAMPLE])
    assert "process 1 of 2" in out
    assert losses(out) == reference


@needs_namespaces
def test_two_machines(reference):
    with netns.two_machines() as (first, second), started(on_machine(second, 1, first, EXAMPLE)) as other:
        assert losses(run(on_machine(first, 0, first, EXAMPLE))[0]) == reference
        assert "[rank 1] process 1 of 2" in finish(other)[0]
        assert second.bytes_sent() > 10_000


def check_resumed(out, unbroken):
    # Steps 1, 20 and 40 ran once: the second attempt went on from the checkpoint.
    assert losses(out) == losses(unbroken)
    assert states(out) == states(unbroken)
    assert len(set(states(out).values())) == 2  # Each worker has a residual of its own.


def test_a_killed_worker_resumes_bit_identically(tmp_path, unbroken):
    words = ["--max-restarts=1", script(tmp_path, WATCHED), EXAMPLE, "--checkpoints", tmp_path / "run"]
    out, err = run([*LAUNCH, "--nproc-per-node=2", *words], VICTIM=1)
    assert "restart 1 of 1" in err
    check_resumed(out, unbroken)


@needs_namespaces
@pytest.mark.parametrize("victim", [0, 1])
def test_both_machines_restart(tmp_path, unbroken, victim):
    words = ["--max-restarts=1", script(tmp_path, WATCHED), EXAMPLE, "--checkpoints", tmp_path / "run"]
    with (
        netns.two_machines() as (first, second),
        started(on_machine(second, 1, first, *words), VICTIM=victim) as other,
    ):
        out, err = run(on_machine(first, 0, first, *words), VICTIM=victim)
        assert "restart 1 of 1" in err
        check_resumed(out + finish(other)[0], unbroken)
