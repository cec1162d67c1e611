"""Whole classification runs, with real images and training. See test_runner.py for the engine."""

import json
import shutil
from collections import defaultdict

import pytest
from fake_task import corrupt_files, interrupt_after_events
from support import read_absolute_rows, read_csv, read_untimed_trials, run_quick_search, write_csv
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams.metadata import parse_session_start_info_plugin_data

import bubblenet
from bubblenet import InputError, RunError
from bubblenet.storage.directories import RunDirectory
from bubblenet.storage.events import RunStarted, StageFinished

SHORT_STAGE_SETTINGS = {"stages.epochs": 0.5}
DENSE_HEAD_SPACE = {
    "train.lr": {"low": 1e-4, "high": 1e-2, "log": True},
    "train.optimizer": ["Adam", "RMSprop", "AdamW", "Adamax", "Nadam"],
    "model.activation": ["ReLU", "Tanh", "Sigmoid"],
    "model.dropout": {"low": 0.2, "high": 0.5},
    "model.units": {"low": 256, "high": 1024},
}


@pytest.fixture
def copied_run(completed_run, tmp_path):
    return shutil.copytree(completed_run.folder, tmp_path / "run")


def read_model_files(result):
    return {path.name: path.read_bytes() for path in result.model.iterdir()}


def load_tensorboard_events(result, name):
    return EventAccumulator(str(result.folder / "tensorboard" / name)).Reload()


def test_trials_csv_lists_every_trial_and_size(completed_run):
    trials = read_csv(completed_run.folder / "trials.csv")
    columns = "trial,stage,size,status,loss,accuracy,started,finished,train.lr"
    assert ",".join(trials[0]).startswith(columns)
    assert {row["trial"] for row in trials} == {"0", "1", "2", "3"}
    assert {row["size"] for row in trials} == {"16", "24", "32"}


def test_summary_and_report_show_the_test_accuracy(completed_run):
    test = json.loads((completed_run.folder / "summary.json").read_text())["test"]
    assert test["accuracy_ci"][0] <= test["accuracy"] <= test["accuracy_ci"][1]
    assert f"{test['accuracy']:.1%}" in (completed_run.folder / "report.html").read_text()


def test_run_assigns_each_patient_to_one_split(completed_run, phantom_table):
    patients = {row["path"]: row["patient"] for row in read_absolute_rows(phantom_table)}
    patient_splits = defaultdict(set)
    for row in read_csv(completed_run.folder / "split.csv"):
        patient_splits[patients[row["path"]]].add(row["split"])
    assert len(patient_splits) == 18
    assert set(map(tuple, patient_splits.values())) == {("train",), ("val",), ("test",)}


def test_changed_test_labels_affect_only_the_test_scores(completed_run, tmp_path):
    def run_with_rows(name, rows):
        table = write_csv(tmp_path / f"{name}.csv", rows)
        return run_quick_search(tmp_path / name, table, SHORT_STAGE_SETTINGS, searcher="auto")

    rows = read_csv(completed_run.folder / "split.csv")
    relabelled_rows = [row | {"label": "ring"} if row["split"] == "test" else row for row in rows]
    original = run_with_rows("original", rows)
    relabelled = run_with_rows("relabelled", relabelled_rows)
    assert read_untimed_trials(original.folder) == read_untimed_trials(relabelled.folder)
    assert read_model_files(original) == read_model_files(relabelled)
    expected_predictions = read_csv(original.folder / "test_predictions.csv")
    assert read_csv(relabelled.folder / "test_predictions.csv") == expected_predictions
    changed_keys = {
        key for key, value in original.summary.items() if relabelled.summary[key] != value
    }
    # `split` is a digest that includes the labels.
    assert changed_keys - {"seconds", "milliseconds"} == {"test", "split"}


def test_config_yaml_reproduces_the_model(completed_run, tmp_path):
    result = bubblenet.run(completed_run.folder / "config.yaml", out=tmp_path, quiet=True)
    assert read_model_files(result) == read_model_files(completed_run)


def test_seed_changes_the_trials_but_not_the_split(completed_run, phantom_table, tmp_path):
    run_quick_search(tmp_path, phantom_table, seed=1)
    assert read_untimed_trials(tmp_path) != read_untimed_trials(completed_run.folder)
    assert read_csv(tmp_path / "split.csv") == read_csv(completed_run.folder / "split.csv")


def test_tensorboard_curves_of_a_trial_continue_across_stages(completed_run):
    best_trial = completed_run.summary["search"]["best"]["trial"]
    events = load_tensorboard_events(completed_run, f"trial-{best_trial:04}")
    assert [event.value for event in events.Scalars("stage/size")] == [16, 24, 32]
    steps = [event.step for event in events.Scalars("train/loss")]
    assert steps == sorted(set(steps))
    assert len(events.Scalars("val/accuracy")) == len(events.Scalars("val/log_loss")) == 3


