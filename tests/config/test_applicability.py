"""Settings that have no effect with the selected task or command."""

import pytest
from ruamel.yaml import YAML

from bubblenet import InputError
from bubblenet.config.applicability import IGNORED_BY_EVALUATE, list_ignored_settings
from bubblenet.config.layers import check_evaluation_settings, load_settings, parse_overrides
from bubblenet.config.recipes import list_recipes
from bubblenet.config.resolved import load_config
from bubblenet.config.validation import SETTING_KEYS, validate_config
from bubblenet.storage.directories import RunDirectory

IGNORED_ASSIGNMENTS_BY_RECIPE = {
    "default": [
        "data.mask_labels=brats",
        "volume.width=4",
        "features.population=5",
        "search.space.volume.patch=[32,48]",
    ],
    "wbm-dlnets": [
        "search.space={train.lr: [0.1, 0.2]}",
        "search.space.train.lr.high=0.1",
        "train.lr=0.1",
        "model.backbone=resnet18",
        "augment.flip=false",
        "stages.epochs=5",
        "gan.steps=5",
        "stages.sizes=[32,64]",
        "train.restore_prior=true",
        "volume.width=4",
    ],
    "weighted-ensemble": [
        "trials=20",
        "trials=1",
        "search.searcher=tpe",
        "search.options.population=5",
        "search.space.train.lr=[0.1,0.2]",
        "stages.reduction=2",
        "ensemble.members=2",
    ],
    "unet3d": [
        "augment.shear=5",
        "augment.shift=0.2",
        "augment.fill=reflect",
        "gan.size=32",
        "search.space.augment.shear=[0,5]",
        "ensemble.fixed=[{augment.window: 0.5}]",
        "ensemble.positive=core",
        "ensemble.calibrate=false",
        "report.subgroups=site",
        "data.slices_of=t1",
        "train.cuda_graph=false",
        "preprocess.clahe=true",
    ],
}


@pytest.fixture
def run_with_ignored_shear(tmp_path):
    """A run directory with no journal, whose config.yaml sets a value that segmentation ignores."""
    run_directory = RunDirectory(tmp_path)
    run_directory.write_config(validate_config(load_settings("unet3d", {}) | {"augment.shear": 5}))
    return run_directory


@pytest.mark.parametrize(
    ("recipe", "assignment"),
    [
        (recipe, assignment)
        for recipe, assignments in IGNORED_ASSIGNMENTS_BY_RECIPE.items()
        for assignment in assignments
    ],
)
def test_load_settings_rejects_ignored_override_with_key_and_task(recipe, assignment):
    expected_context = "task: classify" if recipe == "default" else recipe
    expected_key = ".".join(assignment.partition("=")[0].split(".")[:2])
    with pytest.raises(InputError, match=expected_context) as error_info:
        load_settings(recipe, parse_overrides([assignment]))
    assert expected_key in str(error_info.value)


@pytest.mark.parametrize("source_type", ["file", "mapping"])
def test_load_settings_rejects_ignored_setting_in_source(tmp_path, source_type):
    path = tmp_path / "custom.yaml"
    recipe_text = list_recipes()["wbm-dlnets"].read_text()
    path.write_text(recipe_text + "search: {space: {train.lr: [1, 2]}}")
    source = path if source_type == "file" else YAML(typ="safe").load(path)
    with pytest.raises(InputError, match=r"search\.space has no effect"):
        load_settings(source, {})


def test_load_config_accepts_default_values_and_empty_sections():
    assert load_config("unet3d", {"augment.shear": 0, "augment.fill": "BLACK", "model": None})


def test_load_config_accepts_trials_equal_to_fixed_member_count():
    assert load_config("weighted-ensemble", {"trials": 4}).config.trials == 4


def test_load_config_accepts_svm_settings_with_baselines():
    assert load_config("bcm-cnn", {"features.c": 1}).config.features.c == 1


def test_load_config_drops_recipe_trials_for_fixed_members():
    assert load_config("demo", {"ensemble.fixed": [{}, {}]}).config.trials == 2


def test_load_settings_drops_recipe_backbone_for_feature_selection():
    assert "model.backbone" not in load_settings("demo", {"features.backbones": ["resnet18"]})


def test_load_config_accepts_its_resolved_settings():
    resolved = load_config("demo", {"features.backbones": ["resnet18"]})
    # A submitted job loads the client's settings a second time.
    assert load_config(resolved.settings, {}).config == resolved.config


@pytest.mark.parametrize("recipe", list_recipes())
def test_load_config_reads_copy_of_stored_config(recipe, tmp_path):
    config = load_config(recipe, {}).config
    RunDirectory(tmp_path).write_config(config)
    assert load_config(tmp_path / "config.yaml", {}).config.search == config.search


def test_load_settings_rejects_ignored_setting_in_config_without_journal(run_with_ignored_shear):
    with pytest.raises(InputError, match=r"augment\.shear"):
        load_settings(run_with_ignored_shear.config, {})


def test_load_config_keeps_ignored_setting_of_earlier_version(run_with_ignored_shear):
    stored_settings = YAML(typ="safe").load(run_with_ignored_shear.config)
    del stored_settings["preprocess"]["clahe"]
    assert load_config(stored_settings, {}).config.augment.shear == 5


def test_load_config_keeps_ignored_setting_of_stored_config(run_with_ignored_shear):
    run_with_ignored_shear.journal.touch()
    assert load_config(run_with_ignored_shear.config, {}).config.augment.shear == 5


def test_load_settings_rejects_ignored_override_of_stored_config(run_with_ignored_shear):
    run_with_ignored_shear.journal.touch()
    with pytest.raises(InputError, match=r"augment\.shear"):
        load_settings(run_with_ignored_shear.config, {"augment.shear": 6})


@pytest.mark.parametrize("recipe", IGNORED_ASSIGNMENTS_BY_RECIPE)
def test_list_ignored_settings_contains_only_existing_keys(recipe):
    groups = list_ignored_settings(load_config(recipe, {}).config)
    names = [name for group in groups for name in (*group.keys, *group.exceptions)]
    assert names
    for name in names:
        assert any(key.startswith(name) for key in SETTING_KEYS), name


def test_evaluate_exceptions_are_existing_keys():
    assert set(IGNORED_BY_EVALUATE.exceptions) <= set(SETTING_KEYS)


def test_check_evaluation_settings_accepts_data_and_report_settings():
    check_evaluation_settings({"ensemble.positive": "a", "report.scans": False, "data.path": "x"})


def test_check_evaluation_settings_rejects_training_settings():
    with pytest.raises(InputError, match=r"preprocess\.clahe has no effect with evaluate"):
        check_evaluation_settings({"preprocess": {"clahe": True}})
