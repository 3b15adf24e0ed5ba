import dataclasses
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxgrad import DistributionConfig

BARE = {"distributionType": "PyTorch", "processCountPerInstance": 4}
JOB = {"jobType": "Command", "distribution": BARE, "resources": {"instanceCount": 2, "shmSize": "2g"}}
RESOURCE = {"type": "Microsoft.MachineLearningServices/workspaces/jobs", "properties": JOB}
YAML = """\
# Größe
type: command
command: python train.py
properties:
  made: 2026-01-31
distribution:
  type: pytorch
  process_count_per_instance: 4
resources:
  instance_count: 2
"""


@pytest.fixture
def load(tmp_path):
    def load(content, name="job.txt"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return DistributionConfig.load(tmp_path / name)

    return load


@pytest.mark.parametrize(
    ("document", "instances"),
    [(BARE, 1), ({**BARE, "resources": {"instanceCount": 2}}, 2), (JOB, 2), (RESOURCE, 2)],
)
def test_rest_json_is_read_and_written_back(document, instances):
    document = {**document, "unknown": [1, None, {"é": 2.5}]}
    config = DistributionConfig.from_json(json.dumps(document))
    assert (config.process_count_per_instance, config.instance_count) == (4, instances)
    assert json.loads(config.to_json()) == document


def test_yaml_is_written_in_the_rest_form(load):
    assert json.loads(load(YAML).to_json()) == {
        "type": "command",
        "command": "python train.py",
        "properties": {"made": "2026-01-31"},
        "distribution": BARE,
        "resources": {"instanceCount": 2},
    }


def test_replace_keeps_unknown_keys():
    config = dataclasses.replace(DistributionConfig.from_json(json.dumps(RESOURCE)), instance_count=3)
    assert json.loads(config.to_json())["properties"]["resources"] == {"instanceCount": 3, "shmSize": "2g"}
    assert hash(config) == hash(DistributionConfig(np.int64(4), 3))


@pytest.mark.parametrize(
    "text", [YAML, json.dumps({**JOB, "name": "Größe"}, indent="\t", ensure_ascii=False)]
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_encodings(load, text, encoding, newline):
    assert load(text.replace("\n", newline).encode(encoding)) == DistributionConfig(4, 2)


@pytest.mark.parametrize(
    "saved",
    [
        (YAML + "tags: {имя: a, тип: b}").encode("cp1251", "replace"),
        YAML.replace("instance_count: 2", "\xa0instance_count\xa0: 2\xa0").encode("cp1252"),
        (YAML + "  é instance_count: 3\né instance_count: 5").encode("cp1252"),
    ],
    ids=["keys of one length", "no-break spaces", "a word before the field's name"],
)
def test_code_pages(load, saved):
    assert load(saved) == DistributionConfig(4, 2)


@pytest.mark.parametrize(
    ("text", "processes", "instances"),
    [
        ('{"distributionType": "PYTORCH", "processCountPerInstance": "4"}', 4, 1),
        ('{"DistributionType": "pytorch", "ProcessCountPerInstance": 4.0}', 4, 1),
        ('{"distributionType": "PyTorch", "processCountPerInstance": null, "resources": null}', 1, 1),
        ('{"distribution": null, "resources": {"instanceCount": " 2.0 "}}', 1, 2),
        ("type: PyTorch\nprocess_count_per_instance: 4", 4, 1),
        ("x: &x {type: pytorch, process_count_per_instance: 4}\ndistribution: {<<: *x}", 4, 1),
    ],
)
def test_spellings_and_defaults(load, text, processes, instances):
    assert load(text) == DistributionConfig(processes, instances)


@pytest.mark.parametrize("value", ["0", "-1", "2.5", '"2.5"', "true", '""', '"four"', "[4]", "1e400", "3e9"])
def test_bad_counts_name_the_file_and_the_field(load, value):
    with pytest.raises(ValueError, match=r"job\.txt: distribution\.processCountPerInstance must be"):
        load(json.dumps(JOB).replace("4", value))
    with pytest.raises(ValueError, match=r"job\.txt: resources\.instance_count must be"):
        load(YAML.replace("instance_count: 2", f"instance_count: {value}"))
    with pytest.raises(ValueError, match=r"^instance_count must be"):
        DistributionConfig(instance_count=json.loads(value))


def aliases(levels, width, form="[{}]"):
    lines = (f"a{n + 1}: &a{n + 1} {form.format(', '.join([f'*a{n}'] * width))}" for n in range(levels))
    return YAML + "a0: &a0 {x: y}\n" + "\n".join(lines)


BAD_FILES = {
    "empty": ("", "empty"),
    "blank": ("\ufeff \r\n", "empty"),
    "comment": ("# nothing", "found no distribution"),
    "list": ("[1]", "found no distribution"),
    "other file": ('{"name": "x"}', "found no distribution"),
    "mpi": (YAML.replace("pytorch", "mpi"), "distribution.type must be PyTorch, not 'mpi'"),
    "tensorflow": ('{"distributionType": "TensorFlow"}', "distributionType must be PyTorch"),
    "no mapping": ("distribution: pytorch", "distribution must be a mapping"),
    "misplaced machines": (YAML + "instance_count: 3", "instance_count belongs under resources"),
    "misplaced processes": (YAML + "process_count_per_instance: 3", "belongs under distribution"),
    "sweep": ("trial: {distribution: {}}\nresources: {}", "sweep job"),
    "whole sweep": ("type: sweep\ntrial: {distribution: {}}", "sweep job: pass a command job.*its trial"),
    "pipeline": (
        "type: pipeline\njobs: {train: {resources: {}}}",
        "pipeline job: pass a command job.*its jobs",
    ),
    "REST pipeline": ('{"properties": {"jobType": "Pipeline", "jobs": {}}}', "pipeline job: pass a command"),
    "pasted indent": ("resources:\n\xa0 instance_count: 2".encode("cp1252"), "belongs under resources"),
    "two spellings": (YAML + "  instanceCount: 3", "instance_count and instanceCount are the same field"),
    "repeat in YAML": (YAML + "  instance_count: 3", "'instance_count' is given 2 times"),
    "repeat in JSON": ('{"resources": {}, "resources": {}}', "'resources' is given 2 times"),
    "JSON comment": ('{"distributionType": "PyTorch", // x\n"processCountPerInstance": 4}', "JSON at line 1"),
    "broken YAML": (YAML + "\tx: 1", r"line 11, '\\tx: 1'"),
    "no-break space": (YAML.replace("command: ", "command:\xa0"), r"line 3, .command:\\xa0"),
    "code": (YAML + "x: !!python/name:os.getcwd", "not valid YAML"),
    "wrong tag": (YAML + "x: !!bool 7", "not valid YAML"),
    "binary": (bytes(range(256)), "not valid"),
    "large": (YAML + "#" * 2**20, "larger than 1 MiB"),
    "deep JSON": ("[" * 500_000, "more than 100 deep"),
    "deep YAML": ("x: " + "[" * 500_000, "(more than 100 deep|maximum nesting depth)"),
    "deep aliases": (aliases(100, 1), "more than 100 deep"),
    "wide aliases": (aliases(30, 9), "larger than 1 MiB with its aliases expanded"),
    "endless alias": (YAML + "x: &x [*x]", "more than 100 deep"),
    "undefined alias": (YAML + "x: *y", "line 11, .*undefined alias"),
    "wide merges": (aliases(30, 9, "{{<<: [{}]}}"), "larger than 1 MiB with its aliases expanded"),
    "base 60": (YAML + "x: 1" + ":1" * 400_000, "line 11 has over 100 digits"),
}


@pytest.mark.parametrize("case", BAD_FILES)
def test_bad_files(load, case):
    content, message = BAD_FILES[case]
    with pytest.raises(ValueError, match=rf"job\.txt: .*{message}"):
        load(content)


@pytest.mark.parametrize("name", ["job.json", "job.yml"])
def test_exact_limits(load, name):
    def nested(depth):
        return f'{{"resources": {{}}, "x": {"[" * (depth - 1)}{"]" * (depth - 1)}}}'

    assert load(nested(100).ljust(2**20), name) == DistributionConfig()
    with pytest.raises(ValueError, match="100 deep"):
        load(nested(101), name)
    with pytest.raises(ValueError, match="1 MiB"):
        load(nested(100).ljust(2**20 + 1), name)


KEYS = st.sampled_from(
    [*BARE, *JOB, "properties", "type", "instanceCount", "instance_count", "process_count_per_instance"]
)
VALUES = st.recursive(
    st.sampled_from([None, True, 0, 1, 3, 2.0, 0.5, "3", "pytorch", "command", []]),
    lambda values: st.dictionaries(KEYS, values, max_size=3),
)


@settings(deadline=None, database=None, derandomize=True, max_examples=300)
@given(st.dictionaries(KEYS, VALUES, max_size=3))
def test_any_document_is_refused_or_survives_a_round_trip(document):
    try:
        config = DistributionConfig.from_json(json.dumps(document))
    except ValueError as error:
        assert str(error).startswith("JSON text: ")
    else:
        assert DistributionConfig.from_json(config.to_json()) == config
