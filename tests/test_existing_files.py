"""Commands preserve the user's files when they are repeated, interrupted or out of disk space."""

import errno
import shutil
import tarfile
import zipfile
from pathlib import Path

import pytest
from support import invoke_cli, read_csv, run_quick_search
from volume_files import write_cases

import bubblenet
from bubblenet.commands import submit
from bubblenet.ensembles import bundle
from bubblenet.ensembles.bundle_files import write_bundle_files
from bubblenet.files import write_bytes
from bubblenet.ownership import RECORD_FILE_NAME
from bubblenet.search import Float, Space
from bubblenet.tasks.classification import export
from bubblenet.tasks.segmentation import segmenter
from bubblenet.tasks.segmentation.settings import Volume
from bubblenet.tasks.segmentation.unet import UNet
from bubblenet.train import checkpoints

NO_FIGURES = ("--set", "report.figures=false")
USER_FILES = (
    "model/CARD.md",
    "model/onnx/model.onnx",
    "tensorboard/notes.txt",
    "tables/custom.csv",
    "figures/scans/row-notes.jpg",
    "scored/custom.npz",
    "checkpoints/best.safetensors",
)


@pytest.fixture
def run_directory(completed_run, tmp_path):
    return shutil.copytree(completed_run.folder, tmp_path / "run")


@pytest.fixture
def predict_arguments(completed_run, phantom_table, tmp_path):
    """The arguments that predict one class's images into p.csv. More paths may be appended."""
    image_directory = phantom_table.parent / "ring"
    return ["predict", completed_run.model, "--out", tmp_path / "p.csv", image_directory]


def compute_loss(params):
    return params["x"]


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("[!.]*") if path.is_file()}


def modify_file(path):
    """Modify a file as a user would, and return its new content."""
    path.write_bytes(path.read_bytes() + b"\n")
    return path.read_bytes()


def assert_rejected(directory, message, *arguments):
    original_files = read_files(directory)
    result = invoke_cli(*arguments)
    assert result.exit_code == 2, result.output
    assert message in result.stderr
    assert read_files(directory) == original_files


def assert_repeatable(directory, *arguments):
    for _ in range(2):
        result = invoke_cli(*arguments)
        assert result.exit_code == 0, result.output
    assert not list(directory.rglob("backup-*"))


def test_run_keeps_added_files_and_backs_up_edited_files(run_directory, phantom_table, capsys):
    for name in USER_FILES:
        (run_directory / name).parent.mkdir(exist_ok=True)
        (run_directory / name).write_text(name)
    edited_names = ("split.csv", "config.yaml", "tables/scores.tex", "test_predictions.csv")
    expected = {
        run_directory / "backup-1" / name: modify_file(run_directory / name)
        for name in edited_names
    }
    run_quick_search(run_directory, phantom_table, {"report.scans": False}, trials=5)
    assert [(run_directory / name).read_text() for name in USER_FILES] == list(USER_FILES)
    assert read_files(run_directory / "backup-1") == expected
    assert "backup-1" in capsys.readouterr().err
    assert not list(run_directory.glob("figures/scans/row-[0-9]*"))


def test_run_extends_directory_without_ownership_record(run_directory, phantom_table):
    (run_directory / RECORD_FILE_NAME).unlink()
    edited_content = modify_file(run_directory / "split.csv")
    for trials in (5, 6):
        result = run_quick_search(run_directory, phantom_table, trials=trials)
    assert (run_directory / "backup-1/split.csv").read_bytes() == edited_content
    assert not (run_directory / "backup-2").exists()
    assert len(list(result.model.glob("member-*"))) == len(result.summary["ensemble"])


