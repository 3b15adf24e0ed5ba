"""Codecs as a run records them: what a reader must know to decode, and nothing that only a sender needs."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jaxgrad._codecs.best_of import HALF_BYTE, BestOf, best_of
from jaxgrad._codecs.cast import Cast, cast
from jaxgrad._codecs.compressor import Compressor, rules_of
from jaxgrad._codecs.low_rank import LowRank, low_rank
from jaxgrad._codecs.quantize import Quantize, quantize
from jaxgrad._codecs.random_k import RandomK, random_k
from jaxgrad._codecs.threshold import Threshold, threshold
from jaxgrad._codecs.top_k import TopK, top_k
from jaxgrad._exchange.codec import Codec
from jaxgrad._exchange.dense import DENSE, Dense
from jaxgrad._exchange.rules import Rules


class _Scheme(NamedTuple):
    name: str
    make: Callable[..., Compressor]
    arguments: Callable[[Any], dict[str, Any]]


def _amount(codec: TopK | RandomK) -> dict[str, Any]:
    return {"k": codec.amount.k, "density": codec.amount.density}


def _groups(codec: BestOf) -> dict[str, Any]:
    half_bytes = codec.half_bytes and codec.m <= HALF_BYTE  # Islands send no sum.
    return {"m": codec.m, "pool": codec.pools_up_to or None, "half_bytes": half_bytes or None}


_SCHEMES: dict[type, _Scheme] = {
    Dense: _Scheme("dense", lambda: Compressor.from_codec(DENSE), lambda _: {}),
    BestOf: _Scheme("best_of", best_of, _groups),
    TopK: _Scheme(
        "top_k",
        top_k,
        lambda c: {**_amount(c), "bits": c.bits, "block_size": c.block_size, "pool": c.pools_up_to or None},
    ),
    RandomK: _Scheme("random_k", random_k, lambda c: {**_amount(c), "seed": c.seed}),
    Quantize: _Scheme("quantize", quantize, lambda c: {"bits": c.bits, "block_size": c.block_size}),
    Cast: _Scheme("cast", cast, lambda c: {"dtype": c.dtype.name}),
    LowRank: _Scheme("low_rank", low_rank, lambda c: {"rank": c.rank}),
    Threshold: _Scheme(
        "threshold", lambda **given: threshold(1, **given), lambda c: {"max_density": c.max_density}
    ),
}


def rules_for_islands(compressor: Any) -> Rules:
    """The compressor's rules, if it suits an outbox."""
    rules = rules_of(best_of(64, pool=65536) if compressor == "auto" else compressor)
    for rule in rules.by_label.values():
        if rule.feedback:
            raise ValueError(
                "The outbox already keeps what is not sent: give the compressor without error_feedback."
            )
        if reason := rule.codec.refuses_feedback:
            raise ValueError(f"The outbox is a form of error feedback. {reason}")
    return rules


def describe(codec: Codec) -> dict[str, Any]:
    """A codec's name and arguments. Those of a user's own are its class's name and its plain attributes."""
    if scheme := _SCHEMES.get(type(codec)):
        name, arguments = scheme.name, scheme.arguments(codec)
    else:
        name = f"class {type(codec).__name__}"
        arguments = {key: x for key, x in vars(codec).items() if isinstance(x, int | float)}
    return {"name": name, "arguments": {key: x for key, x in sorted(arguments.items()) if x is not None}}


def as_text(description: dict[str, Any]) -> str:
    """Such as `best_of(m=64)`."""
    return (
        f"{description['name']}({', '.join(f'{key}={x!r}' for key, x in description['arguments'].items())})"
    )


def rebuild(description: dict[str, Any]) -> Codec:
    """A codec that decodes as the described one does."""
    for scheme in _SCHEMES.values():
        if scheme.name == description["name"]:
            return rules_of(scheme.make(**description["arguments"])).by_label[None].codec
    raise ValueError(
        f"This run's messages are encoded by {as_text(description)}, which is not part of jaxgrad. "
        "Call jaxgrad.read_model(run, params, compressor=...) with the members' compressor."
    )
