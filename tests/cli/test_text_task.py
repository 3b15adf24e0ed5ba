"""The built-in task of `jaxgrad compare`: reading a text, splitting it, and the model."""

import codecs
import tracemalloc

import numpy as np
import pytest

from jaxgrad._cli.errors import UsageError
from jaxgrad._cli.text_task import default_text, logits, read_text, text_task

TEXT = "Grüße aus Köln, à bientôt.\n" * 40


@pytest.mark.parametrize(
    "saved",
    [
        TEXT.encode(),
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
        TEXT.encode("utf-16-le"),
        TEXT.encode("utf-32"),
        TEXT.replace("\n", "\r\n").encode("utf-16"),
        TEXT.replace("\n", "\r").encode(),
    ],
    ids=["plain", "bom", "utf-16", "utf-16-be", "unmarked", "utf-32", "windows", "old-mac"],
)
def test_one_text_saved_in_many_ways_is_the_same_text(tmp_path, saved):
    (tmp_path / "a.txt").write_bytes(saved)
    assert read_text(str(tmp_path / "a.txt"))[:] == TEXT.encode()


@pytest.mark.parametrize("saved", [TEXT.encode("latin-1"), "日本語の文章。\n".encode("shift_jis") * 50])
def test_other_encodings_are_taken_as_bytes(tmp_path, saved):
    (tmp_path / "a.txt").write_bytes(saved)
    assert read_text(str(tmp_path / "a.txt"))[:] == saved


def test_utf_16_that_is_cut_short_is_refused(tmp_path):
    (tmp_path / "a.txt").write_bytes(TEXT.encode("utf-16-le")[:-1])
    with pytest.raises(UsageError, match=r"a\.txt' is damaged.*truncated"):
        read_text(str(tmp_path / "a.txt"))


@pytest.mark.parametrize("size", [490, 491, 5000, 100_000])
def test_held_out_text_is_never_trained_on(size):
    text = np.random.default_rng(0).bytes(size)
    task = text_task(text, 0)
    trained = {bytes(row[:8]) for row in task.sample(np.random.default_rng(0), 3 * size)}
    assert 0.08 < task.held_out.size / size <= 0.1
    for row in task.held_out:
        assert bytes(row) in text
        assert not any(bytes(row[i : i + 8]) in trained for i in range(len(row) - 8))


@pytest.mark.parametrize("size", [490, 5000, 31_313, 500_000])
def test_the_examples_are_those_of_a_text_with_its_stretches_cut_out(size):
    text = np.random.default_rng(0).bytes(size)
    rows = np.frombuffer(text, np.uint8)[: size // 49 * 49].reshape(-1, 49)
    is_held_out = np.arange(len(rows)) // max(1, len(rows) // 100) % 10 == 9
    windows = np.lib.stride_tricks.sliding_window_view(rows[~is_held_out].ravel(), 49)
    task, drawn = text_task(text, 0), np.random.default_rng(1).integers(len(windows), size=2000)
    np.testing.assert_array_equal(task.sample(np.random.default_rng(1), 2000), windows[drawn])
    held_out = rows[is_held_out]
    chosen = np.linspace(0, len(held_out) - 1, min(len(held_out), 768)).astype(int)
    np.testing.assert_array_equal(task.held_out, held_out[chosen])


def test_a_long_text_is_never_held_in_memory(tmp_path):
    (tmp_path / "a.txt").write_bytes("A line that ends as on Windows 🙂\r\n".encode() * 500_000)
    tracemalloc.start()
    try:
        text_task(text := read_text(str(tmp_path / "a.txt")), 0).sample(np.random.default_rng(0), 32)
        assert tracemalloc.get_traced_memory()[1] < len(text) / 8
    finally:
        tracemalloc.stop()
    assert text[:] == "A line that ends as on Windows 🙂\n".encode() * 500_000


def test_the_default_text_repeats_no_paragraph():
    paragraphs = [paragraph for paragraph in default_text().split(b"\n\n") if len(paragraph) > 200]
    assert len(paragraphs) > 100
    assert len(set(paragraphs)) > 0.99 * len(paragraphs)


def test_the_model_cannot_see_the_bytes_that_it_predicts():
    task = text_task(TEXT.encode(), 0)
    rows = task.sample(np.random.default_rng(0), 1)
    changed = rows.copy()
    changed[0, 30:] = 0
    before, after = (logits(task.params, batch[:, :-1]) for batch in (rows, changed))
    np.testing.assert_array_equal(before[:30], after[:30])
    assert not np.allclose(before[30], after[30])
