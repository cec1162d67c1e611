"""The journal-backed search, with a fake job runner: resume, extension, failure and corruption."""

import random
import shutil

import pytest
from fake_task import corrupt_files, create_fake_search, interrupt_after_events, run_fake_search

from bubblenet import InputError, RunError
from bubblenet.experiment.search_runner import MAX_INITIAL_FAILURES
from bubblenet.search.schedulers.rungs import MAX_PROMOTION_QUEUE_SIZE
from bubblenet.storage.backend import StorageError
from bubblenet.storage.events import CheckpointLost, StageFinished, StageStarted
from bubblenet.storage.journal import Journal

ORDERS = ["promote", "search_first"]
FILE_DIRECTORIES = ["checkpoints", "predictions"]


def list_trials(search):
    """Return everything that the search knows of each finished stage, except its times."""
    return [(r.trial, r.stage, r.loss, r.error, params) for r, params in search.history]


def list_keys(results):
    return [(result.trial, result.stage) for result in results]


def list_stage_files(out):
    return {path.name for name in FILE_DIRECTORIES for path in (out / name).iterdir()}


def read_events(out, event_type):
    return Journal(out / "journal.jsonl").get_events(event_type)


def count_candidates_and_failures(search):
    summary = search.summarize_search()
    return summary["candidates"], summary["failed"]


def fail_every_job(job):
    raise RuntimeError(f"cannot allocate {job.trial}.5 GB")


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("seed", range(3))
def test_resume_after_any_event_gives_the_same_trials(tmp_path, seed, order):
    rng = random.Random(seed)
    trial_count = rng.randint(4, 7)
    settings = {"seed": seed, "trials": trial_count, "stages.order": order}
    failing_keys = {(rng.randrange(trial_count), 0), (rng.randrange(trial_count), 1)}

    def fail_some_jobs(job):
        if (job.trial, job.stage) in failing_keys:
            raise RuntimeError("this job fails")

    expected = run_fake_search(tmp_path / "uninterrupted", settings, fail_some_jobs)
    expected_files = list_stage_files(tmp_path / "uninterrupted")
    for event_count in range(1, len(expected.context.journal.events) + 1):
        out = tmp_path / f"interrupted-{event_count}"
        with interrupt_after_events(event_count), pytest.raises(KeyboardInterrupt):
            run_fake_search(out, settings, fail_some_jobs)
        resumed = run_fake_search(out, settings, fail_some_jobs)
        assert list_trials(resumed) == list_trials(expected), event_count
        assert list_keys(resumed.select_members()) == list_keys(expected.select_members())
        assert list_stage_files(out) == expected_files


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("result_count", [1, 4, 5])
def test_resume_keeps_finished_stages_and_repeats_none(tmp_path, result_count, order):
    settings = {"stages.order": order}
    with interrupt_after_events(result_count, StageFinished), pytest.raises(KeyboardInterrupt):
        run_fake_search(tmp_path, settings)
    earlier_results = read_events(tmp_path, StageFinished)
    jobs = []
    search = run_fake_search(tmp_path, settings, jobs.append)
    results = read_events(tmp_path, StageFinished)
    assert results[:result_count] == earlier_results
    assert list_keys(jobs) == list_keys(results[result_count:])
    assert len(set(list_keys(results))) == len(results)
    elapsed_seconds = [result.elapsed_seconds for result in results]
    assert elapsed_seconds == sorted(elapsed_seconds)
    assert count_candidates_and_failures(search) == (4, 0)


def test_resume_restarts_an_unfinished_job_with_its_parameters(tmp_path):
    with interrupt_after_events(3, StageStarted), pytest.raises(KeyboardInterrupt):
        run_fake_search(tmp_path)
    unfinished = read_events(tmp_path, StageStarted)[-1]
    jobs = []
    run_fake_search(tmp_path, job_hook=jobs.append)
    assert (jobs[0].trial, jobs[0].stage, jobs[0].params) == (2, 0, unfinished.params)
    assert list_keys(read_events(tmp_path, StageStarted)).count((2, 0)) == 1


def test_resume_deletes_stage_files_that_the_journal_lacks(tmp_path):
    run_fake_search(tmp_path)
    expected_files = list_stage_files(tmp_path) | {"notes.txt"}
    for name in ("99-0.safetensors", "notes.txt"):
        (tmp_path / "checkpoints" / name).touch()
    create_fake_search(tmp_path)
    assert list_stage_files(tmp_path) == expected_files


@pytest.mark.parametrize(
    ("budget", "has_ended"),
    [
        ({"trials": 4, "minutes": 10}, True),
        ({"trials": 3, "minutes": 5}, True),
        ({"trials": 5, "minutes": 10}, False),
        ({"trials": 4, "minutes": 11}, False),
        ({"trials": 4, "minutes": None}, False),
    ],
)
def test_search_reopens_only_under_a_larger_budget(tmp_path, budget, has_ended):
    run_fake_search(tmp_path, {"trials": 4, "minutes": 10})
    assert create_fake_search(tmp_path, budget).has_ended == has_ended


