"""Set BUBBLENET_SCREENSHOTS to a directory to save screenshots of the reports."""

import os
import shutil

import numpy as np
import pytest
from playwright.sync_api import sync_playwright
from support import invoke_cli, read_absolute_rows, read_csv, run_quick_search, write_csv

from bubblenet.data.imaging.phantoms import generate_phantoms
from bubblenet.ensembles.methods import METHODS
from bubblenet.report.result.search_tables import SEARCH_TABLE_NAMES
from bubblenet.tasks.classification.presenter import ClassificationPresenter

SPECIAL_CHARACTER_CLASSES = ["<script>alert(1)</script>", "=50% of $x_1$ & 瘤"]
FIGURE_NAMES = set(ClassificationPresenter.figure_names)
TABLE_NAMES = {*ClassificationPresenter.table_names, *SEARCH_TABLE_NAMES}
OFFLINE_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
TARGET_SENSITIVITY = 0.9


def run_with_random_labels(run_directory, rows, class_names, settings=()):
    """Run a search in which each patient has a random class, and the classes are balanced."""
    patients = np.random.default_rng(0).permutation(sorted({row["patient"] for row in rows}))
    labels = {
        patient: class_names[index % len(class_names)] for index, patient in enumerate(patients)
    }
    relabelled_rows = [
        row | {"label": labels[row["patient"]], "Site": row["patient"][-1] < "5"} for row in rows
    ]
    table = write_csv(run_directory.with_suffix(".csv"), relabelled_rows)
    settings = {"report.figures": True, "split.val": 0.25, "split.test": 0.25, **dict(settings)}
    return run_quick_search(run_directory, table, settings, trials=6)


@pytest.fixture(scope="module")
def runs_by_class_count(tmp_path_factory):
    root = tmp_path_factory.mktemp("reports")
    rows = read_absolute_rows(generate_phantoms(root / "scans", patient_count=80))
    binary_settings = {
        "ensemble.sensitivity": TARGET_SENSITIVITY,
        "ensemble.positive": SPECIAL_CHARACTER_CLASSES[0],
    }
    long_class_names = [f"a long name of class {index}" for index in range(20)]
    return {
        2: run_with_random_labels(root / "2", rows, SPECIAL_CHARACTER_CLASSES, binary_settings),
        20: run_with_random_labels(root / "20", rows, long_class_names),
    }


@pytest.fixture(scope="module")
def binary_run(runs_by_class_count):
    return runs_by_class_count[2]


@pytest.mark.parametrize("class_count", [2, 20])
@pytest.mark.parametrize("metric", ["accuracy", "balanced_accuracy", "auc"])
def test_interval_covers_chance_level_for_random_labels(runs_by_class_count, class_count, metric):
    low, high = runs_by_class_count[class_count].summary["test"][f"{metric}_ci"]
    chance_level = 0.5 if metric == "auc" else 1 / class_count
    assert low <= chance_level <= high


def test_threshold_reaches_target_sensitivity_on_validation_set(binary_run):
    assert binary_run.summary["val"]["by_class"][0]["recall"] >= TARGET_SENSITIVITY


def test_run_writes_declared_figures_and_tables(binary_run):
    assert {path.stem for path in binary_run.folder.glob("figures/*.pdf")} == FIGURE_NAMES
    assert {path.stem for path in binary_run.folder.glob("tables/*.tex")} <= TABLE_NAMES


def test_csv_table_escapes_spreadsheet_formulas(binary_run):
    rows = read_csv(binary_run.folder / "tables/classes_by_image.csv")
    markup_name, formula_name = SPECIAL_CHARACTER_CLASSES
    assert [row["Class"] for row in rows] == [markup_name, f"'{formula_name}"]


def test_csv_table_has_unrounded_interval_bounds(binary_run):
    rows = read_csv(binary_run.folder / "tables/classes_by_image.csv")
    assert float(rows[1]["AUC low"]) == binary_run.summary["test"]["by_class"][1]["auc_ci"][0]


def test_latex_table_escapes_special_characters(binary_run):
    latex = (binary_run.folder / "tables/classes_by_image.tex").read_text(encoding="utf-8")
    assert r"=50\% of \$x\_1\$ \& 瘤 &" in latex


def test_subgroup_table_counts_all_test_patients(binary_run):
    rows = read_csv(binary_run.folder / "tables/subgroups_by_patient.csv")
    assert sum(int(row["Patients"]) for row in rows) == binary_run.summary["test"]["groups"]


def test_report_command_adds_missing_figures(completed_run, tmp_path):
    run_directory = shutil.copytree(completed_run.folder, tmp_path / "run")
    report_path = run_directory / "report.html"
    assert "svg+xml" not in report_path.read_text(encoding="utf-8")
    assert invoke_cli("report", run_directory).exit_code == 0
    assert report_path.read_text(encoding="utf-8").count("svg+xml") == len(FIGURE_NAMES)


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on the PATH")
def test_report_renders_in_browser_without_errors_or_requests(runs_by_class_count):
    browser_messages = []
    request_urls = []
    screenshot_directory = os.environ.get("BUBBLENET_SCREENSHOTS")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=OFFLINE_FLAGS
        )
        page = browser.new_context(offline=True).new_page()
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda message: browser_messages.append(message))
        page.on("request", lambda request: request_urls.append(request.url))
        for class_count, result in runs_by_class_count.items():
            for width in (1280, 360):
                page.set_viewport_size({"width": width, "height": 900})
                page.goto((result.folder / "report.html").as_uri())
                assert page.evaluate("document.documentElement.scrollWidth") <= width
                image_widths = page.evaluate("[...document.images].map(img => img.naturalWidth)")
                assert len(image_widths) > len(FIGURE_NAMES)
                assert min(image_widths) > 0
                assert result.summary["classes"][0] in page.inner_text("body")
                if screenshot_directory:
                    path = f"{screenshot_directory}/{class_count}-{width}.png"
                    page.screenshot(path=path, full_page=True)
    assert browser_messages == []
    assert [url for url in request_urls if not url.endswith("/report.html")] == []


def test_size_table_has_row_per_checkpoint(completed_run):
    rows = read_csv(completed_run.folder / "tables/sizes.csv")
    assert {row["Size (px)"] for row in rows} == {"16", "24", "32"}
    assert all(float(row["ms for an image"]) > 0 for row in rows)
    losses = sorted(float(row["Test: Log loss"]) for row in rows)
    candidate_scores = completed_run.summary["test"]["by_candidate"]
    assert losses == sorted(scores["log_loss"] for scores in candidate_scores)


def test_ensemble_table_has_row_per_method(completed_run):
    rows = read_csv(completed_run.folder / "tables/ensembles.csv")
    accuracies = {
        row["Method"].removesuffix(" (selected)"): float(row["Test: Accuracy"]) for row in rows
    }
    scores_by_method = completed_run.summary["test"]["by_method"]
    assert accuracies == {method: scores["accuracy"] for method, scores in scores_by_method.items()}
    assert accuracies.keys() > METHODS.keys()


@pytest.mark.parametrize(("test_upper_bound", "is_note_expected"), [(0.8, True), (0.92, False)])
def test_notes_report_gap_between_validation_and_test_accuracy(
    completed_run, test_upper_bound, is_note_expected
):
    summary = completed_run.summary | {
        "val": completed_run.summary["val"] | {"accuracy_ci": [0.9, 0.99]},
        "test": completed_run.summary["test"] | {"accuracy_ci": [0.6, test_upper_bound]},
    }
    notes = ClassificationPresenter().list_notes(summary)
    assert ("another source" in " ".join(notes)) == is_note_expected
