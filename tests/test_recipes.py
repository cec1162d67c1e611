"""Run the recipes with their real architectures, without pretrained weights, on small images."""

import json
import shutil

import jsonschema
import pytest
from ruamel.yaml import YAML
from support import invoke_cli, read_absolute_rows, read_csv, write_csv

import bubblenet
from bubblenet.config.recipes import list_recipes
from bubblenet.config.reference import build_json_schema
from bubblenet.config.resolved import load_config

COMMON_SETTINGS = {
    "model.pretrained": False,
    "cluster.ray": False,
    "cluster.cpus": 1,
    "cluster.gpus": 0,
    "cluster.address": None,
    "report.figures": False,
    "report.scans": False,
    "report.grad_cam": 0,
}
TRAINING_SETTINGS = {"stages.epochs": 0.1, "train.batch_size": 2}
MIN_INCEPTION_SIZE = 75


@pytest.fixture(scope="module")
def small_table(phantom_table, tmp_path_factory):
    """A table with one image per patient."""
    rows_by_patient = {row["patient"]: row for row in read_absolute_rows(phantom_table)}
    path = tmp_path_factory.mktemp("small-table") / "labels.csv"
    return write_csv(path, list(rows_by_patient.values()))


@pytest.fixture
def recipe_runner(small_table, tmp_path):
    def run_recipe(recipe, overrides, data=small_table, **arguments):
        settings = COMMON_SETTINGS | {"data.cache": tmp_path / "cache"} | overrides
        if recipe != "wbm-dlnets":  # Feature selection trains no network.
            settings |= TRAINING_SETTINGS
        result = bubblenet.run(
            recipe, data=data, out=tmp_path / "run", settings=settings, quiet=True, **arguments
        )
        assert {row["status"] for row in read_csv(result.folder / "trials.csv")} == {"ok"}
        return result

    yield run_recipe
    shutil.rmtree(tmp_path)  # The checkpoints take gigabytes.


def list_backbones(result):
    return [candidate["backbone"] for candidate in result.summary["combiner"]["candidates"]]


def write_br35h_layout(table, directory):
    """Copy the images into Br35H's directories: `yes`, `no` and the unlabelled `pred`."""
    for index, row in enumerate(read_csv(table)):
        name = "yes" if row["label"] == "ring" else ("no", "pred")[index % 2]
        (directory / name).mkdir(parents=True, exist_ok=True)
        shutil.copy(row["path"], directory / name / f"{name}{index}.png")
    return directory


def test_dcwoa_xception_recipe_ensembles_five_checkpoints_of_best_trial(recipe_runner):
    result = recipe_runner("dcwoa-xception", {"stages.sizes": [32, 33, 34, 35, 36]}, trials=2)
    assert [stage["candidates"] for stage in result.summary["search"]["stages"]] == [2, 1, 1, 1, 1]
    assert list_backbones(result) == ["legacy_xception"] * 5
    assert result.summary["combiner"]["method"] == result.summary["search"]["searcher"] == "dcwoa"


def test_weighted_ensemble_recipe_combines_four_networks(recipe_runner):
    overrides = {"stages.sizes": [MIN_INCEPTION_SIZE], "split.fold": 2}
    result = recipe_runner("weighted-ensemble", overrides)
    expected_backbones = ["legacy_xception", "resnetv2_50", "resnetv2_152", "inception_resnet_v2"]
    assert list_backbones(result) == expected_backbones
    assert result.summary["data"]["fold"] == [2, 5]
    assert result.summary["combiner"]["method"] == "grid"
    assert "genetic" in result.summary["test"]["by_method"]


def test_bcm_cnn_recipe_reads_br35h_layout(recipe_runner, small_table, tmp_path):
    data = write_br35h_layout(small_table, tmp_path / "Br35H")
    result = recipe_runner("bcm-cnn", {"stages.sizes": [MIN_INCEPTION_SIZE]}, data, trials=1)
    assert result.summary["classes"] == ["no", "yes"]
    assert list_backbones(result) == ["inception_resnet_v2"]
    predictions = bubblenet.load(result.model).predict(data / "pred")
    assert len(predictions.labels) == len(list((data / "pred").iterdir())) > 0


def test_wbm_dlnets_recipe_selects_features_of_sixteen_networks(recipe_runner):
    overrides = {
        "stages.sizes": [MIN_INCEPTION_SIZE],
        "features.optimizers": ["gwo"],
        "features.population": 3,
        "features.iterations": 1,
    }
    rows = read_csv(recipe_runner("wbm-dlnets", overrides).folder / "tables/selection.csv")
    assert len(rows) == 16
    assert all(0 < int(row["GWO features"]) < int(row["all features features"]) for row in rows)


@pytest.mark.parametrize(
    ("recipe", "backbone"),
    [("cpu", "efficientnet_b0"), ("gpu", "resnet50"), ("cluster", "densenet201")],
)
def test_hardware_recipe_trains_backbone(recipe_runner, recipe, backbone):
    overrides = {"stages.sizes": [48]}
    if recipe != "cpu":  # The other recipes search over backbones.
        overrides["search.starts"] = [{"model.backbone": backbone}]
    assert list_backbones(recipe_runner(recipe, overrides, trials=1)) == [backbone]


def test_recipes_command_lists_every_recipe():
    lines = invoke_cli("recipes").output.splitlines()
    assert [line.split()[0] for line in lines] == list(list_recipes())


@pytest.mark.parametrize("name", list_recipes())
def test_recipe_copy_equals_recipe_and_matches_its_schema(name, tmp_path):
    copy_path = tmp_path / "copy.yaml"
    assert invoke_cli("recipes", name, "--out", copy_path).exit_code == 0
    assert load_config(copy_path, {}).config == load_config(name, {}).config
    schema_file_name = copy_path.read_text().splitlines()[0].partition("$schema=")[2]
    schema = json.loads((tmp_path / schema_file_name).read_bytes())
    assert schema == build_json_schema()
    jsonschema.Draft202012Validator(schema).validate(YAML(typ="safe").load(copy_path))


def test_json_schema_rejects_invalid_value():
    # `validate` also checks the schema against the JSON Schema metaschema.
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"train": {"optimizer": "lion"}}, build_json_schema())


def test_recipes_command_does_not_overwrite_edited_copy(tmp_path):
    copy_path = tmp_path / "demo.yaml"
    copy_path.write_text("trials: 3")
    assert invoke_cli("recipes", "demo", "--out", tmp_path).exit_code == 2
    assert copy_path.read_text() == "trials: 3"
