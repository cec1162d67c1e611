import shutil
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
from support import invoke_cli, read_absolute_rows, read_csv, run_quick_search, write_csv

import bubblenet
from bubblenet.config.sections.training import Model
from bubblenet.errors import InputError, RunError
from bubblenet.experiment.search_runner import SearchRunner
from bubblenet.train.features.extractor import FeatureExtractor

FEATURE_COUNT_BY_NETWORK = {"support:tiny": 16, "support:create_wide_network": 40}
SMALL_SETTINGS = {
    "features.backbones": list(FEATURE_COUNT_BY_NETWORK),
    "features.optimizers": ["gwo", "mpa"],
    "features.population": 4,
    "features.iterations": 3,
    "stages.sizes": [32],
    "cluster.ray": False,
    "cluster.cpus": 1,
    "report.figures": False,
}


def run_selection(out, data, overrides=(), **arguments):
    settings = SMALL_SETTINGS | dict(overrides)
    return bubblenet.run(
        "wbm-dlnets", out=out, data=data, settings=settings, quiet=True, **arguments
    )


def read_model_weights(result):
    return sorted(path.read_bytes() for path in result.model.glob("*.safetensors"))


@pytest.fixture(scope="module")
def selection_run(phantom_table, tmp_path_factory):
    out = tmp_path_factory.mktemp("selection") / "run"
    return run_selection(out, phantom_table, {"report.figures": True})


def test_selection_table_has_controls_of_selected_size(selection_run):
    for row in read_csv(selection_run.folder / "tables/selection.csv"):
        assert row["a random mask features"] == row["the ANOVA filter features"]
        assert row["a random mask features"] in (row["GWO features"], row["MPA features"])
        assert row["all features features"] == str(FEATURE_COUNT_BY_NETWORK[row["Network"]])


def test_controls_table_compares_each_model_with_svm(selection_run):
    svm_row, *other_rows = read_csv(selection_run.folder / "tables/controls.csv")
    assert len(other_rows) == 7
    assert all(row["p"] for row in other_rows)
    assert float(svm_row["Test: Accuracy"]) == selection_run.summary["test"]["accuracy"]


def test_rates_table_lists_each_class(selection_run):
    rows = read_csv(selection_run.folder / "tables/rates.csv")
    assert [row["Class"] for row in rows] == selection_run.summary["classes"]


def test_run_reports_non_increasing_convergence_curves(selection_run):
    assert (selection_run.folder / "figures/convergence.pdf").exists()
    for pair in selection_run.summary["features"]["pairs"][:2]:
        mask_counts, costs = zip(*pair["curve"], strict=True)
        assert mask_counts == (4, 8, 12)
        assert all(earlier >= later for earlier, later in pairwise(costs))


def test_report_notes_insignificant_gain_over_all_features(selection_run):
    # Three test patients are too few for a significant difference.
    page = (selection_run.folder / "report.html").read_text(encoding="utf-8")
    assert "not significantly more accurate than all features" in page


def test_trials_table_records_duration_of_each_selection(selection_run):
    rows = [row for row in read_csv(selection_run.folder / "trials.csv") if row["step"] == "select"]
    assert len(rows) == 4
    assert all(float(row["finished"]) > float(row["started"]) for row in rows)


def test_bundle_contains_only_json_and_safetensors(selection_run):
    assert {path.suffix for path in selection_run.model.iterdir()} == {".json", ".safetensors"}


def test_copied_bundle_reproduces_test_predictions(selection_run, tmp_path):
    rows = read_csv(selection_run.folder / "test_predictions.csv")
    bundle = bubblenet.load(shutil.copytree(selection_run.model, tmp_path / "model"))
    expected = [[float(row[f"p_{name}"]) for name in bundle.classes] for row in rows]
    predictions = bundle.predict([row["path"] for row in rows])
    np.testing.assert_allclose(predictions.probabilities, expected, atol=1e-4)


def test_predict_rejects_bundle_without_extractor(selection_run, phantom_table, tmp_path):
    model_directory = shutil.copytree(selection_run.model, tmp_path / "model")
    next(model_directory.glob("network-*")).unlink()
    image_path = read_absolute_rows(phantom_table)[0]["path"]
    result = invoke_cli("predict", model_directory, image_path, "--out", tmp_path / "out.csv")
    assert result.exit_code == 2
    assert "network-" in result.output


def test_run_fits_masks_and_svm_on_training_labels_only(selection_run, tmp_path, monkeypatch):
    classes = selection_run.summary["classes"]
    next_class = dict(zip(classes, classes[1:] + classes[:1], strict=True))
    rows = read_csv(selection_run.folder / "split.csv")
    for row in rows:
        if row["split"] != "train":
            row["label"] = next_class[row["label"]]
    extract_features = FeatureExtractor.extract_features

    def extract_for_timing_only(self, images, rows, heartbeat=None):
        assert heartbeat is None, "The features must be loaded from the cache."
        return extract_features(self, images, rows)

    monkeypatch.setattr(FeatureExtractor, "extract_features", extract_for_timing_only)
    result = run_selection(tmp_path / "run", write_csv(tmp_path / "relabelled.csv", rows))
    assert read_model_weights(result) == read_model_weights(selection_run)


