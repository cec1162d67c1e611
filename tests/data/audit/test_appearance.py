"""Warnings for blank and out-of-distribution images."""

import json

import cv2
import numpy as np
import pytest
from screen_captures import create_capture
from support import read_absolute_rows, read_csv, write_csv

import bubblenet
from bubblenet.data.audit.appearance import (
    BLANK_WARNING,
    FEATURE_COUNT,
    OUTLIER_WARNING,
    compute_appearance,
    fit_appearance_profile,
)
from bubblenet.data.imaging import phantoms

NOISE = np.random.default_rng(0).integers(0, 256, (90, 120, 3), np.uint8)
ANOMALOUS_IMAGES = {
    "black": (np.zeros((64, 64), np.uint8), BLANK_WARNING),
    "noise": (NOISE, OUTLIER_WARNING),
    "capture": (create_capture(0), OUTLIER_WARNING),
}
EXPECTED_WARNINGS = {f"{name}.png": warning for name, (_, warning) in ANOMALOUS_IMAGES.items()}


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    """A table of unseen patients, followed by the anomalous images."""
    directory = tmp_path_factory.mktemp("cohort")
    rows = read_absolute_rows(phantoms.generate_phantoms(directory, 30, seed=1))
    for name, (pixels, _) in ANOMALOUS_IMAGES.items():
        cv2.imwrite(str(directory / f"{name}.png"), pixels)
        rows.append({"path": str(directory / f"{name}.png"), "label": "ring", "patient": name})
    return write_csv(directory / "cohort.csv", rows)


@pytest.fixture(scope="module")
def prediction_rows(completed_run, cohort, tmp_path_factory):
    path = tmp_path_factory.mktemp("predictions") / "predictions.csv"
    bubblenet.load(completed_run.model).predict(cohort.parent).to_csv(path)
    return read_csv(path)


def assert_anomalies_flagged(rows, max_false_positives):
    warnings = {row["path"].rpartition("/")[2]: row["warning"] for row in rows if row["warning"]}
    assert EXPECTED_WARNINGS.items() <= warnings.items()
    assert len(warnings) - len(ANOMALOUS_IMAGES) <= max_false_positives


@pytest.mark.parametrize("shape", [(1, 1), (3, 900), (700, 500), (40, 40, 3)])
def test_compute_appearance_is_finite_for_any_shape(shape):
    for pixels in (np.zeros(shape, np.uint8), np.resize(NOISE, shape)):
        features = compute_appearance(pixels)
        assert features.shape == (FEATURE_COUNT,)
        assert np.isfinite(features).all()


def test_fit_appearance_profile_returns_none_for_two_groups():
    features = np.zeros((40, FEATURE_COUNT), np.float32)
    assert fit_appearance_profile(features, ["a", "b"] * 20) is None


def test_predict_flags_anomalous_images(prediction_rows):
    assert list(prediction_rows[0])[-1] == "warning"
    assert_anomalies_flagged(prediction_rows, 0.02 * len(prediction_rows))


def test_evaluate_reports_same_warnings_as_predict(
    completed_run, cohort, prediction_rows, tmp_path
):
    options = {"settings": {"report.figures": False}, "quiet": True}
    result = bubblenet.evaluate(completed_run.model, cohort, out=tmp_path / "evaluation", **options)
    expected = {row["path"]: row["warning"] for row in prediction_rows}
    evaluation_rows = read_csv(result.folder / "test_predictions.csv")
    assert {row["path"]: row["warning"] for row in evaluation_rows} == expected
    assert sum(result.summary["data"]["warnings"].values()) == sum(map(bool, expected.values()))


def test_audit_flags_anomalous_images(cohort, tmp_path):
    bubblenet.audit(cohort, out=tmp_path, quiet=True)
    findings = json.loads((tmp_path / "audit.json").read_bytes())
    assert_anomalies_flagged(findings["warnings"], max_false_positives=4)
