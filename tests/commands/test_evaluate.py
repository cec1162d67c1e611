import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image
from scan_files import encode_dicom, write_file
from support import create_textured_head, invoke_cli, read_csv, run_quick_search, write_csv

import bubblenet
from bubblenet.data.identity.patients import compute_id_digest
from bubblenet.data.imaging import scans
from bubblenet.data.manifest import Sample
from bubblenet.experiment.training_patients import match_patients

PATIENT_COUNT = 40
LESION_RADIUS_PX = 34
NO_FIGURES = {"report.figures": False}


def get_label(seed):
    return "glioma" if seed % 2 else "normal"


def create_mask(seed):
    """Return a mask with a lesion at the upper left if `seed` is odd, or else an empty mask."""
    mask = np.zeros((256, 256), np.uint8)
    return cv2.circle(mask, (95, 80), LESION_RADIUS_PX, 255 * (seed % 2), -1)


def create_scan(seed):
    return np.maximum(create_textured_head(seed), create_mask(seed))


def write_cohort(directory, patient_ids):
    """Write one scan per patient, none of which is in the training data."""
    rows = []
    for index, patient_id in enumerate(patient_ids):
        Image.fromarray(create_scan(200 + index)).save(directory / f"{index}.png")
        rows.append({"path": f"{index}.png", "label": get_label(index), "MRN": patient_id})
    return write_csv(directory / "cohort.csv", rows)


def write_dicom_dataset(directory, seeds):
    """Write one scan per seed. Patient IDs and study UIDs count from 0 in every data set."""
    rows = []
    for index, seed in enumerate(seeds):
        fields = {"PatientID": f"MRN{index}", "StudyInstanceUID": f"1.2.840.99.{index}"}
        path = write_file(directory / f"{seed}.dcm", encode_dicom(create_scan(seed), **fields))
        rows.append({"path": path, "label": "ab"[index % 2]})
    return write_csv(directory.with_suffix(".csv"), rows)


def evaluate_patients(model, table, settings=()):
    """Evaluate `model` on `table`, and return the IDs of the scored patients."""
    output_directory = table.with_name("out")
    shutil.rmtree(output_directory, ignore_errors=True)
    settings = NO_FIGURES | dict(settings)
    bubblenet.evaluate(model, table, out=output_directory, settings=settings, quiet=True)
    rows = read_csv(output_directory / "cohort.csv")
    return {row["group"] for row in rows if row["split"] == "test"}


def create_table_identifier(patient_number):
    return f"table:{compute_id_digest(str(patient_number))}"


@pytest.fixture(scope="module")
def lesion_run(tmp_path_factory):
    """A run that has learned to detect the lesion of `create_scan`."""
    root = tmp_path_factory.mktemp("lesions")
    rows = []
    for seed in range(PATIENT_COUNT):
        row = {
            "path": f"scan{seed}.png",
            "label": get_label(seed),
            "patient": f"Smith{seed}",
            "Mask": f"mask{seed}.png",
        }
        Image.fromarray(create_scan(seed)).save(root / row["path"])
        Image.fromarray(create_mask(seed)).save(root / row["Mask"])
        rows.append(row)
    settings = {"stages.sizes": [32], "stages.epochs": 40, "augment.strength": 0, "split.test": 0.3}
    return run_quick_search(root / "run", write_csv(root / "labels.csv", rows), settings, trials=1)


def test_grad_cam_localises_lesion_above_chance(lesion_run):
    pointing = lesion_run.summary["test"]["grad_cam"]["pointing"]
    assert pointing["images"] == 6
    assert pointing["chance"] == pytest.approx(np.pi * LESION_RADIUS_PX**2 / (192 * 230), rel=0.1)
    assert pointing["share"] > 0.8


def test_shareable_outputs_omit_patient_ids_and_file_names(lesion_run):
    paths = [
        *lesion_run.model.iterdir(),
        *lesion_run.folder.glob("tables/*"),
        lesion_run.folder / "report.html",
        lesion_run.folder / "summary.json",
    ]
    for path in paths:
        assert b"Smith" not in path.read_bytes()
        assert b".png" not in path.read_bytes()


def test_evaluate_excludes_transformed_duplicates_of_training_images(lesion_run, tmp_path):
    splits = {row["group"]: row["split"] for row in read_csv(lesion_run.folder / "split.csv")}
    training_seeds = [seed for seed in range(PATIENT_COUNT) if splits[f"Smith{seed}"] != "test"]
    transforms = [
        lambda image: image,
        lambda image: cv2.resize(image, (400, 400), interpolation=cv2.INTER_CUBIC),
        lambda image: np.rot90(image[::-1]),
        lambda image: np.pad((0.8 * image).astype(np.uint8), 30),
    ]
    cohort_directory = tmp_path / "cohort"
    for index, seed in enumerate([*training_seeds[:8], *range(100, 112)]):
        label = "other" if seed > 109 else ["Healthy", "glioma_tumor"][seed % 2]
        (cohort_directory / label).mkdir(parents=True, exist_ok=True)
        image = transforms[index % len(transforms)](create_scan(seed))
        Image.fromarray(image).save(cohort_directory / label / f"{seed}.jpg", quality=85)
    output_directory = tmp_path / "out"
    options = ["--out", output_directory, "--map", "Healthy=normal", "--against", lesion_run.folder]

    result = invoke_cli("evaluate", lesion_run.model, cohort_directory, *options)

    assert result.exit_code == 0, result.output
    assert "has seen 8 of 20" in result.output
    assert "no class 'other'" in result.output
    predictions = read_csv(output_directory / "test_predictions.csv")
    assert sorted(int(Path(row["path"]).stem) for row in predictions) == list(range(100, 110))
    scores = json.loads((output_directory / "summary.json").read_text())["test"]
    assert scores["accuracy"] > 0.8
    assert scores["against_other"]["accuracy"]["p"] == 1