def test_run_on_ray_matches_local_model(selection_run, phantom_table, tmp_path):
    settings = {"cluster.ray": True, "cluster.workers": 1}
    result = run_selection(tmp_path / "run", phantom_table, settings)
    assert read_model_weights(result) == read_model_weights(selection_run)


def test_run_resumes_and_extends_without_repeating_steps(
    selection_run, phantom_table, tmp_path, monkeypatch
):
    record_result = SearchRunner.record_result

    def record_or_interrupt(self, job, job_result):
        if job.trial == 3:
            raise KeyboardInterrupt
        record_result(self, job, job_result)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(SearchRunner, "record_result", record_or_interrupt)
        run_selection(tmp_path, phantom_table, trials=3)
    resumed_run = run_selection(tmp_path, phantom_table)
    assert resumed_run.summary["features"]["not_run"] == 0
    assert "1 step" not in " ".join(resumed_run.summary["notes"])

    extended_run = run_selection(tmp_path, phantom_table, trials=4)
    assert read_model_weights(extended_run) == read_model_weights(selection_run)
    step_counts = Counter(row["step"] for row in read_csv(tmp_path / "trials.csv"))
    assert step_counts["extract"] == 2
    assert step_counts["select"] == 4


@pytest.fixture(scope="module")
def mixed_ensemble(selection_run, phantom_table, tmp_path_factory):
    """The average of the feature-selection models and a fine-tuned network."""
    directory = tmp_path_factory.mktemp("mixed_ensemble")
    selection_directory = shutil.copytree(selection_run.folder, directory / "selection")
    fine_tuning_run = run_quick_search(
        directory / "fine_tuning", phantom_table, {"ensemble.members": 1}, trials=1
    )
    return bubblenet.ensemble(
        [selection_directory, fine_tuning_run.folder],
        out=directory / "ensemble",
        settings={"ensemble.method": "average", "report.figures": False},
        quiet=True,
    )


def test_ensemble_combines_feature_models_with_fine_tuned_networks(mixed_ensemble):
    members = bubblenet.load(mixed_ensemble.model).metadata.members
    kind_counts = Counter(member.kind for member in members)
    assert kind_counts.keys() == {"fine_tuned", "on_features"}
    assert kind_counts["on_features"] == 5
    assert len(list(mixed_ensemble.model.glob("network-*"))) == 2


def test_mixed_ensemble_reproduces_test_predictions(mixed_ensemble, selection_run):
    rows = read_csv(selection_run.folder / "split.csv")
    test_paths = [row["path"] for row in rows if row["split"] == "test"]
    predictions = bubblenet.load(mixed_ensemble.model).predict(test_paths)
    expected = np.load(mixed_ensemble.folder / "scored/test.npz")["probabilities"]
    np.testing.assert_allclose(predictions.probabilities, expected, atol=1e-4)


def test_export_converts_mixed_ensemble_to_onnx(mixed_ensemble, tmp_path):
    assert bubblenet.export(mixed_ensemble.model, out=tmp_path / "model.onnx") < 1e-3


def test_run_marks_selection_on_validation_set_as_leaky(phantom_table, tmp_path):
    rows = read_absolute_rows(phantom_table)
    two_class_rows = [row | {"label": str(row["label"] == "ring")} for row in rows]
    table = write_csv(tmp_path / "two_classes.csv", two_class_rows)
    settings = {
        "features.scored_on": "validation",
        "features.keep_above": 0.999,
        "open_test": False,
    }
    result = run_selection(tmp_path / "run", table, settings, searcher="dcwoa")
    assert any(note.startswith("LEAKY") for note in result.summary["notes"])
    assert result.summary["features"]["optimizers"] == ["dcwoa"]


def test_run_fails_when_time_limit_prevents_extraction(phantom_table, tmp_path):
    with pytest.raises(RunError, match="larger --minutes"):
        run_selection(tmp_path, phantom_table, minutes=0.01)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"features.optimizers": ["gwo2"]}, "Did you mean 'gwo'"),
        ({"features.backbones": ["resnet18", "resnet18"]}, "listed twice"),
        ({"features.backbones": ["torchvision/googlnet"]}, "torchvision/googlenet"),
        ({"features.weights": {"resnet18": "a.pt"}}, "features.backbones lacks"),
        ({"features.weights": {"support:tiny": "a.pt"}}, "features.weights: .* is not a file"),
        ({"train.balance": "gan"}, "cannot be used with train.balance"),
    ],
)
def test_run_rejects_invalid_settings(settings, message, phantom_table, tmp_path):
    with pytest.raises(InputError, match=message):
        run_selection(tmp_path, phantom_table, settings)


def test_feature_extractor_resizes_images_to_pretraining_size():
    extractor = FeatureExtractor(Model(backbone="test_resnet"), 299)
    input_sizes = []
    extractor.network.backbone.register_forward_pre_hook(
        lambda _, inputs: input_sizes.append(inputs[0].shape[2])
    )
    extractor.extract_features(np.zeros((1, 299, 299, 1), np.uint8), np.arange(1))
    assert input_sizes == [160]
