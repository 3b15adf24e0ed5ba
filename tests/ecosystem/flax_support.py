"""Flax NNX uses JAX's private names, so a new JAX can break it until Flax catches up."""

import importlib
from importlib.metadata import version

import pytest


def skip_if_nnx_lags_behind_jax():
    try:
        importlib.import_module("flax.nnx")
    except ImportError as error:
        if not (error.name or "").startswith("jax._src."):
            raise
        pytest.skip(f"Flax {version('flax')} cannot import its own nnx on JAX {version('jax')}")
