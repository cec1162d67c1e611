import json
import shutil

import pytest
from support import invoke_cli, read_absolute_rows, read_csv, run_quick_search, write_csv

import bubblenet
from bubblenet.data.imaging.phantoms import generate_phantoms

NO_FIGURES = {"report.figures": False}


def read_two_class_rows(table):
    """Return the rows of `table`, with every third patient labelled cancer and the rest normal."""
    rows = read_absolute_rows(table)
    cancer_patients = sorted({row["patient"] for row in rows})[::3]
    for row in rows:
        row["label"] = "cancer" if row["patient"] in cancer_patients else "normal"
    return rows


def read_summary(directory):
    return json.loads((directory / "summary.json").read_bytes())


def assert_positive_class(directory, expected_class):
    """Assert that the summary, tables and report give the rates of `expected_class`."""
    summary = read_summary(directory)
    assert summary["format"] == 2
    assert summary["positive_class"] == expected_class
    positive_index = summary["classes"].index(expected_class)
    negative_index = 1 - positive_index
    confusion = summary["test"]["confusion"]
    sensitivity = confusion[positive_index][positive_index] / sum(confusion[positive_index])
    specificity = confusion[negative_index][negative_index] / sum(confusion[negative_index])
    assert summary["test"]["recall"] == pytest.approx(sensitivity)
    assert summary["test"]["specificity"] == pytest.approx(specificity)

    rows = {row["Measure"]: row for row in read_csv(directory / "tables/scores.csv")}
    assert float(rows["Recall"]["By image"]) == pytest.approx(sensitivity)
    assert rows["Recall"]["Positive class"] == expected_class
    assert f"Recall ({expected_class})" in (directory / "tables/scores.tex").read_text()
    page = (directory / "report.html").read_text(encoding="utf-8")
    assert f"Recall ({expected_class})" in page
    assert f"sensitivity is {sensitivity:.1%}" in page


def downgrade_to_format_1(directory):
    summary = read_summary(directory)
    del summary["positive_class"]
    summary["format"] = 1
    for metric in ("recall", "specificity"):
        summary["test"][metric] = summary["test"]["balanced_accuracy"]
    summary["test"]["mcc_ci"] = [0.0, 0.0]
    summary["test"]["against_single"]["log_loss"]["p"] = 0.0
    (directory / "summary.json").write_text(json.dumps(summary))
    metadata_path = directory / "model/bundle.json"
    metadata = json.loads(metadata_path.read_bytes())
    del metadata["combiner"]["positive_class"]
    metadata_path.write_text(json.dumps(metadata))


@pytest.fixture(scope="module")
def two_class_table(phantom_table, tmp_path_factory):
    path = tmp_path_factory.mktemp("two_classes") / "labels.csv"
    return write_csv(path, read_two_class_rows(phantom_table))


@pytest.fixture(scope="module")
def cohort_table(tmp_path_factory):
    """A two-class cohort whose patient IDs are not in `two_class_table`."""
    directory = tmp_path_factory.mktemp("cohort")
    rows = read_two_class_rows(generate_phantoms(directory / "images", 30))
    renamed_rows = [row | {"patient": f"x{row['patient']}"} for row in rows]
    return write_csv(directory / "labels.csv", renamed_rows)


@pytest.fixture(scope="module")
def configured_run(two_class_table, tmp_path_factory):
    """A run whose `ensemble.positive` differs from the inferred positive class."""
    out = tmp_path_factory.mktemp("configured") / "run"
    return run_quick_search(out, two_class_table, {"ensemble.positive": "Normal"}, trials=1)


@pytest.fixture
def run_directory(configured_run, tmp_path):
    """A writable copy of `configured_run`."""
    return shutil.copytree(configured_run.folder, tmp_path / "run")


def test_run_infers_positive_class_and_prints_its_rates(two_class_table, tmp_path, capsys):
    run_quick_search(tmp_path, two_class_table, trials=1, quiet=False)
    assert "With cancer as the positive class" in capsys.readouterr().out
    assert_positive_class(tmp_path, "cancer")


def test_cross_validate_uses_configured_positive_class(two_class_table, tmp_path):
    run_quick_search(tmp_path, two_class_table, {"ensemble.positive": "normal"}, trials=1, folds=2)
    assert_positive_class(tmp_path, "normal")


def test_ensemble_keeps_positive_class_of_run(run_directory, tmp_path):
    bubblenet.ensemble(run_directory, out=tmp_path / "out", quiet=True)
    assert_positive_class(tmp_path / "out", "normal")


def test_ensemble_setting_overrides_positive_class_of_run(run_directory, tmp_path):
    settings = {"ensemble.positive": "cancer"}
    bubblenet.ensemble(run_directory, out=tmp_path / "out", settings=settings, quiet=True)
    assert_positive_class(tmp_path / "out", "cancer")


def test_ablate_keeps_positive_class_of_run(run_directory, tmp_path):
    bubblenet.ablate(run_directory, out=tmp_path / "out", without="ensemble", quiet=True)
    assert_positive_class(tmp_path / "out", "normal")


def test_evaluate_reads_positive_class_from_bundle(configured_run, cohort_table, tmp_path):
    model = shutil.copytree(configured_run.model, tmp_path / "model")
    bubblenet.evaluate(model, cohort_table, out=tmp_path / "out", settings=NO_FIGURES, quiet=True)
    assert_positive_class(tmp_path / "out", "normal")


def test_evaluate_reads_positive_class_from_format_1_summary(run_directory, cohort_table, tmp_path):
    downgrade_to_format_1(run_directory)
    model = run_directory / "model"
    bubblenet.evaluate(model, cohort_table, out=tmp_path / "out", settings=NO_FIGURES, quiet=True)
    assert_positive_class(tmp_path / "out", "normal")


def test_report_recomputes_format_1_summary(configured_run, tmp_path):
    run_directory = shutil.copytree(
        configured_run.folder, tmp_path / "run", ignore=shutil.ignore_patterns(".*")
    )
    downgrade_to_format_1(run_directory)
    assert invoke_cli("report", run_directory).exit_code == 0
    assert_positive_class(run_directory, "normal")
    upgraded_scores = read_summary(run_directory)["test"]
    for key in ("mcc_ci", "against_single", "by_candidate", "by_patient"):
        assert upgraded_scores[key] == configured_run.summary["test"][key]


def test_run_rejects_positive_class_with_three_classes(phantom_table, tmp_path):
    with pytest.raises(bubblenet.InputError, match="no effect with 3 classes"):
        run_quick_search(tmp_path, phantom_table, {"ensemble.positive": "ring"})
