import json
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
from PIL import Image
from scan_files import (
    RAMP,
    RAMP_12_BIT,
    encode_dicom,
    encode_image,
    encode_matlab,
    encode_nifti,
    write_file,
)
from support import read_csv

import bubblenet
from bubblenet.config.sections.preprocess import Preprocess
from bubblenet.config.sections.training import Model
from bubblenet.data.audit.overlap import TrainingFingerprints
from bubblenet.data.cache.spool import ImageSpool
from bubblenet.data.formats import read_scans
from bubblenet.data.imaging.decode_settings import Decoding
from bubblenet.data.manifest import ImageSource
from bubblenet.ensembles.bundle import BundleMetadata, write_bundle
from bubblenet.ensembles.combiner import CombinationRule, Combiner
from bubblenet.ensembles.members import FineTunedMember
from bubblenet.train import checkpoints
from bubblenet.train.models.classifier import Classifier

MEMBER = FineTunedMember(
    trial=0, stage=0, size=32, preprocess=Preprocess(), model=Model(backbone="support:tiny")
)


@pytest.fixture
def bundle_copy(completed_run, tmp_path):
    return Path(shutil.copytree(completed_run.model, tmp_path / "moved"))


@pytest.fixture
def scan_path(phantom_table):
    return next(phantom_table.parent.glob("ring/*.png"))


def create_untrained_bundle(directory, members):
    rule = CombinationRule.from_weights("mean", np.ones(len(members)))
    metadata = BundleMetadata(classes=["a", "b"], members=members, combiner=Combiner(rules=[rule]))
    weights = checkpoints.serialize_checkpoint(Classifier(MEMBER.model, 2, MEMBER.size))
    write_bundle(directory, metadata, {MEMBER.file_name: weights}, TrainingFingerprints())
    return bubblenet.load(directory)


def test_predict_reproduces_test_predictions_of_run(completed_run, bundle_copy):
    expected_rows = read_csv(completed_run.folder / "test_predictions.csv")
    predictions = bubblenet.load(bundle_copy).predict([row["path"] for row in expected_rows])
    assert predictions.labels == [row["label"] for row in expected_rows]
    expected_probabilities = [
        [float(row[f"p_{name}"]) for name in predictions.classes] for row in expected_rows
    ]
    np.testing.assert_allclose(predictions.probabilities, expected_probabilities, atol=1e-6)
    labels = {row["path"]: row["label"] for row in read_csv(completed_run.folder / "split.csv")}
    is_correct = [labels[row["path"]] == row["label"] for row in expected_rows]
    assert np.mean(is_correct) == pytest.approx(completed_run.summary["test"]["accuracy"])


def test_predict_does_not_import_ray(bundle_copy, scan_path):
    code = "import sys, bubblenet; bubblenet.load(sys.argv[1]).predict(sys.argv[2]); "
    code += "print('ray' in sys.modules)"
    command = [sys.executable, "-c", code, bundle_copy, scan_path]
    tests_directory = Path(__file__).parents[1]
    assert subprocess.check_output(command, cwd=tests_directory, text=True).strip() == "False"


def test_bundle_contains_only_json_and_safetensors(completed_run):
    assert {path.suffix for path in completed_run.model.iterdir()} == {".json", ".safetensors"}


def test_bundle_json_contains_no_path_or_patient_id(completed_run):
    json_text = "".join(path.read_text() for path in completed_run.model.glob("*.json"))
    assert "/" not in json_text
    assert "phantom" not in json_text


def test_predict_scores_file_independently_of_batch(bundle_copy, scan_path, tmp_path):
    directory = tmp_path / "new" / "nested"
    directory.mkdir(parents=True)
    shutil.copy(scan_path, directory / "a.png")
    Image.new("RGB", (50, 30), (200, 50, 10)).save(directory / "b.jpg")
    (directory / "c.png").write_text("not an image")
    bundle = bubblenet.load(bundle_copy)
    predictions = bundle.predict(directory.parent)
    assert [path.name for path in predictions.paths] == ["a.png", "b.jpg"]
    assert list(predictions.unreadable) == [directory / "c.png"]
    expected = bundle.predict(scan_path).probabilities[0]
    np.testing.assert_allclose(predictions.probabilities[0], expected, atol=1e-6)


@pytest.mark.parametrize(
    ("pattern", "content", "message"),
    [
        ("bundle.json", None, "is not a model"),
        ("bundle.json", "{", "is corrupt"),
        ("bundle.json", '{"format": 99}', "newer bubblenet"),
        ("*.safetensors", "truncated", "missing, corrupt"),
        ("*.safetensors", None, "missing, corrupt"),
    ],
)
def test_bundle_rejects_missing_or_corrupt_file(bundle_copy, scan_path, pattern, content, message):
    path = next(bundle_copy.glob(pattern))
    if content is None:
        path.unlink()
    else:
        path.write_text(content)
    with pytest.raises(bubblenet.InputError, match=message):
        bubblenet.load(bundle_copy).predict(scan_path)


