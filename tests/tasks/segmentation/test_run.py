import shutil
from collections import Counter

import nibabel
import numpy as np
import pytest
from support import invoke_cli, read_csv
from volume_files import write_case

import bubblenet
from bubblenet.errors import InputError
from bubblenet.tasks.segmentation.metrics import compute_dice

SMALL_SETTINGS = {
    "volume.width": 4,
    "volume.patch": 32,
    "stages.sizes": [40, 60],
    "stages.epochs": [0.5, 1],
    "train.lr": 0.03,
    "train.precision": "float32",
    "cluster.ray": False,
    "cluster.cpus": 1,
}


@pytest.fixture(scope="module")
def segmentation_run(cases_directory, tmp_path_factory):
    out = tmp_path_factory.mktemp("segmentation") / "run"
    return bubblenet.run(
        "unet3d", data=cases_directory, out=out, trials=1, settings=SMALL_SETTINGS, quiet=True
    )


def test_run_learns_to_segment_whole_tumour(segmentation_run):
    scores = segmentation_run.summary["test"]
    assert scores["dice"]["whole"] > 0.8
    assert scores["hausdorff95"]["whole"] < 10


def test_run_assigns_every_case_to_a_split(segmentation_run):
    split_sizes = Counter(row["split"] for row in read_csv(segmentation_run.folder / "split.csv"))
    assert split_sizes == {"train": 7, "val": 2, "test": 1}


def test_run_trains_one_stage_per_size(segmentation_run):
    rows = read_csv(segmentation_run.folder / "trials.csv")
    assert [row["size"] for row in rows] == ["40", "60"]


def test_run_writes_scores_of_each_test_case(segmentation_run):
    (row,) = read_csv(segmentation_run.folder / "tables/cases.csv")
    assert float(row["Dice: whole"]) == segmentation_run.summary["test"]["dice"]["whole"]


def test_report_shows_overlay_plots_and_voxel_size(segmentation_run):
    assert invoke_cli("report", segmentation_run.folder).exit_code == 0
    page = (segmentation_run.folder / "report.html").read_text(encoding="utf-8")
    assert page.count("image/jpeg") == 1
    assert page.count("svg+xml") == 2
    assert "4 mm" in page


def test_predict_aligns_mask_with_flipped_anisotropic_case(segmentation_run, tmp_path):
    axes = np.diag([-2.0, 1.5, -6])[:, [1, 2, 0]]
    voxel_ml = 0.018
    case_directory = write_case(tmp_path / "in", "=new", 77, axes, year=2023)
    target_path = (case_directory / "=new-seg.nii.gz").rename(tmp_path / "target.nii.gz")
    result = invoke_cli(
        "predict", segmentation_run.model, tmp_path / "in", "--out", tmp_path / "out"
    )
    assert result.exit_code == 0

    target_image = nibabel.load(target_path)
    predicted_image = nibabel.load(tmp_path / "out/=new.nii.gz")
    assert (predicted_image.affine == target_image.affine).all()
    assert set(np.unique(predicted_image.get_fdata())) <= {0, 1, 2, 3}
    target = target_image.get_fdata() > 0
    prediction = predicted_image.get_fdata() > 0
    assert compute_dice(target, prediction) > 0.8
    assert all(compute_dice(target, np.flip(prediction, axis)) < 0.5 for axis in range(3))

    (row,) = read_csv(tmp_path / "out/volumes.csv")
    assert row["case"] == "'=new"
    assert float(row["whole_ml"]) == pytest.approx(prediction.sum() * voxel_ml, abs=1e-3)


def test_predict_preserves_earlier_rows_and_unrelated_masks(
    segmentation_run, cases_directory, tmp_path
):
    model = bubblenet.load(segmentation_run.model)
    for name in ("case01", "case02", "case01"):
        model.predict(cases_directory / name, out=tmp_path)
    assert [row["case"] for row in read_csv(tmp_path / "volumes.csv")] == ["case01", "case02"]

    (tmp_path / "case03.nii.gz").write_text("a user's mask")
    with pytest.raises(InputError, match="is not an earlier prediction"):
        model.predict(cases_directory, out=tmp_path)
    same_name_case = write_case(tmp_path / "other", "case01", 50)
    with pytest.raises(InputError, match="is not an earlier prediction"):
        model.predict(same_name_case, out=tmp_path)


def test_evaluate_excludes_training_cases_and_records_test_opening(
    segmentation_run, cases_directory, tmp_path
):
    run_directory = shutil.copytree(segmentation_run.folder, tmp_path / "run")
    result = bubblenet.evaluate(run_directory, cases_directory, out=tmp_path / "out", quiet=True)
    expected_dice = segmentation_run.summary["test"]["dice"]
    assert result.summary["test"]["dice"] == pytest.approx(expected_dice, abs=0.01)
    assert "opened 2 times" in (run_directory / "report.html").read_text(encoding="utf-8")


def test_run_on_ray_reuses_split_file(segmentation_run, tmp_path):
    settings = SMALL_SETTINGS | {
        "cluster.ray": True,
        "cluster.workers": 1,
        "stages.epochs": 0.05,
        "report.figures": False,
    }
    split_path = segmentation_run.folder / "split.csv"
    result = bubblenet.run(
        "unet3d", data=split_path, out=tmp_path, trials=2, settings=settings, quiet=True
    )
    assert read_csv(tmp_path / "split.csv") == read_csv(split_path)
    assert result.summary["search"]["candidates"] == 2
    assert result.summary["search"]["failed"] == 0


@pytest.mark.parametrize("setting", ["model.backbone=resnet18", "objective=auc", "split.by=slice"])
def test_run_rejects_classification_setting(setting, cases_directory, tmp_path):
    result = invoke_cli(
        "run", "unet3d", "--data", cases_directory, "--out", tmp_path, "--set", setting
    )
    assert result.exit_code == 2
    assert "task: segment" in result.output
