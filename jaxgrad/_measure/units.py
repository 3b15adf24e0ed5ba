"""Reads quantities as people type them, and refuses those that could mean two things."""

import numbers
import re

from jaxgrad._checks import static_integer

_QUANTITY = re.compile(r"\s*([+-]?(?:\d[\d,_]*\.?\d*|\.\d+)(?:[eE][+-]?\d+)?)\s*(.*?)\s*")
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?")
_DATA = re.compile(r"(?:([kmgt])(i)?|(kilo|mega|giga|tera))?[ -]?(bits?|bytes?|b)?", re.IGNORECASE)
_PER_SECOND = re.compile(r"(\s*/\s*|\s+per\s+)s(ec(ond)?)?$|ps$", re.IGNORECASE)
_COUNTS = {"": 1, "k": 1e3, "m": 1e6, "b": 1e9, "g": 1e9, "t": 1e12}
_COUNTS |= {"thousand": 1e3, "million": 1e6, "bn": 1e9, "billion": 1e9, "trillion": 1e12}
_SECONDS = {
    spelling: scale
    for scale, spellings in {
        1e-9: "ns nanosecond",
        1e-6: "us µs μs usec microsecond",
        1e-3: "ms msec millisecond",
        1.0: "s sec second",
        60.0: "min minute",
    }.items()
    for word in spellings.split()
    for spelling in (word, word + "s")
}


def parse_count(value: float | str, name: str) -> int:
    """A whole number of at least 1, such as `124M`, `7B` or `1.3e9`."""
    number, unit = _split(value, name, "124M or 7B")
    if unit.lower() not in _COUNTS:
        raise ValueError(f"{name}: {value!r} is not a count; write it like 124M or 7B")
    # 4.1 times a million is whole only after rounding.
    return static_integer(name, float(f"{number * _COUNTS[unit.lower()]:.15g}"), 1)


def parse_seconds(value: float | str, name: str) -> float:
    """Seconds, from a number of them or a text such as `20ms`."""
    number, unit = _split(value, name, "20ms or 1.5s")
    if not isinstance(value, str) or (number == 0 and not unit):
        return number
    if unit.lower() in ("", "m"):
        choices = f"{number:g}ms or {number:g}{'min' if unit else 's'}"
        raise ValueError(f"{name}: {value!r} is ambiguous; write {choices}")
    if unit.lower() not in _SECONDS:
        raise ValueError(f"{name}: {value!r} is not a time; write it in us, ms, s or min")
    return number * _SECONDS[unit.lower()]


def parse_bytes(value: float | str, name: str) -> float:
    """Bytes, from a number of them or a text such as `2 MB` or `64KiB`."""
    number, unit = _split(value, name, "2MB or 64KiB")
    return number * _bits(value, number, unit, name, "") / 8 if unit else number


def parse_bandwidth(value: str, name: str) -> float:
    """Bits a second, from a text such as `1Gbit`, `1 Gbps` or `125MB/s`."""
    number, unit = _split(value, name, "1Gbit or 125MB/s")
    if number == 0:
        raise ValueError(f"{name} must be more than 0, not {value!r}")
    if not unit:
        choices = f"{number:g}bit/s, {number:g}Mbit/s, {number:g}Gbit/s or {number:g}MB/s"
        raise ValueError(f"{name}: {value!r} has no unit; write {choices}")
    # Networks are sold in bits: "gbps" and "GbE" never mean bytes, though "gb/s" often does.
    unit = re.sub(r"b(ps|E|e)$", "bit", unit)
    return number * _bits(value, number, _PER_SECOND.sub("", unit), name, "/s")


def _bits(value: float | str, number: float, unit: str, name: str, per: str) -> float:
    """The bits in one `unit`."""
    match = _DATA.fullmatch(unit)
    if match is None:
        raise ValueError(f"{name}: {value!r} has an unknown unit; write it like 100Mbit{per} or 12.5MB{per}")
    letter, binary, word = (match[1] or match[3] or "")[:1].upper(), match[2], match[4] or ""
    # In a rate, "Mb" and "kb" are written with care and mean bits. "mb" is not, and nor is a size in "Mb".
    means_bits = bool(per) and unit.startswith(tuple("kKMGT"))
    if not word or (word == "b" and not means_bits):
        start = f"{number:g}{letter}{'i' if binary else ''}"
        raise ValueError(f"{name}: {value!r} is ambiguous; write {start}bit{per} or {start}B{per} (bytes)")
    scale = (1024 if binary else 1000) ** ("KMGT".index(letter) + 1 if letter else 0)
    return scale * (8 if word == "B" or word.lower().startswith("byte") else 1)


def _split(value: float | str, name: str, example: str) -> tuple[float, str]:
    """A finite number that is not negative, and the unit after it."""
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        number, unit = float(value), ""
    elif not isinstance(value, str):
        raise TypeError(f"{name} must be a number or a text such as {example}, not {value!r}")
    elif match := _QUANTITY.fullmatch(value):
        digits, unit = match[1], match[2]
        if "," in digits and not _GROUPED.fullmatch(digits):
            raise ValueError(f"{name}: the comma in {value!r} is ambiguous; write decimals with a point")
        number = float(digits.replace(",", "").replace("_", ""))
    else:
        raise ValueError(f"{name}: cannot read {value!r}; write it like {example}")
    if not 0 <= number < 1e30:
        raise ValueError(f"{name} must be finite and not negative, not {value!r}")
    return number, unit
