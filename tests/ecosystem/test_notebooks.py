import importlib.metadata
import os
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import nbclient
import nbformat
import pytest

FOLDER = Path(__file__).parents[2] / "notebooks"
NAMES = sorted(path.stem for path in FOLDER.glob("*.ipynb"))


def read(name):
    return nbformat.read(FOLDER / f"{name}.ipynb", as_version=4)


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_runs_from_top_to_bottom(name, tmp_path):
    notebook = read(name)
    env = {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1", **os.environ, "IPYTHONDIR": str(tmp_path)}
    env.pop("MPLBACKEND", None)
    nbclient.NotebookClient(notebook, timeout=900, startup_timeout=300).execute(cwd=str(tmp_path), env=env)
    nbformat.write(notebook, tmp_path / f"{name}.ipynb")  # To look at the plots, run pytest with --basetemp.

    outputs = [output for cell in code_cells(notebook) for output in cell.outputs]
    plots = sum("image/png" in output.get("data", {}) for output in outputs)
    assert plots > 0
    text = "".join(output.get("text", "") for output in outputs)
    assert "Warning" not in text
    if name != "2_compressors":
        runs = {
            run: (float(loss), int(n)) for run, loss, n in re.findall(r"(\w+): loss (\S+),.* (\d+)×", text)
        }
        assert runs["compressed"][1] >= 100
        assert runs["compressed"][0] < 1.05 * runs["dense"][0]
        assert all(loss < 0.1 for loss, _ in runs.values())  # It starts at about 0.45, and the noise is 0.04.


def test_all_three_have_no_outputs_and_the_same_first_cell():
    cells = [code_cells(read(name)) for name in NAMES]
    assert len(cells) == 3
    assert len({own[0].source for own in cells}) == 1
    assert not any(cell.outputs or cell.execution_count for own in cells for cell in own)


@pytest.fixture
def pip(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(subprocess, "run", run := mock.Mock(return_value=mock.Mock(returncode=0)))
    return run


def run_first_cell(source):
    exec(code_cells(read(NAMES[0]))[0].source.replace('SOURCE = ""', f"SOURCE = {source!r}"), {})


def test_the_first_cell_never_gives_pip_a_bare_name(pip):
    with pytest.raises(FileNotFoundError, match="jaxgrad"):
        run_first_cell("jaxgrad")
    Path("jaxgrad").mkdir()
    run_first_cell("jaxgrad")
    run_first_cell("git+file:///a/clone")
    assert [call.args[0] for call in pip.call_args_list] == [
        [sys.executable, "-m", "pip", "install", target]
        for target in (str(Path.cwd() / "jaxgrad"), "git+file:///a/clone")
    ]


def test_the_last_cell_checks_the_device_from_a_checkout(pip):
    source = code_cells(read(NAMES[0]))[-1].source.replace('CHECKOUT = ""', 'CHECKOUT = "."')
    pip.return_value = mock.Mock(returncode=1, stdout="the report", stderr="no device")
    with pytest.raises(RuntimeError, match="no device"):
        exec(source, {})
    assert (pip.call_args.args[0][1:], pip.call_args.kwargs["cwd"]) == (
        ["-m", "benchmarks.device"],
        Path.cwd(),
    )


def test_the_first_cell_says_what_is_missing_or_failed(pip, monkeypatch):
    monkeypatch.setattr(importlib.metadata, "distributions", lambda name: iter(()))
    with pytest.raises(RuntimeError, match="set SOURCE"):
        run_first_cell("")
    pip.return_value = mock.Mock(returncode=1, stderr="no pyproject.toml")
    with pytest.raises(RuntimeError, match=r"no pyproject\.toml"):
        run_first_cell(".")
