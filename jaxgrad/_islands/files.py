"""The two kinds of object in a run: JSON, and safetensors. Each holds fields, a format version and a checksum."""

import json
import zlib
from collections.abc import Mapping
from typing import Any, TypeGuard

import numpy as np

FORMAT = 1
# Of a safetensors file. Reading a header takes thirty times its size in memory.
HEADER_LIMIT = 4096
DOCUMENT_LIMIT = 2**26


class Damaged(ValueError):
    """An object is not what its key promises."""


class LaterFormat(ValueError):
    """An object is sound, but a later version wrote it."""


def _text(fields: Any) -> str:
    return json.dumps(fields, sort_keys=True, separators=(",", ":"), allow_nan=False)


def _checksum(text: str, tensors: Mapping[str, Any]) -> str:
    crc = zlib.crc32(text.encode())
    for name in sorted(tensors):
        crc = zlib.crc32(tensors[name], crc)
    return f"{crc:08x}"


def _checked(fields: Any) -> dict[str, Any]:
    version = fields.get("format") if isinstance(fields, dict) else None
    if type(version) is int and version > FORMAT:
        raise LaterFormat(
            f"This run holds format {version}, and this jaxgrad reads up to format {FORMAT}. Upgrade jaxgrad."
        )
    if version != FORMAT:
        raise Damaged("it has no format version")
    return fields


def dump_document(fields: dict[str, Any]) -> bytes:
    """Fields as JSON."""
    fields = {**fields, "format": FORMAT}
    return _text({"crc32": _checksum(_text(fields), {}), "fields": fields}).encode()


def load_document(data: bytes) -> dict[str, Any]:
    """Undoes `dump_document`."""
    try:
        document = json.loads(data)
        is_sound = document["crc32"] == _checksum(_text(document["fields"]), {})
    except (ValueError, TypeError, KeyError, RecursionError):
        raise Damaged("it is no JSON with a checksum") from None
    if not is_sound:
        raise Damaged("its checksum is wrong")
    return _checked(document["fields"])


def dump_tensors(fields: dict[str, Any], tensors: Mapping[str, np.ndarray]) -> bytes:
    """Vectors as safetensors, with the fields in its metadata."""
    import safetensors.numpy

    text = _text({**fields, "format": FORMAT})
    tensors = {name: np.ascontiguousarray(x) for name, x in tensors.items()}
    return safetensors.numpy.save(tensors, {"fields": text, "crc32": _checksum(text, tensors)})


def header_of(data: bytes) -> tuple[str, Any, str]:
    """The fields as text and parsed, and the checksum, from the start of a safetensors file. None is verified."""
    length = int.from_bytes(data[:8], "little")
    if length > HEADER_LIMIT:
        raise Damaged("its header is too long")
    try:
        metadata = json.loads(data[8 : 8 + length])["__metadata__"]
        return metadata["fields"], json.loads(metadata["fields"]), metadata["crc32"]
    except (ValueError, TypeError, KeyError, RecursionError):
        raise Damaged("its header cannot be read") from None


def load_tensors(data: bytes) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Undoes `dump_tensors`, for vectors that are named by their dtype. Floats must be finite."""
    import safetensors

    text, fields, checksum = header_of(data)
    try:
        views = dict(safetensors.deserialize(data))
    except safetensors.SafetensorError:
        raise Damaged("it is truncated, or no safetensors file") from None
    if checksum != _checksum(text, {name: view["data"] for name, view in views.items()}):
        raise Damaged("its checksum is wrong")
    fields, tensors = _checked(fields), {}
    for name, view in views.items():
        if {"uint8": "U8", "float32": "F32", "float64": "F64"}.get(name) != view["dtype"] or len(
            view["shape"]
        ) != 1:
            raise Damaged("it holds a tensor of another name, dtype or shape")
        tensors[name] = np.frombuffer(view["data"], name)
        if name != "uint8" and not np.isfinite(tensors[name]).all():
            raise Damaged("it holds NaN or inf")
    return fields, tensors


def is_count(value: Any) -> TypeGuard[int]:
    """Whether a field is a whole number that an int32 can hold, from zero."""
    return type(value) is int and 0 <= value < 2**31
