"""Run one experiment from start to finish, or resume it."""

import errno
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from bubblenet.cluster.fork_server import ForkServer
from bubblenet.config.resolved import ResolvedConfig
from bubblenet.data.cache.access import make_cache_directory, open_cache_root
from bubblenet.data.manifest import Manifest
from bubblenet.errors import RunError
from bubblenet.experiment.callbacks.files import TensorBoardCallback, TrialsCsvCallback
from bubblenet.experiment.callbacks.terminal import TerminalCallback
from bubblenet.experiment.clock import RunClock
from bubblenet.experiment.executor import create_executor
from bubblenet.experiment.preparation import PreparationContext
from bubblenet.experiment.result_writer import ResultWriter
from bubblenet.experiment.results import upgrade_results
from bubblenet.experiment.search_runner import RunContext, SearchRunner
from bubblenet.experiment.task import Task, get_task
from bubblenet.report.terminal import Terminal, redirect_logs
from bubblenet.search.schedulers import Job
from bubblenet.storage.backend import StorageError
from bubblenet.storage.directories import Result, RunDirectory
from bubblenet.storage.events import RunCompleted, RunPaused, RunStarted, SearchEnded, StageFinished
from bubblenet.storage.journal import Journal
from bubblenet.train.job_result import JobResult


def run_experiment(
    resolved: ResolvedConfig,
    manifest: Manifest,
    out: str | Path,
    start_time: float,
    quiet: bool,
    fork_server: ForkServer | None,
) -> Result:
    """Prepare the data, search, and write the results into `out`.

    `start_time` is when the command started, as `time.time()`. The time limit counts from there.
    """
    mirror_root = make_cache_directory(open_cache_root(resolved.config), "runs")
    run_directory = RunDirectory(out, mirror_root=mirror_root)
    terminal = Terminal(quiet)
    with _translate_storage_errors(), run_directory.lock(), terminal.show_live_status():
        journal = run_directory.open_journal()
        resolved = _restore_budget(resolved, journal)
        clock = RunClock(journal.elapsed_seconds, start_time)
        callbacks = [TrialsCsvCallback(), TensorBoardCallback(), TerminalCallback(terminal)]
        executor = create_executor(resolved.config, fork_server, terminal.print_warning)
        with _record_interruption(journal, clock), executor:
            context = RunContext(run_directory, journal, clock, executor, callbacks)
            task = get_task(resolved.config)
            search = _create_search(task, resolved, manifest, context, terminal)
            if search.has_ended:
                terminal.print_message(
                    f"The search in {run_directory.storage.location} has ended. "
                    "Increase the budget to extend it."
                )
            else:
                _run_search(task, search)
            if _has_outdated_results(search):
                terminal.set_status("Selecting and scoring the ensemble")
                _write_results(task, search)
        summary = upgrade_results(run_directory)
    files = {"Trials": run_directory.trials, "TensorBoard": run_directory.tensorboard}
    result = ResultWriter(run_directory, terminal).print_result(summary, run_directory.model, files)
    if run_directory.storage.is_remote:
        location = run_directory.storage.location
        terminal.print_message(f"These are local copies. The run is stored in {location}")
    return result


def _restore_budget(resolved: ResolvedConfig, journal: Journal) -> ResolvedConfig:
    """Give a resumed run its stored budget, unless the command sets one."""
    if not journal.events or resolved.has_explicit_budget:
        return resolved
    if end_events := journal.get_events(SearchEnded):
        budget = end_events[-1].model_dump()
    else:
        budget = journal.get_events(RunStarted)[0].settings
    return resolved.with_overrides({"minutes": budget["minutes"], "trials": budget["trials"]})


def _create_search(
    task: Task,
    resolved: ResolvedConfig,
    manifest: Manifest,
    context: RunContext,
    terminal: Terminal,
) -> SearchRunner:
    terminal.set_status("Checking the hardware")
    context.executor.connect(context.run_directory.storage, task.is_cpu_bound)
    preparation_context = PreparationContext(
        resolved,
        context.executor.scaling_config,
        context.run_directory,
        context.journal,
        terminal,
        context.executor.measure_on_gpu,
    )
    return task.create_search(task.prepare(manifest, preparation_context), context)


def _run_search(task: Task, search: SearchRunner) -> None:
    executor = search.context.executor
    search.check_files()
    if executor.can_share_gpus and (workers_per_gpu := search.prepared.count_workers_per_gpu()):
        executor.share_gpus(workers_per_gpu)
    search.start_search()
    if not search.scheduler.is_done:
        executor.enter_context(redirect_logs(search.context.run_directory.log))
        with ThreadPoolExecutor(1) as import_thread:

            def record_result(job: Job, job_result: JobResult) -> None:
                search.record_result(job, job_result)
                # Importing now delays neither the first stage nor the finalisation.
                import_thread.submit(task.preload_finalizer)

            executor.run_schedule(search.scheduler, record_result, search.create_workload())
    search.end_search()


def _write_results(task: Task, search: SearchRunner) -> None:
    assert search.has_ended, "The test set stays sealed until the journal ends the search."
    config = search.config
    context = search.context
    search.check_files()
    summary = task.finalize(search.prepared, search, context)
    context.executor.close()
    writer = ResultWriter(context.run_directory)
    writer.write_report(summary, config.report.figures, search.results, context.clock)
    context.run_directory.publish()
    event = RunCompleted(
        elapsed_seconds=context.clock(),
        is_tested=config.open_test,
        scoring_settings=config.report.scoring_settings,
    )
    context.journal.append(event)


def _has_outdated_results(search: SearchRunner) -> bool:
    """Return whether the stored results lack a finished stage, a score or a corrected ID."""
    config = search.config
    run_directory = search.context.run_directory
    if not run_directory.has_results or search.prepared.has_changed_groups(run_directory):
        return True
    for event in reversed(search.context.journal.events):
        if isinstance(event, StageFinished):
            return True
        if isinstance(event, RunCompleted):
            lacks_test_scores = config.open_test and not event.is_tested
            return lacks_test_scores or event.scoring_settings != config.report.scoring_settings
    return True


@contextmanager
def _record_interruption(journal: Journal, clock: RunClock) -> Iterator[None]:
    """On Ctrl-C, journal the elapsed time, so that a resume does not get it back."""
    try:
        yield
    except KeyboardInterrupt:
        with suppress(RunError):
            if journal.events:
                journal.append(RunPaused(elapsed_seconds=clock()))
        raise


@contextmanager
def _translate_storage_errors() -> Iterator[None]:
    remedy = "Finished stages are kept. Fix the cause and rerun the command to resume."
    try:
        yield
    except StorageError as error:
        raise RunError(f"{str(error).rstrip('.')}. {remedy}") from error
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise RunError(f"The run's files cannot be written: {error.strerror}. {remedy}") from error
