"""`python -m jaxgrad` in a checkout that is not installed."""

import os
import subprocess
import sys
import sysconfig
from importlib.metadata import version
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


@pytest.fixture
def run(tmp_path):
    """Python sees every installed package but jaxgrad."""
    packages = tmp_path / "packages"
    packages.mkdir()
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if "jaxgrad" not in entry.name:
            (packages / entry.name).symlink_to(entry)

    def run(*words):
        command, env = [sys.executable, "-S", "-m", "jaxgrad", *words], {**os.environ, "PYTHONPATH": packages}
        return subprocess.check_output(command, cwd=Path(__file__).parents[2], env=env, text=True)

    return run


def test_it_knows_the_version_that_is_built(run):
    assert run("--version") == f"jaxgrad {version('jaxgrad')}\n"


def test_a_command_runs(run):
    link = ["--workers=2", "--bandwidth=1Gbit", "--compute-time=1s"]
    assert "stay dense" in run("plan", "1M", *link, "--recipes=dense")