def test_tensorboard_lists_the_hyperparameters_of_a_trial(completed_run):
    best = completed_run.summary["search"]["best"]
    events = load_tensorboard_events(completed_run, f"trial-{best['trial']:04}")
    (content,) = events.PluginTagToContent("hparams").values()
    hparams = parse_session_start_info_plugin_data(content).hparams
    assert {key: value.number_value for key, value in hparams.items()} == best["params"]


def test_tensorboard_plots_the_running_best_loss(completed_run):
    events = load_tensorboard_events(completed_run, "search")
    curve = [event.value for event in events.Scalars("best_so_far/stage_0_16px")]
    assert len(curve) == 4
    assert curve == sorted(curve, reverse=True)
    assert curve[-1] == pytest.approx(completed_run.summary["search"]["stages"][0]["best_loss"])


@pytest.mark.parametrize("searcher", ["dcwoa", "adscfgwo", "tpe"])
def test_search_first_promotes_only_the_best_trial(phantom_table, tmp_path, searcher):
    settings = SHORT_STAGE_SETTINGS | {
        "search.space": DENSE_HEAD_SPACE,
        "stages.order": "search_first",
        "model.head": "three_dense",
    }
    result = run_quick_search(tmp_path, phantom_table, settings, searcher=searcher)
    rows = read_csv(tmp_path / "trials.csv")
    best_trial = min(rows[:4], key=lambda row: float(row["loss"]))["trial"]
    promotions = [(row["trial"], row["size"]) for row in rows[4:]]
    assert promotions == [(best_trial, "24"), (best_trial, "32")]
    assert {str(member["trial"]) for member in result.summary["ensemble"]} == {best_trial}
    assert all(256 <= int(row["model.units"]) <= 1024 for row in rows)


@pytest.fixture(scope="module")
def binary_run(phantom_table, tmp_path_factory):
    """A run that optimises the AUC, on two classes whose names need escaping."""
    directory = tmp_path_factory.mktemp("binary")
    class_names = {"ring": "<script>", "solid": "=1+1", "diffuse": "=1+1"}
    rows = [row | {"label": class_names[row["label"]]} for row in read_absolute_rows(phantom_table)]
    table = write_csv(directory / "labels.csv", rows)
    return run_quick_search(directory / "run", table, {"objective": "auc"})


def test_auc_objective_is_minimised_as_one_minus_auc(binary_run):
    best_loss = min(float(row["loss"]) for row in read_csv(binary_run.folder / "trials.csv"))
    best_auc = max(scores["auc"] for scores in binary_run.summary["val"]["by_candidate"])
    assert 1 - best_auc == pytest.approx(best_loss) != 1


def test_class_names_are_escaped_in_html_and_csv(binary_run):
    report = (binary_run.folder / "report.html").read_text()
    assert "&lt;script&gt;" in report
    assert "<script>" not in report
    labels = {row["label"] for row in read_csv(binary_run.folder / "split.csv")}
    assert labels == {"<script>", "'=1+1"}


def test_run_on_class_directories_excludes_an_unreadable_image(phantom_table, tmp_path, capsys):
    data = shutil.copytree(phantom_table.parent, tmp_path / "data")
    (data / "ring" / "empty.png").touch()
    result = run_quick_search(tmp_path / "run", data, SHORT_STAGE_SETTINGS, trials=1, quiet=False)
    assert "Patients are unknown" in capsys.readouterr().out
    rows = read_csv(result.folder / "split.csv")
    (excluded_row,) = [row for row in rows if row["split"] == "excluded"]
    assert excluded_row["path"].endswith("empty.png")
    assert "unreadable" in excluded_row["reason"]


def test_run_rejects_too_many_unreadable_images(phantom_table, tmp_path):
    data = shutil.copytree(phantom_table.parent, tmp_path / "data")
    for index in range(21):
        (data / "ring" / f"empty{index}.png").touch()
    with pytest.raises(InputError, match=r"21 of \d+ images cannot be read"):
        run_quick_search(tmp_path / "run", data)
    assert not (tmp_path / "run").exists()


def test_fixed_members_train_through_every_stage(phantom_table, tmp_path):
    fixed_members = [
        {"train.lr": 1e-5},
        {"model": {"units": 8}},
        {"model.backbone": "support:CompleteClassifier"},
        {},
    ]
    settings = SHORT_STAGE_SETTINGS | {
        "ensemble.fixed": fixed_members,
        "ensemble.method": "average",
        "search.searcher": "auto",
    }
    for _ in range(2):
        result = run_quick_search(tmp_path, phantom_table, settings)
    assert len(read_csv(tmp_path / "trials.csv")) == 4 * 3
    members = sorted(bubblenet.load(result.model).metadata.members, key=lambda member: member.trial)
    assert [(member.trial, member.size) for member in members] == [(i, 32) for i in range(4)]
    assert members[1].model.head == "three_dense"
    assert members[2].model.backbone == "support:CompleteClassifier"
    assert bubblenet.run(tmp_path / "config.yaml", out=tmp_path, quiet=True) == result


