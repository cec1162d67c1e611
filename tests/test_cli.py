"""The command line: start-up, input errors, custom searchers and `predict`."""

import json
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from support import QUICK_SETTINGS, invoke_cli, read_csv

import bubblenet

# Proposes the lower bound of every parameter, and then the upper bound.
CUSTOM_SEARCHER_SOURCE = """
import numpy as np
from bubblenet.search import Optimizer

class CornerSearcher(Optimizer):
    def _propose_point(self):
        return np.full(len(self.space), 0.0 if self.best is None else 1.0)
"""


def list_imported_modules(*arguments):
    command = [sys.executable, "-X", "importtime", "-m", "bubblenet", *arguments]
    lines = subprocess.run(command, capture_output=True, text=True).stderr.splitlines()
    return {line.split("|")[-1].strip() for line in lines}


@pytest.fixture
def predict_arguments(completed_run, phantom_table, tmp_path):
    """The arguments that predict one class's images into predictions.csv."""
    image_directory = phantom_table.parent / "ring"
    return ["predict", completed_run.model, image_directory, "--out", tmp_path / "predictions.csv"]


@pytest.mark.parametrize("option", ["--help", "--version"])
def test_global_option_imports_no_heavy_library(option):
    assert {"typer", "numpy", "pydantic"} & list_imported_modules(option) == {"typer"}


def test_version_option_prints_package_version():
    result = invoke_cli("--version")
    assert result.exit_code == 0
    assert result.output == f"bubblenet {bubblenet.__version__}\n"


def test_run_rejects_missing_data_before_importing_torch_or_ray(tmp_path):
    arguments = ["run", "--data", tmp_path / "missing", "--out", tmp_path / "run"]
    assert {"pydantic", "torch", "ray"} & list_imported_modules(*arguments) == {"pydantic"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "No images were given"),
        (["--data", "missing"], "missing does not exist"),
        (["--data", "s3://scans/all"], "Expected a local path"),
        (["missing.yaml"], "neither a file nor a recipe"),
        (["demo", "--set", "train.lrr=1"], "Did you mean 'train.lr'"),
        (["demo", "--searcher", "dcwao"], "Did you mean 'dcwoa'"),
        (["demo", "--searcher", "missing:Searcher"], "Cannot import searcher 'missing:Searcher'"),
        (["demo", "--trials", "0"], "trials cannot be 0"),
        (["demo", "--set", "search.space.train.lr={low: 2, high: 1}"], "search.space.train.lr"),
        (["demo", "--set", "model.backbone=resnet_18"], "Did you mean 'resnet18'"),
        (["demo", "--set", "model.weights=missing.pth"], "is not a file"),
        (["demo", "--set", "ensemble.method=baging"], "Did you mean 'bagging'"),
        (["demo", "--set", "ensemble.sensitivity=0.9"], "requires ensemble.positive"),
        (["demo", "--set", "ensemble.fixed=[{seed: 1}]"], "cannot set 'seed'"),
        (["demo", "--set", "report.subgroups=ward"], "Unknown column 'ward'"),
        (["demo", "--retrain"], "--retrain requires --folds"),
        (["demo", "--set", "cluster.workers=999"], "can never fit"),
    ],
)
def test_run_reports_input_error_in_one_line_and_writes_nothing(tmp_path, arguments, message):
    result = invoke_cli("run", *arguments, "--out", tmp_path / "run")
    assert result.exit_code == 2
    assert message in result.stderr
    assert result.stderr.count("\n") == 1
    assert not (tmp_path / "run").exists()


