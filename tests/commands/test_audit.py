import itertools
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
from support import create_textured_head, read_absolute_rows, read_csv, run_quick_search, write_csv

import bubblenet
from bubblenet import InputError

FIGSHARE_TABLE = os.environ.get("BUBBLENET_FIGSHARE")


def write_image(path, image):
    path.parent.mkdir(parents=True, exist_ok=True)
    cv2.imencode(path.suffix, np.ascontiguousarray(image))[1].tofile(path)
    return path


def get_file_names(rows):
    return {Path(row["path"]).name for row in rows}


def read_split_assignments(path):
    return [(row["path"], row["label"], row["split"]) for row in read_csv(path)]


@pytest.fixture(scope="module")
def faulty_dataset(tmp_path_factory):
    """Split directories with an exact and a near duplicate, a label conflict and a corrupt file."""
    root = tmp_path_factory.mktemp("faulty")
    for seed in range(28):
        split = "Training" if seed < 22 else "Testing"
        label = ("<script>", "=1+1")[seed % 2]
        write_image(root / split / label / f"{seed}.png", create_textured_head(seed))
    write_image(root / "Testing/<script>/exact.bmp", create_textured_head(0))
    write_image(root / "Testing/<script>/near.jpg", np.fliplr(create_textured_head(2))[20:-10])
    write_image(root / "Training/<script>/mislabelled.jpg", create_textured_head(1))
    png_bytes = (root / "Training/<script>/4.png").read_bytes()
    (root / "Training/<script>/truncated.png").write_bytes(png_bytes[:900])
    return root


@pytest.fixture(scope="module")
def audit_result(faulty_dataset, tmp_path_factory):
    return bubblenet.audit(faulty_dataset, out=tmp_path_factory.mktemp("audit"), quiet=True)


def test_audit_file_matches_returned_findings(audit_result):
    assert json.loads((audit_result.folder / "audit.json").read_bytes()) == audit_result.findings


def test_audit_detects_unreadable_file(audit_result):
    assert get_file_names(audit_result.findings["unreadable"]) == {"truncated.png"}


def test_audit_detects_test_images_duplicated_in_training_split(audit_result):
    duplicates = audit_result.findings["given_split"]["test"]["twins"]
    assert get_file_names(duplicates) == {"exact.bmp", "near.jpg"}


def test_audit_classifies_duplicate_pairs(audit_result):
    pairs = [
        (pair["kind"], pair["labels_differ"], *sorted(get_file_names(pair["images"])))
        for pair in audit_result.findings["copies"]
    ]
    assert sorted(pairs) == [
        ("exact", False, "0.png", "exact.bmp"),
        ("near", False, "2.png", "near.jpg"),
        ("near", True, "1.png", "mislabelled.jpg"),
    ]


def test_audit_computes_imbalance_as_ratio_of_class_sizes(audit_result):
    sizes = [counts["images"] for counts in audit_result.findings["classes"].values()]
    assert audit_result.findings["imbalance"] == round(max(sizes) / min(sizes), 2) > 1


def test_audit_measures_each_preprocessing_step(faulty_dataset, tmp_path):
    settings = {"preprocess": {"clahe": True, "bilateral": True}}
    findings = bubblenet.audit(faulty_dataset, out=tmp_path, settings=settings, quiet=True).findings
    step_names = [step["step"] for step in findings["preprocessing"]]
    assert step_names == ["original", "crop to outline", "CLAHE", "bilateral filter"]
    assert 0 < findings["preprocessing"][-1]["ssim"] < 1


def test_audit_keeps_input_test_split(audit_result):
    rows = read_csv(audit_result.split)
    assert all((row["split"] == "test") == ("Testing" in row["path"]) for row in rows)


def test_audit_excludes_faulty_training_images_with_reason(audit_result):
    excluded_rows = [row for row in read_csv(audit_result.split) if row["split"] == "excluded"]
    expected_names = {"0.png", "2.png", "1.png", "mislabelled.jpg", "truncated.png"}
    assert get_file_names(excluded_rows) == expected_names
    assert all(row["reason"] for row in excluded_rows)


def test_audit_page_shows_duplicate_pairs(audit_result):
    assert audit_result.report.read_text(encoding="utf-8").count('class="pair"') == 3


def test_audit_page_escapes_class_names(audit_result):
    page = audit_result.report.read_text(encoding="utf-8")
    assert "<script" not in page
    assert "&lt;script&gt;" in page


def test_audit_page_omits_external_links_and_absolute_paths(audit_result, faulty_dataset):
    page = audit_result.report.read_text(encoding="utf-8")
    assert "http" not in page.split("<body>")[0]
    assert str(faulty_dataset) not in page


def test_run_writes_same_audit_as_audit_command(faulty_dataset, audit_result, tmp_path):
    result = run_quick_search(tmp_path, faulty_dataset, trials=1)
    assert (tmp_path / "split.csv").read_bytes() == audit_result.split.read_bytes()
    assert json.loads((tmp_path / "audit.json").read_bytes()) == audit_result.findings
    assert not result.summary["data"]["patients_known"]
    assert "Patients are unknown" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_audit_rejects_run_directory_as_output(faulty_dataset, completed_run, tmp_path):
    run_directory = shutil.copytree(completed_run.folder, tmp_path / "run")
    with pytest.raises(InputError, match="holds a run"):
        bubblenet.audit(faulty_dataset, out=run_directory)


def test_audit_of_split_file_reproduces_split(audit_result, tmp_path):
    result = bubblenet.audit(audit_result.split, out=tmp_path, quiet=True)
    assert read_split_assignments(result.split) == read_split_assignments(audit_result.split)
    assert not result.findings["split"]["patients_known"]


