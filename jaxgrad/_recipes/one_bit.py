"""What the recipes with windows send: one bit for each entry's delta, by all-to-all."""

import functools
from typing import Any

from jaxgrad._codecs.best_of import BestOf
from jaxgrad._codecs.compressor import Compressor
from jaxgrad._codecs.per_leaf import per_leaf
from jaxgrad._codecs.quantize import quantize
from jaxgrad._optimizers.matrices import embedding_mask

_BLOCK = 4096  # Scales this rare keep a window of 32 steps over 1,000×.
FEWER_BYTES_A_STEP = 31.5  # Of a window's, on any number of workers.


class _BestOfEight(BestOf):
    """One bit an entry too, but a zero stays zero, where a sign would move a row that no worker has used."""

    sparse = False  # That would add a density to the state of every model, with an embedding or without.

    def __init__(self) -> None:
        super().__init__(m=8, sum_m=8, sum_gain=1.0, pool=0)


def one_bit(matrices: Any) -> Compressor:
    """Signs, or `best_of(8)` for the leaves that `matrices` reads as embeddings."""
    schemes = {False: quantize(1, block_size=_BLOCK), True: Compressor.from_codec(_BestOfEight())}
    return per_leaf(schemes, functools.partial(embedding_mask, matrices=matrices))
