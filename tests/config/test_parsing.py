"""The YAML parser and its limits on depth and size."""

import time

import pytest

from bubblenet import InputError
from bubblenet.config.layers import load_settings, parse_overrides
from bubblenet.config.yaml_parser import MAX_DEPTH, parse_yaml


def create_anchor_chain(template, length, first_value="[1, 1]"):
    """Return a mapping of `length` anchors. In `template`, `@` aliases the previous anchor."""
    entries = [f"a0: &a0 {first_value}"]
    for index in range(1, length):
        value = template.replace("@", f"*a{index - 1}")
        entries.append(f"a{index}: &a{index} {value}")
    return "{" + ", ".join(entries) + "}"


OVERSIZED_DOCUMENTS = {
    "deep_sequence": "[" * 5000 + "]" * 5000,
    "deep_mapping": "{a: " * 5000 + "1" + "}" * 5000,
    "deep_block_sequence": "- " * 5000 + "1",
    "deep_aliases": create_anchor_chain("[@]", 2000),
    "recursive_sequence": "&a [*a]",
    "recursive_mapping": "&a {model: {options: {x: *a}}}",
    "recursive_merge": "&a {<<: *a}",
    "exponential_aliases": create_anchor_chain("[@, @, @, @, @, @, @, @, @]", 12),
    "exponential_merges": create_anchor_chain("{<<: [@, @, @, @, @, @, @, @, @]}", 12, "{x: 1}"),
    "repeated_long_text": create_anchor_chain("[@, @, @, @, @]", 4, "x" * 20_000),
}


@pytest.mark.parametrize("name", OVERSIZED_DOCUMENTS)
@pytest.mark.parametrize("is_file", [True, False])
def test_parse_yaml_rejects_oversized_document_quickly(name, is_file, tmp_path):
    path = tmp_path / "config.yaml"
    path.write_text(OVERSIZED_DOCUMENTS[name])
    start_time = time.process_time()
    with pytest.raises(InputError, match=r"32 levels|20,000 values") as error_info:
        if is_file:
            load_settings(path, {})
        else:
            parse_overrides([f"model.options={OVERSIZED_DOCUMENTS[name]}"])
    assert time.process_time() - start_time < 3
    assert len(str(error_info.value)) < 400


def test_parse_yaml_accepts_maximum_depth():
    assert parse_yaml("[" * MAX_DEPTH + "]" * MAX_DEPTH, "text")


def test_parse_yaml_rejects_depth_above_maximum():
    with pytest.raises(InputError, match="32 levels"):
        parse_yaml("[" * (MAX_DEPTH + 1) + "]" * (MAX_DEPTH + 1), "text")


def test_parse_yaml_expands_aliases_and_merges():
    document = parse_yaml("a: &range {low: 1, high: 2}\nb: *range\nc: {<<: *range, low: 0}", "text")
    assert document["b"] == document["a"]
    assert document["c"] == {"low": 0, "high": 2}


@pytest.mark.parametrize("text", ["*missing", "a: !!bool maybe", "? [[1]]\n: 2", "%YAML 1.9\n---"])
def test_parse_yaml_reports_malformed_document(text):
    with pytest.raises(InputError, match="not valid YAML"):
        parse_yaml(text, "text")


def test_load_settings_rejects_recursive_python_value():
    options = {}
    options["cycle"] = options
    with pytest.raises(InputError, match=r"model\.options.*32 levels"):
        load_settings({"model": {"options": options}}, {})
