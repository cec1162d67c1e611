"""Loading, merging and validating settings."""

from functools import partial

import pytest

from bubblenet import InputError
from bubblenet.config.layers import load_settings, parse_overrides
from bubblenet.config.recipes import list_recipes
from bubblenet.config.resolved import load_config
from bubblenet.experiment.search_space import build_optimizer
from bubblenet.search import Choice, Float, Space

MODEL_OPTION_DOCUMENTS = [
    "model: {options: {depth: 2}}\nsearch: {space: {model: {options: {width: [8, 16]}}}}",
    "model.options.depth: 2\nsearch.space.model.options.width: [8, 16]",
]


def load_document(directory, text, *assignments, encoding="utf-8"):
    path = directory / "config.yaml"
    path.write_bytes(text.encode(encoding))
    return load_config(path, parse_overrides(assignments)).config


def load_assignments(*assignments):
    return load_config(None, parse_overrides(assignments)).config


def create_network():
    raise AssertionError("Loading a configuration must not build the network.")


@pytest.mark.parametrize("recipe", list_recipes())
def test_load_config_finds_recipe_by_name(recipe):
    config = load_config(recipe, {}).config
    assert config.search.space or config.features.backbones or config.ensemble.fixed


def test_load_settings_suggests_similar_recipe():
    with pytest.raises(InputError, match="Did you mean 'demo'"):
        load_settings("demos", {})


def test_load_settings_rejects_directory(tmp_path):
    with pytest.raises(InputError, match=r"is a directory.*--data"):
        load_settings(tmp_path, {})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_load_config_reads_crlf_file_in_any_encoding(tmp_path, encoding):
    text = "train:\r\n  lr: 1e-4\r\n  optimizer: RMSprop\r\naugment:\r\n  flip: no\r\nmodel:\r\n"
    config = load_document(tmp_path, text, encoding=encoding)
    assert config.train.lr == 1e-4
    assert config.train.optimizer == "rmsprop"
    assert config.augment.flip is False


def test_override_is_parsed_as_yaml_and_takes_precedence(tmp_path):
    config = load_document(tmp_path, "stages: {sizes: [32], epochs: 2}", "stages.sizes=[64,96]")
    assert config.stages.sizes == [64, 96]
    assert config.stages.epochs == 2


def test_parse_overrides_rejects_missing_value():
    with pytest.raises(InputError, match="KEY=VALUE"):
        parse_overrides(["train.lr"])


def test_load_config_resolves_paths_relative_to_file(tmp_path):
    assert load_document(tmp_path, "data: {path: scans}").data.path == tmp_path / "scans"


def test_override_removes_key_from_search():
    search = load_assignments("train.lr=1e-3").search
    assert "train.lr" not in search.space
    assert "train.lr" not in search.starts[0]
    assert "model.dropout" in search.space


@pytest.mark.parametrize(
    "space", ["train.optimizer: [adam, sgd]", "train: {optimizer: [adam, sgd]}"]
)
def test_search_space_replaces_default_space(tmp_path, space):
    search = load_document(tmp_path, f"search:\n  space:\n    {space}").search
    assert list(search.space) == ["train.optimizer"]
    assert search.starts == []


def test_overrides_add_update_and_delete_space_entries():
    space = load_assignments(
        "search.space.model.units=[64, 128]",
        "search.space.train.lr.high=0.1",
        "search.space.model.dropout=null",
    ).search.space
    assert space["model.units"].values == [64, 128]
    assert space["train.lr"].high == 0.1
    assert space["train.lr"].log is True
    assert "model.dropout" not in space


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model: {backbon: x}", "Did you mean 'model.backbone'"),
        ("lr: 0.1", "Did you mean 'train.lr'"),
        ("modle: {backbone: x}", "Did you mean 'model.backbone'"),
        ("model: resnet18", "model is a section"),
        ("train: {lr: fast}", "train.lr cannot be 'fast'"),
        ("train: {lr: .nan}", "train.lr cannot be nan"),
        ("train: {optimizer: lion}", "'adamax'"),
        ("minutes: 0", "greater than 0"),
        ("augment: {zoom: [2, 1]}", r"low <= high; write \[1.0, 2.0\]"),
        ("stages: {sizes: [128, 64]}", r"write \[64, 128\]"),
        ("stages: {epochs: [1, -2, 3]}", "greater than 0"),
        ("stages: {sizes: [32, 64], epochs: [1]}", "1 values for the 2"),
        ("split: {val: 0.5, test: 0.5}", r"val \+ test must be < 1 .* got 0.5 \+ 0.5"),
        ("split: {val: 0.5, folds: 2}", r"val \+ 1 / folds must be < 1"),
        ("split: {folds: 2, fold: 3}", "requires split.folds >= 3"),
        ("search: {space: {train.lrr: [1]}}", "Did you mean 'train.lr'"),
        ("search: {space: {split.seed: [1]}}", "cannot contain 'split.seed'"),
        ("search: {space: {train.lr: {low: 1}}}", "both low and high"),
        ("search: {space: {train.lr: {low: 1, hihg: 2}}}", "Did you mean 'high'"),
        ("search: {space: {model.dropout: [0.1, 2]}}", "model.dropout cannot be 2"),
        ("search: {options: {seed: 1}}", "'seed', which is reserved"),
        ("model: {head: linear}\nsearch: {space: {model.units: [8, 9]}}", "has no effect"),
        ("seed: 1\nseed: 2", "duplicate key"),
        ("a: [", "not valid YAML"),
        ("path,label\na.png,b", "pass it as --data"),
    ],
)
def test_load_config_rejects_invalid_document(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        load_document(tmp_path, text)


def test_searching_units_selects_dense_head():
    assert load_assignments("search.space.model.units=[8, 9]").model.head == "three_dense"


@pytest.mark.parametrize("text", MODEL_OPTION_DOCUMENTS)
def test_model_options_are_set_and_searched_individually(tmp_path, text):
    config = load_document(tmp_path, text)
    assert config.with_params({"model.options.width": 8}).model.options == {"depth": 2, "width": 8}
    assert config.get_possible_values("model.options.width") == [8, 16]


@pytest.mark.parametrize("text", MODEL_OPTION_DOCUMENTS)
def test_override_removes_model_option_from_search(tmp_path, text):
    config = load_document(tmp_path, text, "model.options={width: 4}")
    assert "model.options.width" not in config.search.space


def test_load_config_accepts_space_object():
    space = Space({"model.options.gain": Float(0, 1), "train.optimizer": Choice(["adam", "sgd"])})
    source = {"model": {"backbone": create_network}, "search": {"space": space}}
    assert build_optimizer(load_config(source, {}).config).space == space


def test_load_config_converts_function_to_import_name():
    config = load_config({"model": {"backbone": create_network}}, {}).config
    assert config.model.backbone == f"{__name__}:create_network"


@pytest.mark.parametrize(
    ("factory", "message"), [(lambda: 1, "top level"), (partial(int), "class")]
)
def test_load_settings_rejects_callable_without_import_name(factory, message):
    with pytest.raises(InputError, match=message):
        load_settings({"model.backbone": factory}, {})


@pytest.mark.parametrize(
    ("searcher", "expected"), [("DCWOA", "dcwoa"), ("Custom:Searcher", "Custom:Searcher")]
)
def test_searcher_name_is_lowercased_unless_import_name(searcher, expected):
    assert load_assignments(f"search.searcher={searcher}").search.searcher == expected