def test_run_continues_after_a_network_diverges_or_raises(phantom_table, tmp_path):
    failing_backbones = ["support:create_diverging_network", "support:create_raising_network"]
    space = {"model.backbone": [*failing_backbones, "support:tiny"]}
    run_quick_search(tmp_path, phantom_table, SHORT_STAGE_SETTINGS | {"search.space": space})
    rows = read_csv(tmp_path / "trials.csv")
    expected = [(name, "failed") for name in failing_backbones] + [("support:tiny", "ok")] * 3
    assert sorted((row["model.backbone"], row["status"]) for row in rows) == expected
    assert "this network is broken" in (tmp_path / "run.log").read_text()


def test_run_resumes_after_interrupted_preparation_and_training(
    completed_run, phantom_table, tmp_path
):
    for event_count, event_type in [(1, RunStarted), (5, StageFinished)]:
        with interrupt_after_events(event_count, event_type), pytest.raises(KeyboardInterrupt):
            run_quick_search(tmp_path, phantom_table)
        assert not (tmp_path / "summary.json").exists()
    summary = run_quick_search(tmp_path, phantom_table).summary
    assert (summary["search"]["candidates"], summary["search"]["failed"]) == (4, 0)
    assert read_untimed_trials(tmp_path)[:4] == read_untimed_trials(completed_run.folder)[:4]


def test_extended_run_excludes_corrupt_checkpoints(copied_run, phantom_table, capsys):
    corrupt_keys = corrupt_files(copied_run.glob("checkpoints/*"))
    summary = run_quick_search(copied_run, phantom_table, trials=7, quiet=False).summary
    assert (summary["search"]["candidates"], summary["search"]["failed"]) == (7, 0)
    assert summary["test_opened"] == 2
    assert not corrupt_keys & {(member["trial"], member["stage"]) for member in summary["ensemble"]}
    assert "The run continues without it" in capsys.readouterr().out


def test_finished_run_returns_its_summary_without_checkpoints(completed_run, copied_run):
    shutil.rmtree(copied_run / "checkpoints")
    result = bubblenet.run(copied_run / "config.yaml", out=copied_run, quiet=True)
    assert result.summary == completed_run.summary


def test_deferred_test_set_is_opened_once(completed_run, phantom_table, tmp_path):
    summary = run_quick_search(tmp_path, phantom_table, {"open_test": False}).summary
    assert (summary["test"], summary["test_opened"]) == (None, 0)
    assert not (tmp_path / "test_predictions.csv").exists()
    for _ in range(2):
        summary = run_quick_search(tmp_path, phantom_table, trials=None).summary
        assert (summary["test"], summary["test_opened"]) == (completed_run.summary["test"], 1)


def test_rerun_removes_scan_images_from_the_report(copied_run, phantom_table):
    report = copied_run / "report.html"
    assert "image/jpeg" in report.read_text(encoding="utf-8")
    (copied_run / "figures/user.pdf").touch()
    run_quick_search(copied_run, phantom_table, {"report.scans": False})
    assert "image/jpeg" not in report.read_text(encoding="utf-8")
    assert [path.name for path in copied_run.glob("figures/**/*.*")] == ["user.pdf"]


def test_resume_names_a_relabelled_image(copied_run, phantom_table, tmp_path):
    rows = read_absolute_rows(phantom_table)
    rows[5]["label"] = "ring" if rows[5]["label"] != "ring" else "solid"
    with pytest.raises(InputError, match=f"1 image relabelled, such as {rows[5]['path']}"):
        run_quick_search(copied_run, write_csv(tmp_path / "labels.csv", rows))


def test_rejected_run_does_not_modify_the_directory(copied_run, phantom_table, tmp_path):
    contents = {path: path.read_bytes() for path in copied_run.rglob("[!.]*") if path.is_file()}
    with pytest.raises(InputError, match="seed was 0 and is now 5"):
        run_quick_search(copied_run, phantom_table, seed=5)
    shorter_table = write_csv(tmp_path / "shorter.csv", read_absolute_rows(phantom_table)[1:])
    with pytest.raises(InputError, match=r"other data.* 1 image removed, such as .*png"):
        run_quick_search(copied_run, shorter_table)
    with pytest.raises(InputError, match="is not a run directory"):
        run_quick_search(tmp_path, phantom_table)
    with RunDirectory(copied_run).lock(), pytest.raises(InputError, match="is in progress"):
        run_quick_search(copied_run, phantom_table)
    assert {path: path.read_bytes() for path in contents} == contents


def test_time_limit_ends_a_run_without_a_trial_limit(phantom_table, tmp_path):
    with pytest.raises(RunError, match="larger --minutes"):
        run_quick_search(tmp_path, phantom_table, trials=None, minutes=0.01)
    result = run_quick_search(tmp_path, phantom_table, trials=None, minutes=0.27)
    assert result.summary["search"]["candidates"] >= 1
