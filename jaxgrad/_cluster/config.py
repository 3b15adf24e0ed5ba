"""The size of a job, as Azure Machine Learning describes it."""

import dataclasses
import json
import os
import reprlib
from pathlib import Path
from typing import Any, Self

from jaxgrad._checks import static_integer
from jaxgrad._cluster import document

_MAX_COUNT = 2**31 - 1  # Azure's counts are int32.
_TYPE, _PROCESSES, _INSTANCES = "distributionType", "processCountPerInstance", "instanceCount"
_ONE_COMMAND = "this is a {} job: pass a command job's file, or one with the distribution and resources of {}"
_Section = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class DistributionConfig:
    """Azure ML's `PyTorchDistributionConfiguration`, with the job's number of instances.

    `jaxgrad launch --config FILE` starts a job of this size. Equality compares the two counts only.

    A byte order mark, UTF-16, CRLF and letter case make no difference. A file in a code page such as Windows-1252
    gives the same counts, but `to_json` has U+FFFD for its characters outside ASCII. A count may be `4`, `4.0` or
    `"4"`, and is 1 if it is `null` or absent. A `ValueError` names the file and the field for a bad or misplaced count,
    a repeated key, a job that is not one PyTorch command, and a file over 1 MiB or 100 deep with its aliases expanded.

    Attributes:
        process_count_per_instance: The processes on each machine.
        instance_count: The machines.

    Example:
        >>> text = '{"distributionType": "PyTorch", "processCountPerInstance": 4}'
        >>> DistributionConfig.from_json(text)
        DistributionConfig(process_count_per_instance=4, instance_count=1)
    """

    process_count_per_instance: int = 1
    instance_count: int = 1
    # What was read, as JSON. It is an argument so that `dataclasses.replace` keeps the unknown keys.
    _source: str = dataclasses.field(
        default='{"distribution": {}, "resources": {}}', repr=False, compare=False, kw_only=True
    )

    def __post_init__(self) -> None:
        for name in ("process_count_per_instance", "instance_count"):
            object.__setattr__(self, name, _count(getattr(self, name), name))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Reads a file of Azure's REST JSON or job YAML.

        Raises:
            ValueError: The content is wrong. The message names the file and the field.
            OSError: The file cannot be read.
        """
        with Path(path).open("rb") as file:
            return cls._read(os.fspath(path), file.read(document.MAX_SIZE + 1), Path(path).suffix.lower())

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        """Reads REST JSON: a bare distribution, a job, or a job under `properties`."""
        return cls._read("JSON text", text)

    def to_json(self) -> str:
        """Returns the REST form, in the shape that was read. Every other key is as it was, in a YAML job too."""
        job, distribution, resources = _sections(root := json.loads(self._source))
        if distribution is not job:
            _put(job, "distribution", distribution)
        _put(distribution, _TYPE, "PyTorch", "type")
        _put(distribution, _PROCESSES, self.process_count_per_instance)
        if self.instance_count != 1 or _key(job, "resources"):
            _put(job, "resources", resources)
            _put(resources, _INSTANCES, self.instance_count)
        return json.dumps(root, indent=2)

    @classmethod
    def _read(cls, name: str, source: str | bytes, suffix: str | None = None) -> Self:
        try:
            job, distribution, resources = _sections(root := document.parse(source, suffix))
            prefix = "" if distribution is job else "distribution."
            key = _key(distribution, _TYPE, "type")
            if key and distribution[key] is not None and _plain(distribution[key]) != "pytorch":
                raise ValueError(f"{prefix}{key} must be PyTorch, not {reprlib.repr(distribution[key])}")
            processes = _field(_PROCESSES, distribution, "distribution", prefix, job, resources)
            instances = _field(_INSTANCES, resources, "resources", "resources.", job, distribution)
            return cls(processes, instances, _source=json.dumps(root))
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None


def _sections(root: Any) -> tuple[_Section, _Section, _Section]:
    """Returns the job, its distribution and its resources. A bare distribution is its own job."""
    job, problem = root if isinstance(root, dict) else {}, None
    for _ in range(2):  # The top comes first, because a job's own `properties` are free-form labels.
        kind = _plain(job.get("type"))  # A job has a `type` too, such as "command".
        typed = kind in ("pytorch", "mpi", "tensorflow", "ray")
        bare = not _key(job, "distribution") and (typed or _key(job, _TYPE, _PROCESSES))
        if bare or _key(job, "distribution", "resources"):
            if _key(job, "trial"):
                raise ValueError(_ONE_COMMAND.format("sweep", "its trial"))
            return job, job if bare else _section(job, "distribution"), _section(job, "resources")
        for key, words in (("jobs", ("pipeline", "one of its jobs")), ("trial", ("sweep", "its trial"))):
            problem = _ONE_COMMAND.format(*words) if key in job else problem
        job = _section(job, "properties")
    raise ValueError(
        problem or f"found no distribution, {_TYPE} or resources, at the top or under properties"
    )


def _field(name: str, section: _Section, title: str, prefix: str, *others: _Section) -> int:
    """The count that belongs in `section`, and in none of the others."""
    key = _key(section, name)
    for stray in (_key(other, name) for other in others if other is not section):
        if stray and not (key and document.UNDECODED in stray):
            raise ValueError(f"{stray} belongs under {title}")
    return _count(section[key], prefix + key) if key and section[key] is not None else 1


def _count(value: Any, field: str) -> int:
    try:
        return static_integer(field, float(_trim(value)) if isinstance(value, str) else value, 1, _MAX_COUNT)
    except (TypeError, ValueError, OverflowError):
        message = f"{field} must be a whole number from 1 to {_MAX_COUNT}, not {reprlib.repr(value)}"
        raise ValueError(message) from None


def _trim(text: str) -> str:
    """A byte that was not decoded may be a code page's no-break space."""
    return text.replace(document.UNDECODED, " ").strip()


def _plain(word: Any) -> str:
    """Makes REST's `instanceCount`, YAML's `instance_count` and .NET's `InstanceCount` one word."""
    return _trim(str(word)).lower().replace("_", "").replace("-", "")


def _key(section: _Section, *names: str) -> str | None:
    """Returns the first of `names` that is there, as the section spells it."""
    for name in names:
        keys = [key for key in section if _plain(key) == _plain(name)]
        # Beside the field itself, a key with such a byte is another word.
        keys = [key for key in keys if document.UNDECODED not in key] or keys
        if len(keys) > 1:
            raise ValueError(f"{' and '.join(keys)} are the same field: keep one")
        if keys:
            return keys[0]
    return None


def _section(parent: _Section, name: str) -> _Section:
    value = parent[key] if (key := _key(parent, name)) else None
    if not isinstance(value, dict | None):
        raise ValueError(f"{key} must be a mapping, not {reprlib.repr(value)}")
    return {} if value is None else value


def _put(section: _Section, name: str, value: Any, *other_names: str) -> None:
    if (key := _key(section, name, *other_names)) and key != name:
        del section[key]
    section[name] = value
