"""No operation beside the collectives changes what `traffic` reads."""

import pytest

from benchmarks.accelerators import environment
from tests.measure.unusual import sent_on_cpu

pytestmark = pytest.mark.slow


def test_on_cpu():
    assert sent_on_cpu() == 4


@pytest.mark.skipif(bool(environment.why_unavailable()), reason=str(environment.why_unavailable()))
def test_on_h100():
    environment.install()
    assert float(environment.run("-m", "tests.measure.unusual")) == 4