def test_larger_budget_extends_the_search(tmp_path):
    earlier_trials = list_trials(run_fake_search(tmp_path))
    search = run_fake_search(tmp_path, {"trials": 7})
    assert list_trials(search)[: len(earlier_trials)] == earlier_trials
    assert count_candidates_and_failures(search) == (7, 0)


def test_stage_file_count_is_bounded_as_trials_grow(tmp_path):
    search = run_fake_search(tmp_path, {"trials": 45})
    assert len(search.results) > 60
    # Two promotion queues, the members, and the best of two sizes that they may lack.
    max_file_count = 2 * MAX_PROMOTION_QUEUE_SIZE + search.config.ensemble.members + 2
    for name in FILE_DIRECTORIES:
        assert len(list((tmp_path / name).iterdir())) <= max_file_count == 19


def test_search_continues_after_failures_once_a_job_has_succeeded(tmp_path):
    def fail_later_trials(job):
        if job.trial > 0:
            fail_every_job(job)

    search = run_fake_search(tmp_path, {"trials": 8}, fail_later_trials)
    assert count_candidates_and_failures(search) == (8, 7)
    assert list_keys(search.results[8:]) == [(0, 1), (0, 2)]


def test_search_aborts_after_initial_failures_with_one_cause(tmp_path):
    jobs = []

    def record_and_fail(job):
        jobs.append(job)
        fail_every_job(job)

    with pytest.raises(RunError, match=r"cannot allocate 4\.5 GB"):
        run_fake_search(tmp_path, {"trials": 100}, record_and_fail)
    assert len(jobs) == MAX_INITIAL_FAILURES


def test_search_uses_its_budget_if_failures_have_different_causes(tmp_path):
    def fail_with_alternating_causes(job):
        raise RuntimeError(("even", "odd")[job.trial % 2])

    with pytest.raises(RunError, match=r"has failed \(8\)"):
        run_fake_search(tmp_path, {"trials": 8}, fail_with_alternating_causes)


def test_aborted_search_restarts_and_accepts_other_settings(tmp_path):
    with pytest.raises(RunError):
        run_fake_search(tmp_path, job_hook=fail_every_job)
    search = run_fake_search(tmp_path, {"trials": 2, "seed": 1})
    assert count_candidates_and_failures(search) == (2, 0)


def test_storage_error_stops_the_search_and_fails_no_trial(tmp_path):
    def fail_storage(job):
        if job.trial == 2:
            raise StorageError("the bucket is unreachable")

    with pytest.raises(StorageError, match="unreachable"):
        run_fake_search(tmp_path, job_hook=fail_storage)
    assert count_candidates_and_failures(run_fake_search(tmp_path)) == (4, 0)


@pytest.mark.parametrize("directory_name", FILE_DIRECTORIES)
def test_check_files_names_a_deleted_file(tmp_path, directory_name):
    run_fake_search(tmp_path)
    shutil.rmtree(tmp_path / directory_name)
    with pytest.raises(InputError, match=f"cannot continue without .*{directory_name}"):
        create_fake_search(tmp_path).check_files()


def test_corrupt_checkpoint_cancels_its_promotion_and_fails_no_trial(tmp_path):
    with interrupt_after_events(5, StageStarted), pytest.raises(KeyboardInterrupt):
        run_fake_search(tmp_path)
    promotion = read_events(tmp_path, StageStarted)[-1]
    (tmp_path / f"checkpoints/{promotion.trial}-0.safetensors").write_bytes(b"corrupt")
    search = run_fake_search(tmp_path)
    assert list_keys(read_events(tmp_path, CheckpointLost)) == [(promotion.trial, 0)]
    assert (promotion.trial, 1) not in list_keys(search.results)
    assert search.results[-1].stage == 2
    assert count_candidates_and_failures(search) == (4, 0)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("directory_name", FILE_DIRECTORIES)
def test_load_intact_members_replaces_corrupt_members(tmp_path, directory_name, order):
    settings = {"stages.order": order, "trials": 9}
    run_fake_search(tmp_path, settings | {"trials": 4})
    corrupt_keys = corrupt_files((tmp_path / directory_name).iterdir())
    members, outputs = run_fake_search(tmp_path, settings).load_intact_members()
    assert not corrupt_keys & set(list_keys(members))
    assert outputs[:, 0].tolist() == [member.loss for member in members]
    assert create_fake_search(tmp_path, settings).select_members() == members


def test_load_intact_members_raises_if_every_checkpoint_is_corrupt(tmp_path):
    search = run_fake_search(tmp_path)
    corrupt_files(tmp_path.glob("checkpoints/*"))
    with pytest.raises(RunError, match=r"Every checkpoint in .* is corrupt"):
        search.load_intact_members()
