"""A pickle names a state's class by its module, which must still be found."""

import pickle

import pytest

import jaxgrad  # noqa: F401

RELEASED = {
    "_rmsprop": ["ScaleByRmspropState"],
    "_compress.step": ["CompressorState"],
    "_compress.low_rank": ["LowRankState"],
    "_compress.threshold": ["ThresholdState"],
    "_share.momentum": ["AdamMomentumState", "MaskedMomentumState"],
    "_share.skip_nonfinite": ["SkipNonfiniteState"],
    "_share.window": ["AccumulateState", "LocalStepsState"],
    "_train.layout": ["TrainState"],
}


@pytest.mark.parametrize(("module", "name"), [(m, name) for m, names in RELEASED.items() for name in names])
def test_a_class_is_found_under_its_released_module(module, name):
    assert pickle.loads(f"cjaxgrad.{module}\n{name}\n.".encode()).__name__ == name
