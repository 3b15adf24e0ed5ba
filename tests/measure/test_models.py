"""`traffic` of real models' steps, against the ring's formula."""

import json
import sysconfig

import jax
import pytest

from benchmarks.accelerators import environment
from tests.ecosystem.flax_support import skip_if_nnx_lags_behind_jax
from tests.measure.models import MODELS, sent

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", MODELS)
def test_on_cpu(name):
    if name == "nnx":
        skip_if_nnx_lags_behind_jax()
    assert sent(name, jax.devices("cpu")) == 2 * 7 / 8


@pytest.mark.skipif(bool(environment.why_unavailable()), reason=str(environment.why_unavailable()))
def test_on_h100():
    skip_if_nnx_lags_behind_jax()
    environment.install()
    figures = json.loads(environment.run("-m", "tests.measure.models", sysconfig.get_path("purelib")))
    assert figures == dict.fromkeys(MODELS, 2 * 7 / 8)
