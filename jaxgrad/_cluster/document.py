"""Parses JSON or YAML, within limits that keep a hostile file cheap."""

import collections
import itertools
import json
from typing import Any

MAX_SIZE, _MAX_DEPTH, _MAX_DIGITS = 2**20, 100, 100
UNDECODED = "\ufffd"  # Stands for a byte of a code page. The fields that count are ASCII, so they survive.


def parse(source: str | bytes, suffix: str | None = None) -> Any:
    """Returns JSON's types, or raises `ValueError`. Only a file, which has a `suffix`, may hold YAML."""
    if len(source) > MAX_SIZE:
        raise ValueError("larger than 1 MiB")
    text = source if isinstance(source, str) else source.decode(json.detect_encoding(source), "replace")
    if not (text := text.lstrip("\ufeff")).strip():
        raise ValueError("empty: expected distribution and resources")
    # YAML would accept broken JSON and read something else: a `//` comment becomes part of the next key.
    is_json = text.lstrip().startswith(("{", "[", "//", "/*")) and suffix not in (".yaml", ".yml")
    try:
        root = json.loads(text, object_pairs_hook=_unique) if is_json or suffix is None else _parse_yaml(text)
        _check_depth(root)
        return root
    except RecursionError:
        raise ValueError(f"nested more than {_MAX_DEPTH} deep") from None
    except json.JSONDecodeError as error:
        raise _invalid("JSON", text, error.lineno, f"{error.msg}, column {error.colno}") from None


def _invalid(language: str, text: str, number: int, problem: str | None) -> ValueError:
    line = "".join(text.split("\n")[number - 1 : number]).rstrip()
    return ValueError(f"not valid {language} at line {number}, {line[:60]!r}: {problem}")


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, times in collections.Counter(key for key, _ in pairs).items():
        if times > 1 and UNDECODED not in key:  # Keys may have differed in those bytes.
            raise ValueError(f"{key!r} is given {times} times: keep one")
    return dict(pairs)


def _check_depth(value: Any, depth: int = 1) -> None:
    if isinstance(value, dict | list):
        if depth > _MAX_DEPTH:
            raise RecursionError
        for child in value.values() if isinstance(value, dict) else value:
            _check_depth(child, depth + 1)


def _parse_yaml(text: str) -> Any:
    import yaml

    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    opens, closes = yaml.CollectionStartEvent, yaml.CollectionEndEvent
    try:
        # Composing recurses in C, where a deep file would overflow the stack.
        steps = (isinstance(event, opens) - isinstance(event, closes) for event in yaml.parse(text, loader))
        if any(depth > _MAX_DEPTH for depth in itertools.accumulate(steps)):
            raise RecursionError
        if node := yaml.compose(text, loader):
            _expanded_size(node)
        return node and json.loads(json.dumps(loader("").construct_document(node)))
    # PyYAML lets the last three escape for a value that does not fit its tag, such as `!!bool 7`.
    except (yaml.YAMLError, TypeError, KeyError, IndexError) as error:
        if isinstance(error, yaml.MarkedYAMLError) and (mark := error.problem_mark):
            # A missing colon is noticed only on a later line.
            mark = (error.context_mark if "simple key" in str(error.context) else None) or mark
            raise _invalid("YAML", text, mark.line + 1, error.problem) from None
        raise ValueError(f"not valid YAML: {' '.join(str(error).split())}") from None


def _expanded_size(node: Any, size: int = 0) -> int:
    """Checks a YAML node through all its aliases, and returns `size` plus its own."""
    size += (len(node.value) or 1) if node.id == "scalar" else 1
    if size > MAX_SIZE:
        raise ValueError("larger than 1 MiB with its aliases expanded")
    if node.id != "scalar":
        for child in itertools.chain.from_iterable(node.value) if node.id == "mapping" else node.value:
            size = _expanded_size(child, size)
    elif len(node.value) > _MAX_DIGITS and node.tag.endswith((":int", ":float")):
        # A base-60 number (1:2:3:...) takes quadratic time to convert.
        raise ValueError(f"the number on line {node.start_mark.line + 1} has over {_MAX_DIGITS} digits")
    if node.id == "mapping":
        _unique([(key.value, None) for key, _ in node.value if key.id == "scalar" and key.value != "<<"])
    node.tag = node.tag.replace(":timestamp", ":str")  # JSON has no dates, so they stay as they were written.
    return size
