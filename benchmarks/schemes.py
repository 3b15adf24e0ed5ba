"""The schemes that are measured, each with error feedback."""

import jax.numpy as jnp

import jaxgrad

SCHEMES = {
    name: jaxgrad.error_feedback(compressor)
    for name, compressor in {
        "best_of(64)": jaxgrad.best_of(64),
        "top_k(density=0.01)": jaxgrad.top_k(density=0.01),
        "quantize(1)": jaxgrad.quantize(1),
        "quantize(4)": jaxgrad.quantize(4),
        "quantize(8)": jaxgrad.quantize(8),
        "threshold(5.0, density=0.01)": jaxgrad.threshold(5.0, density=0.01),
        "random_k(density=0.01)": jaxgrad.random_k(density=0.01),
        "low_rank(4)": jaxgrad.low_rank(4),
        "cast(bfloat16)": jaxgrad.cast(jnp.bfloat16),
    }.items()
}
