"""The example that fine-tunes a published model. It downloads that by name."""

import re

import jax
import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import LocalEntryNotFoundError

from tests.ecosystem.flax_support import skip_if_nnx_lags_behind_jax
from tests.train.problem import run_python

pytestmark = pytest.mark.slow

# From GPT2LMHeadModel of transformers 5.27.1, in PyTorch: the likeliest next token at each place, and its logit.
TEXT = "Two workers train one model over a slow link."
NEXT = [383, 379, 379, 1194, 286, 1194, 8667, 4512, 284, 198]
LOGITS = [-27.4353, -68.4149, -59.4549, -40.0663, -63.4655, -48.4762, -67.4371, -57.252, -54.6078, -54.7418]


@pytest.fixture(scope="module")
def example():
    skip_if_nnx_lags_behind_jax()
    from examples import distilgpt2

    try:
        hf_hub_download(distilgpt2.NAME, "model.safetensors")
    except LocalEntryNotFoundError as error:
        pytest.skip(f"the Hugging Face hub cannot be reached: {error}")
    return distilgpt2


def test_the_model_gives_the_published_logits(example):
    from flax import nnx

    graphdef, params = example.load_model()
    with jax.default_matmul_precision("highest"):
        (logits,) = jax.jit(lambda params, x: nnx.merge(graphdef, params)(x))(
            params, example.encode(TEXT)[None]
        )
    assert logits.argmax(-1).tolist() == NEXT
    np.testing.assert_allclose(logits.max(-1), LOGITS, atol=2e-3)


def test_both_steps_learn_and_one_sends_a_hundredth(example, monkeypatch):
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    output = run_python(example.__file__, "--layers=1", "--steps=2", "--tokens=8").stdout

    def row(name):
        return [float(x.replace(",", "")) for x in re.search(rf"{name} +([\d., ]+)", output)[1].split()]

    (before,), (size,) = row("not trained"), row("The parameters take")
    (dense, dense_bytes), (shared, shared_bytes) = row("dense AdamW"), row("shared_rmsprop")
    first_dense, first_shared = map(float, re.findall(r"step 1: loss (\S+)", output))
    assert first_shared == pytest.approx(first_dense, abs=2e-3)
    assert max(dense, shared) < before - 0.02
    assert dense_bytes >= size
    assert shared_bytes == pytest.approx(size / 256, rel=0.01)  # One byte for 64 entries.