def test_run_uses_custom_searcher_without_ray(phantom_table, tmp_path, monkeypatch):
    (tmp_path / "corner_searcher.py").write_text(CUSTOM_SEARCHER_SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    settings = QUICK_SETTINGS | {
        "cluster.ray": False,
        "stages.sizes": [16],
        "search.space": {"model.dropout": {"low": 0.125, "high": 0.5}},
    }
    (tmp_path / "config.yaml").write_text(json.dumps(settings))
    searcher = "corner_searcher:CornerSearcher"
    output_directory = tmp_path / "run"
    arguments = ["--data", phantom_table, "--out", output_directory, "--trials", 2]
    result = invoke_cli("run", tmp_path / "config.yaml", *arguments, "--searcher", searcher)
    assert result.exit_code == 0, result.output
    rows = read_csv(output_directory / "trials.csv")
    assert [float(row["model.dropout"]) for row in rows] == [0.125, 0.5]
    summary = json.loads((output_directory / "summary.json").read_text())
    assert summary["search"]["searcher"] == searcher


def test_predict_searches_directories_and_matches_run(completed_run, phantom_table, tmp_path):
    output_path = tmp_path / "new" / "predictions.csv"
    arguments = ["predict", completed_run.model, phantom_table.parent, "--out", output_path]
    for _ in range(2):
        assert invoke_cli(*arguments).exit_code == 0
    rows_by_path = {row["path"]: row for row in read_csv(output_path)}
    assert len(rows_by_path) == len(read_csv(phantom_table))
    for expected in read_csv(completed_run.folder / "test_predictions.csv"):
        row = rows_by_path[expected["path"]]
        assert list(row) == ["path", "label", "p_diffuse", "p_ring", "p_solid", "warning"]
        assert row["label"] == expected["label"]
        assert float(row["p_ring"]) == pytest.approx(float(expected["p_ring"]), abs=1e-6)


def test_predict_by_patient_requires_patient_ids(predict_arguments, tmp_path):
    result = invoke_cli(*predict_arguments, "--by-patient", tmp_path / "patients.csv")
    assert "Cannot identify the patient" in result.stderr


def test_predict_by_patient_averages_probabilities(predict_arguments, tmp_path):
    options = ["--by-patient", tmp_path / "patients.csv", "--patient-pattern", r"(\w+)_"]
    assert invoke_cli(*predict_arguments, *options).exit_code == 0
    image_rows = read_csv(tmp_path / "predictions.csv")
    patient_rows = read_csv(tmp_path / "patients.csv")
    assert len(patient_rows) == 6
    for patient_row in patient_rows:
        probabilities = [
            float(row["p_ring"]) for row in image_rows if patient_row["patient"] in row["path"]
        ]
        assert float(patient_row["p_ring"]) == pytest.approx(np.mean(probabilities), abs=1e-7)
        assert int(patient_row["images"]) == len(probabilities)


def test_predict_writes_overlays_at_image_size(predict_arguments, tmp_path):
    assert invoke_cli(*predict_arguments, "--overlays", tmp_path / "overlays").exit_code == 0
    overlay_sizes = [Image.open(path).size for path in sorted((tmp_path / "overlays").iterdir())]
    image_sizes = [Image.open(row["path"]).size for row in read_csv(tmp_path / "predictions.csv")]
    assert overlay_sizes == image_sizes
    # The overlay directory of a repeated command already has files.
    result = invoke_cli(*predict_arguments, "--overlays", tmp_path / "overlays")
    assert "is not empty" in result.stderr


def test_predict_does_not_overwrite_label_table(completed_run, phantom_table):
    original_content = phantom_table.read_bytes()
    result = invoke_cli(
        "predict", completed_run.model, phantom_table.parent, "--out", phantom_table
    )
    assert result.exit_code == 2
    assert phantom_table.read_bytes() == original_content


def test_predict_rejects_input_without_readable_image(completed_run, phantom_table, tmp_path):
    result = invoke_cli("predict", completed_run.model, phantom_table, "--out", tmp_path / "p.csv")
    assert result.exit_code == 2
    assert "No image could be read" in result.stderr


def test_evaluate_rejects_class_mapping_without_separator(tmp_path):
    result = invoke_cli("evaluate", tmp_path, tmp_path, "--out", tmp_path / "out", "--map", "ring")
    assert result.exit_code == 2
    assert "FROM=TO, got 'ring'" in result.stderr