def test_evaluate_on_training_table_scores_test_split_and_counts_opening(
    completed_run, phantom_table, tmp_path
):
    run_directory = shutil.copytree(completed_run.folder, tmp_path / "run")
    output_directory = tmp_path / "out"
    result = bubblenet.evaluate(
        run_directory, phantom_table, out=output_directory, settings=NO_FIGURES, quiet=True
    )
    assert json.loads((run_directory / "summary.json").read_text())["test_opened"] == 2
    for metric in ("cases", "accuracy", "log_loss", "accuracy_ci"):
        expected = completed_run.summary["test"][metric]
        assert result.summary["test"][metric] == pytest.approx(expected, rel=1e-4)
    with pytest.raises(bubblenet.InputError, match="contains another evaluation"):
        bubblenet.evaluate(completed_run.model, phantom_table, out=output_directory)


def test_evaluate_decodes_each_image_once(lesion_run, tmp_path, monkeypatch):
    paths = []
    rows = []
    for seed in range(100, 112):
        path = tmp_path / f"{seed}.png"
        Image.fromarray(create_scan(seed)).save(path)
        paths.append(path)
        rows.append({"path": path.name, "label": get_label(seed)})
    table = write_csv(tmp_path / "cohort.csv", rows)
    expected = bubblenet.load(lesion_run.model).predict(paths).probabilities[:, 1]
    decoded_paths = []
    read_scans = scans.read_scans

    def record_and_read_scans(path, decoding):
        decoded_paths.append(path)
        return read_scans(path, decoding)

    monkeypatch.setattr(scans, "read_scans", record_and_read_scans)
    options = {"settings": NO_FIGURES, "against": lesion_run.folder, "quiet": True}
    for cache_state in ("cold", "warm"):
        decoded_paths.clear()
        result = bubblenet.evaluate(lesion_run.model, table, out=tmp_path / cache_state, **options)
        assert sorted(decoded_paths) == paths
        assert result.summary["test"]["grad_cam"]["examples"]
        predictions = read_csv(result.folder / "test_predictions.csv")
        assert [float(row["p_normal"]) for row in predictions] == pytest.approx(expected, abs=1e-7)


def test_evaluate_rejects_cohort_with_unknown_classes(lesion_run, phantom_table, tmp_path):
    result = invoke_cli("evaluate", lesion_run.model, phantom_table, "--out", tmp_path)
    assert result.exit_code == 2
    assert "--map FROM=TO" in result.stderr


@pytest.mark.parametrize("has_identifiers_file", [True, False])
def test_evaluate_excludes_other_scans_of_training_patients(
    lesion_run, tmp_path, has_identifiers_file
):
    run_directory = shutil.copytree(lesion_run.folder, tmp_path / "run")
    if not has_identifiers_file:
        (run_directory / "identifiers.json").unlink()
    split_rows = read_csv(run_directory / "split.csv")
    training_ids = {row["group"].upper() for row in split_rows if row["split"] != "test"}
    patient_ids = [f"SMITH{number}" for number in range(30, 46)]
    table = write_cohort(tmp_path, patient_ids)
    expected_ids = set(patient_ids) - training_ids
    assert expected_ids != set(patient_ids)
    assert evaluate_patients(run_directory / "model", table) == expected_ids
    unrelated_ids = {"data.same_patient_ids": False}
    assert evaluate_patients(run_directory, table, unrelated_ids) == set(patient_ids)


@pytest.mark.parametrize(
    ("cohort_ids", "same_patient_ids", "has_training_image", "expected_count"),
    [
        (range(1, 11), None, False, 0),
        (range(1, 11), True, False, 10),
        (range(1, 11), None, True, 10),
        (range(15, 25), None, False, 5),
    ],
)
def test_match_patients_treats_sequential_ids_as_unrelated_by_default(
    cohort_ids, same_patient_ids, has_training_image, expected_count
):
    training_identifiers = [create_table_identifier(number) for number in range(20)]
    samples = [
        Sample(Path(), "a", identifiers=(create_table_identifier(number),)) for number in cohort_ids
    ]
    is_training_image = [has_training_image] + [False] * (len(samples) - 1)
    matches, _ = match_patients(samples, training_identifiers, same_patient_ids, is_training_image)
    assert sum(matches) == expected_count


def test_bundle_matches_training_studies_without_storing_patient_ids(tmp_path):
    training_table = write_dicom_dataset(tmp_path / "train", range(12))
    run = run_quick_search(tmp_path / "run", training_table, {"stages.sizes": [16]}, trials=1)
    model_directory = shutil.copytree(run.model, tmp_path / "shared/model")
    bundle_bytes = b"".join(path.read_bytes() for path in model_directory.iterdir())
    identifiers = json.loads((run.folder / "identifiers.json").read_bytes())
    patient_digests = [
        identifier.removeprefix("dicom:").encode()
        for identifier in identifiers
        if identifier.startswith("dicom:")
    ]
    assert patient_digests
    assert not any(digest in bundle_bytes for digest in patient_digests)
    cohort_table = write_dicom_dataset(tmp_path / "cohort", range(100, 116))
    scored_ids = evaluate_patients(model_directory, cohort_table)
    assert len(scored_ids) == 4 + run.summary["data"]["test"]["groups"]
