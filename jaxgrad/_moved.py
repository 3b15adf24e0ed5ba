"""The modules under which a released version pickled its states, so that those files still load."""

import sys

from jaxgrad._compress import state
from jaxgrad._compress.schemes import low_rank, threshold
from jaxgrad._optimizers import rmsprop
from jaxgrad._timing import skip_nonfinite, window

sys.modules |= {
    "jaxgrad._rmsprop": rmsprop,
    "jaxgrad._compress.step": state,
    "jaxgrad._compress.low_rank": low_rank,
    "jaxgrad._compress.threshold": threshold,
    "jaxgrad._share.skip_nonfinite": skip_nonfinite,
    "jaxgrad._share.window": window,
}