def test_audit_rejects_output_that_overwrites_input(audit_result, tmp_path):
    split_path = shutil.copy(audit_result.split, tmp_path)
    with pytest.raises(InputError, match="would replace"):
        bubblenet.audit(split_path, out=tmp_path)


def test_cached_audit_skips_decoding_and_heavy_imports(faulty_dataset, audit_result, tmp_path):
    script = (
        "import sys, cv2, bubblenet; cv2.imdecode = None;"
        "bubblenet.audit(sys.argv[1], out=sys.argv[2]);"
        "assert not {'torch', 'ray', 'scipy', 'skimage', 'matplotlib'} & sys.modules.keys()"
    )
    command = [sys.executable, "-c", script, faulty_dataset, tmp_path]
    stdout = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert "test images with a duplicate in the training or validation split: 2 of 8." in stdout
    assert (tmp_path / "audit.html").read_bytes() == audit_result.report.read_bytes()


def test_audit_writes_findings_but_no_split_for_unreadable_dataset(faulty_dataset, tmp_path):
    dataset = shutil.copytree(faulty_dataset, tmp_path / "data")
    output_directory = tmp_path / "out"
    bubblenet.audit(dataset, out=output_directory, quiet=True)
    for path in dataset.glob("Training/*/1*.png"):
        path.write_bytes(b"")
    with pytest.raises(InputError, match="12 of 32 images cannot be read"):
        bubblenet.audit(dataset, out=output_directory, quiet=True)
    assert len(json.loads((output_directory / "audit.json").read_bytes())["unreadable"]) == 12
    assert not (output_directory / "split.csv").exists()


def test_audit_merges_patients_by_duplicates_except_blank_and_title_images(phantom_table, tmp_path):
    rows = [row | {"site": "A"} for row in read_absolute_rows(phantom_table)]
    original = rows[0]
    blank_path = write_image(tmp_path / "blank.png", np.zeros((32, 32), np.uint8))
    duplicate_path = write_image(tmp_path / "copy.jpg", np.rot90(cv2.imread(original["path"])))
    title_image = cv2.circle(np.zeros((64, 64), np.uint8), (9, 9), 4, 255, -1)
    title_path = write_image(tmp_path / "title.png", title_image)
    patient_rows = {row["patient"]: row for row in rows}.values()
    rows += [row | {"path": path} for path in (title_path, blank_path) for row in patient_rows]
    rows.append(original | {"path": duplicate_path, "patient": "stranger"})

    table = write_csv(tmp_path / "labels.csv", rows)
    result = bubblenet.audit(table, out=tmp_path / "out", quiet=True)

    rows_by_path = {Path(row["path"]): row for row in read_csv(result.split)}
    assert rows_by_path[duplicate_path]["group"] == original["patient"]
    assert rows_by_path[duplicate_path]["site"] == "A"
    assert len({row["group"] for row in rows_by_path.values()}) == 18
    assert sum(pair["patients_differ"] for pair in result.findings["copies"]) == 1


def test_audit_reports_flipped_duplicate_and_untested_class_in_patient_directories(
    tmp_path, capsys
):
    rng = np.random.default_rng(0)
    for label, patient, index in itertools.product("ab", range(3), range(2)):
        image = rng.integers(0, 255, (28, 28), np.uint8)
        write_image(tmp_path / f"data/train/{label}/patient_{patient}/{index}.png", image)
    non_utf8_name = os.fsdecode(b"caf\xe9.png")
    write_image(tmp_path / "data/test/b/patient_9" / non_utf8_name, np.fliplr(image))
    findings = bubblenet.audit(tmp_path / "data", out=tmp_path / "out").findings
    assert findings["patients"] == 4
    assert len(findings["given_split"]["test"]["twins"]) == 1
    assert "No test image has the class a" in capsys.readouterr().out


def test_run_with_gan_balancing_writes_samples(phantom_table, tmp_path):
    settings = {"train.balance": "gan", "gan.steps": 3, "gan.size": 16}
    result = run_quick_search(tmp_path, phantom_table, settings, trials=1)
    assert result.summary["search"]["failed"] == 0
    assert cv2.imread(str(tmp_path / "gan_samples.png")).std() > 0


def test_run_labels_leaky_split_in_all_outputs(phantom_table, tmp_path, capsys):
    result = run_quick_search(tmp_path, phantom_table, {"split.by": "slice"}, trials=1, quiet=False)
    score_lines = [line for line in capsys.readouterr().out.splitlines() if "accuracy" in line]
    assert len(score_lines) > 1
    assert all("leaky" in line for line in score_lines)
    assert result.summary["test"]["leaky"]
    assert result.summary["val"]["leaky"]
    assert "Scores on the test set (leaky" in (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "LEAKY" in (tmp_path / "audit.html").read_text(encoding="utf-8")
    for path in (tmp_path / "trials.csv", *tmp_path.glob("tables/*.csv")):
        assert {row["split"] for row in read_csv(path)} == {"leaky"}


@pytest.mark.skipif(FIGSHARE_TABLE is None, reason="BUBBLENET_FIGSHARE is not set")
def test_audit_detects_known_faults_of_sartaj_dataset(tmp_path):
    dataset = Path(FIGSHARE_TABLE).parents[1] / "sartaj"
    findings = bubblenet.audit(dataset, out=tmp_path, quiet=True).findings
    assert 259 <= len(findings["given_split"]["test"]["twins"]) < 300
    conflicting_images = [
        image for pair in findings["copies"] if pair["labels_differ"] for image in pair["images"]
    ]
    assert len({image["path"] for image in conflicting_images if "glioma" in image["label"]}) >= 2
    assert findings["split"]["shortcuts"][0]["feature"] == "image size"
