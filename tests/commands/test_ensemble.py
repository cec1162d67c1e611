import shutil

import pytest
from support import invoke_cli, run_quick_search

import bubblenet
from bubblenet import InputError


@pytest.fixture
def run_directory(completed_run, tmp_path):
    """A copy of `completed_run` that the test may modify."""
    return shutil.copytree(completed_run.folder, tmp_path / "run")


@pytest.fixture(scope="module")
def run_with_different_split(phantom_table, tmp_path_factory):
    directory = tmp_path_factory.mktemp("different_split") / "run"
    return run_quick_search(directory, phantom_table, {"split.seed": 5}, trials=1)


@pytest.fixture
def rejected_output_directory(run_directory, tmp_path):
    """An output path. Teardown asserts that it is unused, and that no test opening was recorded."""
    journal = (run_directory / "journal.jsonl").read_bytes()
    yield tmp_path / "out"
    assert (run_directory / "journal.jsonl").read_bytes() == journal
    assert not (tmp_path / "out").exists()


def test_ensemble_of_one_run_reproduces_model_and_counts_opening(
    completed_run, run_directory, tmp_path
):
    result = bubblenet.ensemble(run_directory, out=tmp_path / "new", quiet=True)
    for path in completed_run.model.iterdir():
        assert (result.model / path.name).read_bytes() == path.read_bytes()
    assert result.summary["test"]["log_loss"] == completed_run.summary["test"]["log_loss"]
    for directory in (run_directory, result.folder):
        assert "opened 2 times" in (directory / "report.html").read_text(encoding="utf-8")

    untested = bubblenet.ensemble(
        run_directory, out=result.folder, settings={"open_test": False}, quiet=True
    )
    assert untested.summary["test"] is None
    assert untested.summary["test_opened"] == 2
    assert not (result.folder / "tables/against_single.csv").exists()


def test_ensemble_reads_read_only_run_and_counts_opening(completed_run, run_directory, tmp_path):
    paths = [run_directory, *run_directory.rglob("*")]
    for path in paths:
        path.chmod(path.stat().st_mode & ~0o222)
    modification_times = [path.stat().st_mtime_ns for path in paths]
    summary = bubblenet.ensemble(run_directory, out=tmp_path / "new", quiet=True).summary
    assert [path.stat().st_mtime_ns for path in paths] == modification_times
    assert summary["test"]["log_loss"] == completed_run.summary["test"]["log_loss"]
    expected_identifiers = (run_directory / "identifiers.json").read_text()
    assert (tmp_path / "new/identifiers.json").read_text() == expected_identifiers
    assert summary["test_opened"] == 2
    assert "read-only" in summary["notes"][0]


def test_ensemble_combines_different_backbones_and_preprocessing(
    run_directory, phantom_table, tmp_path
):
    settings = {"model.backbone": "support:CompleteClassifier", "preprocess.clahe": True}
    second_run = run_quick_search(tmp_path / "second", phantom_table, settings, trials=1)
    result = bubblenet.ensemble(
        [run_directory, second_run.folder],
        out=tmp_path / "ensemble",
        settings={"ensemble.method": "average"},
        quiet=True,
    )
    assert {member["run"] for member in result.summary["ensemble"]} == {0, 1}
    assert result.summary["test_opened"] == 3
    evaluation = bubblenet.evaluate(
        result.model,
        phantom_table,
        out=tmp_path / "evaluation",
        settings={"report.figures": False},
        quiet=True,
    )
    expected_loss = result.summary["test"]["log_loss"]
    assert evaluation.summary["test"]["log_loss"] == pytest.approx(expected_loss, rel=1e-4)


def test_ensemble_rejects_runs_with_different_splits(
    run_directory, run_with_different_split, rejected_output_directory
):
    runs = [run_directory, run_with_different_split.folder]
    with pytest.raises(InputError, match="differ in their images, labels or split"):
        bubblenet.ensemble(runs, out=rejected_output_directory)


def test_ensemble_rejects_directory_without_finished_run(tmp_path, rejected_output_directory):
    with pytest.raises(InputError, match="no finished run"):
        bubblenet.ensemble([tmp_path], out=rejected_output_directory)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"train.lr": 1}, "without training again"),
        ({"ensemble.positive": "rung"}, "Did you mean 'ring'"),
    ],
)
def test_ensemble_rejects_invalid_settings(
    run_directory, rejected_output_directory, settings, message
):
    with pytest.raises(InputError, match=message):
        bubblenet.ensemble([run_directory], out=rejected_output_directory, settings=settings)


def test_ensemble_rejects_run_directory_as_output(run_directory, run_with_different_split):
    journal = (run_directory / "journal.jsonl").read_bytes()
    with pytest.raises(InputError, match="contains a run"):
        bubblenet.ensemble(run_directory, out=run_with_different_split.folder)
    assert (run_directory / "journal.jsonl").read_bytes() == journal


def test_ensemble_rejects_run_without_checkpoints(run_directory, rejected_output_directory):
    shutil.rmtree(run_directory / "checkpoints")
    result = invoke_cli("ensemble", run_directory, "--out", rejected_output_directory)
    assert "no usable checkpoint" in result.stderr
