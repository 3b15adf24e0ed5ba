"""A run in format 1, with every codec, stays readable. `python -m tests.islands.test_format FOLDER` records one."""

import json
import shutil
import sys
import zlib
from pathlib import Path

import chex
import numpy as np
import optax
import pytest
import safetensors

import jaxgrad as jg
from jaxgrad._cli import status
from jaxgrad._cli.main import main
from jaxgrad._islands import updates

FIXTURE = Path(__file__).with_name("fixtures") / "format-1"
COMPRESSORS = {
    "pooled": jg.best_of(4, pool=100),
    "best_of": jg.best_of(4),
    "top_k": jg.top_k(5, bits=2),
    "random_k": jg.random_k(5),
    "quantize": jg.quantize(3, block_size=8),
    "threshold": jg.threshold(0.5),
    "low_rank": jg.low_rank(1),
    "cast": jg.cast("float16"),
    "dense": None,
}


def record(folder):
    rng, tx = np.random.default_rng(0), jg.outbox(optax.identity(), 1.0)
    draw = lambda: {name: list(rng.normal(size=(2, 8, 4)).astype(np.float32)) for name in COMPRESSORS}  # noqa: E731
    compressor = jg.per_leaf(COMPRESSORS, {name: name for name in COMPRESSORS})
    with jg.Island(folder / "run", compressor=compressor, fewer_bytes=0, name="recorder") as island:
        params, state = island.join(params := draw(), tx.init(params))
        for _ in range(3):
            out, state = tx.update(draw(), state, params)
            params, state = island.exchange(optax.apply_updates(params, out), state)
    common = updates.common_model(params, state)
    np.savez(
        folder / "model", **{f"{name}.{i}": x for name, pair in common.items() for i, x in enumerate(pair)}
    )


@pytest.mark.slow
def test_it_gives_the_model_that_its_member_held():
    model, step = jg.read_model(FIXTURE / "run")
    chex.assert_trees_all_close(model, dict(np.load(FIXTURE / "model.npz")), atol=1e-5)
    assert step == 3


def test_a_message_is_as_the_guide_says():
    (path,) = FIXTURE.glob("run/log/*/000000000001")
    with safetensors.safe_open(path, "numpy") as file:
        metadata, tensors = file.metadata(), [file.get_tensor(name) for name in ("float32", "uint8")]
    assert (
        metadata["crc32"]
        == f"{zlib.crc32(b''.join([metadata['fields'].encode(), *map(bytes, tensors)])):08x}"
    )
    names = "format gain is_last member number report run run_step steps"
    assert list(json.loads(metadata["fields"])) == names.split()


def test_status_watches_until_interrupted_and_outlasts_damage(tmp_path, capsys, monkeypatch):
    run = shutil.copytree(FIXTURE / "run", tmp_path / "run")
    last = max(run.glob("log/*/*"))

    def wait(seconds):
        if not last.stat().st_size:
            raise KeyboardInterrupt
        last.write_bytes(b"")

    monkeypatch.setattr(status.time, "sleep", wait)
    assert main(["status", str(run), "--watch", "--json"]) == 130
    whole, damaged = map(json.loads, capsys.readouterr().out.splitlines())
    assert (whole["step"], whole["parameters"], whole["objects"]) == (3, 9 * 64, 6)
    assert [(x["name"], x["state"], x["steps"]) for x in whole["members"]] == [("recorder", "left", 3)]
    assert damaged["members"][0]["name"] is None


if __name__ == "__main__":
    record(Path(sys.argv[1]))
