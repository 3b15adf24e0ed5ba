"""`make check-device`, on small leaves and with made-up tests."""

import pytest

from benchmarks import models
from benchmarks.device import __main__ as check
from benchmarks.device import kernels


@pytest.mark.slow
def test_one_device_stands_in_for_one_of_many_workers(monkeypatch):
    monkeypatch.setattr(models, "MODELS", {"small": lambda: models.one_leaf(512)})
    rows = list(kernels.recipe_rows())
    assert [row.work for row in rows] == [f"`shared_rmsprop`, small, {n} workers" for n in (4, 16)]
    assert all(row.ours > 0 < row.peer for row in rows)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "passes", "says"), [("pass", True, "2 passed"), ("assert 0", False, "1 failed")]
)
def test_a_failed_test_fails_the_check(body, passes, says, tmp_path, monkeypatch):
    (tmp_path / "test_own.py").write_text(f"def test_a(): pass\ndef test_b(): {body}\n")
    monkeypatch.setattr(check, "_TESTS", (str(tmp_path / "test_own.py"),))
    text, passed = check._tests("tpu", 120)
    assert (passed, says in text) == (passes, True)