def test_commands_back_up_edits_in_version_1_directories(tmp_path):
    with tarfile.open(Path(__file__).parent / "fixtures/version_1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    edited_names = ("classify-finished/tables/scores.tex", "audit/split.csv")
    expected = [modify_file(tmp_path / name) for name in edited_names]
    report_arguments = ["report", tmp_path / "classify-finished"]
    audit_arguments = ["audit", tmp_path / "images/patients.csv", "--out", tmp_path / "audit"]
    for arguments in (report_arguments, audit_arguments, audit_arguments):
        assert invoke_cli(*arguments).exit_code == 0
    backup_paths = [tmp_path / name.replace("/", "/backup-1/", 1) for name in edited_names]
    assert [path.read_bytes() for path in backup_paths] == expected
    assert not list(tmp_path.glob("*/backup-2"))


def test_report_does_not_overwrite_edited_table(run_directory):
    modify_file(run_directory / "tables/scores.tex")
    assert_rejected(run_directory, "scores.tex was modified", "report", run_directory)


def test_audit_overwrites_only_unmodified_split_of_same_inputs(phantom_table, tmp_path):
    arguments = ["audit", phantom_table, "--out", tmp_path]
    assert_repeatable(tmp_path, *arguments)
    assert_rejected(tmp_path, "other inputs", *arguments, "--set", "split.seed=1")
    modify_file(tmp_path / "split.csv")
    assert_rejected(tmp_path, "split.csv was modified", *arguments)


def test_ensemble_does_not_overwrite_model_with_different_settings(run_directory, tmp_path):
    output_path = tmp_path / "out"
    arguments = ["ensemble", run_directory, "--out", output_path, *NO_FIGURES]
    assert_repeatable(tmp_path, *arguments)
    assert_rejected(tmp_path, "other inputs", *arguments, "--set", "ensemble.max_members=1")


def test_evaluate_overwrites_only_unmodified_results_of_same_inputs(
    run_directory, phantom_table, tmp_path
):
    output_path = tmp_path / "out"
    arguments = ["evaluate", run_directory, phantom_table, "--out", output_path, *NO_FIGURES]
    assert_repeatable(tmp_path, *arguments)
    modify_file(run_directory / "model/bundle.json")
    assert_rejected(output_path, "other inputs", *arguments)
    modify_file(output_path / "test_predictions.csv")
    assert_rejected(output_path, "test_predictions.csv was modified", *arguments)


def test_predict_overwrites_only_unmodified_rows_of_same_images(
    predict_arguments, phantom_table, tmp_path
):
    extended_arguments = [*predict_arguments, phantom_table.parent / "solid"]
    assert_repeatable(tmp_path, *predict_arguments)
    assert_repeatable(tmp_path, *extended_arguments)
    assert_rejected(tmp_path, "other inputs", *predict_arguments)
    modify_file(tmp_path / "p.csv")
    assert_rejected(tmp_path, "p.csv was modified", *extended_arguments)


def test_predict_does_not_overwrite_table_with_other_columns(predict_arguments, tmp_path):
    (tmp_path / "p.csv").write_text("path,label,p_a,p_b,comment\n")
    assert_rejected(tmp_path, "is not a table of predictions", *predict_arguments)


def test_predict_backs_up_unrecorded_predictions(predict_arguments, tmp_path):
    (tmp_path / "p.csv").write_text("path,label,p_a,p_b\n")
    assert invoke_cli(*predict_arguments).exit_code == 0
    assert (tmp_path / "backup-1/p.csv").read_text() == "path,label,p_a,p_b\n"


def test_predict_keeps_finished_rows_when_interrupted(predict_arguments, tmp_path, monkeypatch):
    compute_probabilities = bundle.Bundle.compute_probabilities
    row_counts_on_disk = []

    def interrupt_third_chunk(*arguments):
        row_counts_on_disk.append(sum(len(read_csv(path)) for path in tmp_path.glob("p.*")))
        if len(row_counts_on_disk) == 3:
            raise KeyboardInterrupt
        return compute_probabilities(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(bundle, "DECODE_CHUNK_SIZE", 4)
        patch.setattr(bundle.Bundle, "compute_probabilities", interrupt_third_chunk)
        result = invoke_cli(*predict_arguments)
    assert result.exit_code == 1
    assert "8 finished rows" in result.output
    assert row_counts_on_disk[:2] == [0, 4]
    assert not (tmp_path / "p.csv").exists()
    partial_paths = [row["path"] for row in read_csv(tmp_path / "p.partial.csv")]
    assert invoke_cli(*predict_arguments).exit_code == 0
    assert partial_paths == [row["path"] for row in read_csv(tmp_path / "p.csv")][:8]
    assert list(read_files(tmp_path)) == [tmp_path / "p.csv"]


@pytest.mark.parametrize("option", ["--out", "--by-patient", "--overlays"])
def test_predict_checks_outputs_before_inference(predict_arguments, tmp_path, monkeypatch, option):
    monkeypatch.setattr(bundle.Bundle, "predict", None)
    (tmp_path / "file").touch()
    assert_rejected(tmp_path, "Cannot write", *predict_arguments, option, tmp_path / "file/new")


def test_predict_overwrites_only_unmodified_masks_of_same_model(tmp_path):
    volume = Volume(width=2, patch=32)
    member = segmenter.UNetMember(trial=0, stage=0, size=30, flip_tta=False, volume=volume)
    metadata = segmenter.SegmenterMetadata(
        members=[member], enhancing_labels={}, training_digests=[]
    )
    write_bundle_files(
        tmp_path / "model",
        metadata,
        {member.file_name: checkpoints.serialize_checkpoint(UNet(volume))},
    )
    output_path = tmp_path / "masks"
    arguments = [
        "predict",
        tmp_path / "model",
        write_cases(tmp_path / "cases", 1),
        "--out",
        output_path,
    ]
    assert_repeatable(output_path, *arguments)
    modify_file(tmp_path / "model/bundle.json")
    assert_rejected(output_path, "other inputs", *arguments)
    modify_file(*output_path.glob("*.nii.gz"))
    assert_rejected(output_path, ".nii.gz was modified", *arguments)


def test_compare_backs_up_edited_table(tmp_path):
    def run_comparison(seed_count):
        options = {"space": Space(x=Float(0, 1)), "searchers": ["random", "sobol"], "trials": 3}
        bubblenet.compare(
            function=compute_loss, out=tmp_path, seeds=seed_count, ray=False, **options
        )

    run_comparison(1)
    expected = {tmp_path / "backup-1/searchers.csv": modify_file(tmp_path / "searchers.csv")}
    run_comparison(2)
    assert read_files(tmp_path / "backup-1") == expected


def test_submit_preserves_user_files_when_extracting_results(completed_run, tmp_path):
    archive = shutil.make_archive(tmp_path / "results", "zip", completed_run.folder)
    destination = tmp_path / "download"
    for names in (USER_FILES, ()):
        with submit._lock_destination(destination, "run"), zipfile.ZipFile(archive) as results:
            submit._extract_results(results, destination, "run")
        for name in names:
            (destination / name).parent.mkdir(exist_ok=True)
            (destination / name).write_text(name)
    assert [(destination / name).read_text() for name in USER_FILES] == list(USER_FILES)
    assert not list(destination.glob("backup-*"))


def test_export_overwrites_only_previous_export_of_same_model(run_directory, tmp_path, monkeypatch):
    def write_stub(model, path):
        write_bytes(path, b"graph")
        return 0.0

    monkeypatch.setattr(export, "export_onnx", write_stub)
    output_path = tmp_path / "model.onnx"
    arguments = ["export", run_directory, "--out", output_path]
    output_path.write_text("another tool's model")
    assert_rejected(tmp_path, "did not write it", *arguments)
    output_path.unlink()
    assert_repeatable(tmp_path, *arguments)
    modify_file(run_directory / "model/bundle.json")
    assert_rejected(tmp_path, "other inputs", *arguments)


@pytest.mark.parametrize("successful_write_count", [0, 1, 4])
@pytest.mark.parametrize("name", ["audit", "ensemble", "evaluate"])
def test_command_reports_full_disk_and_succeeds_on_retry(
    run_directory, phantom_table, tmp_path, monkeypatch, name, successful_write_count
):
    output_path = tmp_path / "out"
    inputs = {
        "audit": [phantom_table],
        "ensemble": [run_directory],
        "evaluate": [run_directory, phantom_table],
    }
    original_open = Path.open
    written_paths = []

    def open_on_full_disk(path, mode="r", *arguments, **options):
        if path.is_relative_to(output_path) and "r" not in mode:
            written_paths.append(path)
            if len(written_paths) > successful_write_count:
                path = Path("/dev/full")
        return original_open(path, mode, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", open_on_full_disk)
        result = invoke_cli(name, *inputs[name], "--out", output_path)
        with pytest.raises(bubblenet.RunError, match="No space left") as error_info:
            getattr(bubblenet, name)(*inputs[name], out=output_path, quiet=True)
    assert error_info.value.__cause__.errno == errno.ENOSPC
    assert result.exit_code == 1, result.output
    assert result.stderr.count("\n") == 1, result.output
    assert invoke_cli(name, *inputs[name], "--out", output_path, *NO_FIGURES).exit_code == 0
    assert not list(tmp_path.rglob("backup-*"))