@pytest.fixture(scope="module")
def onnx_export(completed_run, tmp_path_factory):
    """An exported ensemble that has a rule of each kind."""
    directory = tmp_path_factory.mktemp("onnx")
    settings = {"ensemble.method": "average+voting+stacking", "ensemble.max_members": 3}
    run_directory = shutil.copytree(completed_run.folder, directory / "run")
    refit = bubblenet.ensemble(run_directory, out=directory / "all", settings=settings, quiet=True)
    path = directory / "model.onnx"
    difference = bubblenet.export(refit.model, out=path)
    return SimpleNamespace(bundle=bubblenet.load(refit.model), path=path, difference=difference)


def test_onnx_export_matches_torch_on_image_files(onnx_export, phantom_table):
    assert onnx_export.difference < 1e-4
    bundle = onnx_export.bundle
    paths = sorted(phantom_table.parent.glob("*/*.png"))[::15]
    images = [bundle.prepare(np.asarray(Image.open(path))) for path in paths]
    inputs = {
        f"images_{index}": np.stack([image[view] for image in images]).repeat(3, axis=3)
        for index, view in enumerate(bundle.views)
    }
    (actual,) = onnxruntime.InferenceSession(onnx_export.path).run(None, inputs)
    np.testing.assert_allclose(actual, bundle.predict(paths).probabilities, atol=1e-4)


def test_onnx_export_stores_classes_in_metadata(onnx_export):
    metadata = onnxruntime.InferenceSession(onnx_export.path).get_modelmeta().custom_metadata_map
    assert json.loads(metadata["classes"]) == onnx_export.bundle.classes


def test_onnx_export_contains_no_local_paths(onnx_export):
    content = onnx_export.path.read_bytes()
    site_packages = Path(np.__file__).parents[1]
    for directory in (site_packages, Path(bubblenet.__file__).parent, onnx_export.path.parent):
        assert bytes(directory) not in content


def test_predict_scores_image_identically_in_every_format(tmp_path):
    bundle = create_untrained_bundle(tmp_path / "model", [MEMBER])
    directory = tmp_path / "scans"
    csv_path = tmp_path / "predictions.csv"
    write_file(directory / "1.2.3", encode_dicom())
    write_file(directory / "a.mat", encode_matlab())
    write_file(directory / "a.png", encode_image(RAMP))
    bundle.predict(directory).to_csv(csv_path)
    assert list(read_csv(csv_path)[0]) == ["path", "label", "p_a", "p_b", "warning"]

    volume = np.zeros((64, 32, 3), np.uint16)
    volume[..., 1] = RAMP_12_BIT[::-1, ::-1].T
    for name, content in {"v": volume, "v_seg": volume, "w": volume * 0}.items():
        write_file(directory / f"{name}.nii.gz", encode_nifti(content))
    predictions = bundle.predict(directory)
    assert predictions.unreadable == {directory / "w.nii.gz": "its slices are blank"}
    np.testing.assert_allclose(np.ptp(predictions.probabilities, axis=0), 0, atol=1e-6)
    predictions.to_csv(csv_path)
    rows = read_csv(csv_path)
    assert list(rows[0])[-2] == "slice"
    assert [row["slice"] for row in rows] == ["", "", "", "1"]


def test_member_without_preprocess_version_loads_as_version_1():
    stored = MEMBER.model_dump(mode="json")
    assert FineTunedMember.model_validate(stored).decoding == Decoding(version=2)
    del stored["preprocess"]["version"], stored["preprocess"]["intensity_window"]
    assert FineTunedMember.model_validate_json(json.dumps(stored)).decoding == Decoding(version=1)


def test_bundle_decodes_with_preprocess_version_of_each_member(tmp_path):
    members = [MEMBER, MEMBER.model_copy(update={"preprocess": Preprocess(version=1)})]
    bundle = create_untrained_bundle(tmp_path / "model", members)
    path = write_file(tmp_path / "IM1", encode_dicom(RAMP // 2, BitsStored=7, HighBit=6))
    source = ImageSource(path)
    images = {
        member.view: bundle.prepare(read_scans(path, member.decoding)[0].pixels)[member.view]
        for member in members
    }
    assert [int(image.max()) // 128 for image in images.values()] == [1, 0]
    expected = bundle.predict_prepared(iter([images]), lambda completed_count: None)
    np.testing.assert_array_equal(bundle.predict(path).probabilities, expected)
    with (tmp_path / "spool").open("w+b") as file:
        spool = ImageSpool(file, bundle.views)
        spool.decode_missing([source], threads=1)
        np.testing.assert_equal(spool.read_views(source), images)


def test_predict_reports_completed_rows_after_each_chunk(bundle_copy, phantom_table, monkeypatch):
    monkeypatch.setattr("bubblenet.ensembles.bundle.DECODE_CHUNK_SIZE", 2)
    paths = sorted(phantom_table.parent.glob("ring/*.png"))[:5]
    partial_results = []
    bubblenet.load(bundle_copy).predict(paths, on_partial=partial_results.append)
    assert [result.paths for result in partial_results] == [paths[:2], paths[:4], paths]


def test_predict_attaches_blank_image_warning_to_its_row(bundle_copy, scan_path, tmp_path):
    corrupt_path = write_file(tmp_path / "corrupt.png", b"not an image")
    blank_path = write_file(tmp_path / "blank.png", encode_image(0 * RAMP))
    predictions = bubblenet.load(bundle_copy).predict([corrupt_path, scan_path, blank_path])
    assert predictions.warnings[1:] == ["blank image"]
