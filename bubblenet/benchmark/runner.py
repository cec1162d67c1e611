"""Run a comparison, or resume one from its output directory."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from bubblenet.benchmark.execution import open_executor, run_searches
from bubblenet.benchmark.problem import Problem
from bubblenet.benchmark.request import ComparisonRequest
from bubblenet.benchmark.search import SearchSimulator
from bubblenet.benchmark.summary import build_summary
from bubblenet.cluster.fork_server import needs_private_cluster
from bubblenet.config.layers import Settings
from bubblenet.errors import RunError
from bubblenet.hardware import ScalingConfig
from bubblenet.report.comparison.formatting import (
    format_budget,
    format_ranking,
    format_verdict,
    list_notes,
)
from bubblenet.report.formatting import format_duration
from bubblenet.report.terminal import Terminal
from bubblenet.storage.comparison import ComparisonDirectory, SearchKey, SearchRecord

MAX_INITIAL_FAILURES = 3  # Abort if this many searches have no result before the first that does.
PROGRESS_INTERVAL_S = 15


@dataclass(frozen=True)
class Comparison:
    """The result of `bubblenet.compare`.

    Attributes:
        folder: The output directory.
        report: The path of report.html.
        verdict: The conclusion, as printed in the terminal.
        summary: The content of summary.json.
    """

    folder: Path
    report: Path
    verdict: str
    summary: dict[str, Any] = field(repr=False)


def run_comparison(request: ComparisonRequest, out: str | Path, quiet: bool) -> Comparison:
    """Run the searches that the directory `out` does not contain yet, and write the report."""
    directory = ComparisonDirectory(out)
    terminal = Terminal(quiet)
    with directory.lock(), terminal.show_live_status():
        directory.check_settings_unchanged(request.setup)
        problems, records = _collect_records(request, directory, terminal)
        terminal.set_status("Writing the report")
        # Imported late, so that an input error is not delayed by loading matplotlib.
        from bubblenet.report.comparison.outputs import write_outputs

        summary = build_summary(request, problems, records, directory.count_records())
        write_outputs(directory, summary)
    verdict = format_verdict(summary)
    terminal.print_message(f"\n{format_ranking(summary)}\n")
    terminal.print_message(verdict, "bold")
    for note in list_notes(summary):
        terminal.print_warning(note)
    terminal.print_message(f"Report  {directory.report}")
    return Comparison(directory.path, directory.report, verdict, summary)


def _collect_records(
    request: ComparisonRequest, directory: ComparisonDirectory, terminal: Terminal
) -> tuple[Sequence[Problem], dict[SearchKey, SearchRecord]]:
    """Load each requested search from `directory`, and run and save those that are missing."""
    keys = _list_search_keys(request)
    records = {key: record for key in keys if (record := directory.load_record(key))}
    missing_keys = [key for key in keys if key not in records]
    # Only tables may start in this process: user code may run for hours, hold a GPU or crash.
    start_in_process = request.kind == "tables" and needs_private_cluster(request.config)
    with ExitStack() as stack:
        executor = None
        scaling_config = ScalingConfig(1, 1, 0.0)
        if missing_keys:
            # Size it for all searches, so that a resumed search gets the same resources as before.
            warn = partial(terminal.print_message, style="yellow")
            executor = stack.enter_context(open_executor(request, len(keys), warn))
            scaling_config = executor.scaling_config
        problems, files = _prepare_problems(request, scaling_config, directory, terminal)
        settings = _get_resume_settings(request, problems, scaling_config if executor else None)
        directory.check_settings_unchanged(settings)
        terminal.print_message(
            f"Comparing {', '.join(request.searchers)}, with {format_budget(request.setup)}."
        )
        terminal.print_message(
            f"{len(records):,} of {len(keys):,} searches are in {directory.path}."
        )
        if executor is None:
            return problems, records
        simulator = SearchSimulator(
            {problem.name: problem for problem in problems},
            request.searchers,
            request.config,
            request.simulated_workers,
        )
        new_records: Iterator[SearchRecord] = stack.enter_context(
            closing(run_searches(executor, simulator, missing_keys, start_in_process))
        )
        if not records:
            new_records = _buffer_until_first_result(new_records)
        progress = _ProgressDisplay(terminal, len(records), len(keys))
        for index, record in enumerate(new_records):
            if index == 0:
                directory.initialize(settings, files)
            directory.save_record(record)
            records[record.key] = record
            progress.show_count(len(records))
    return problems, records


def _list_search_keys(request: ComparisonRequest) -> list[SearchKey]:
    """Order searches by seed, so that an interrupted comparison is complete for fewer seeds."""
    problem_names = [problem.name for problem in request.problems] or ["images"]
    return [
        SearchKey(problem_name, label, seed)
        for seed in range(request.seed_count)
        for problem_name in problem_names
        for label in request.searchers
    ]


def _prepare_problems(
    request: ComparisonRequest,
    scaling_config: ScalingConfig,
    directory: ComparisonDirectory,
    terminal: Terminal,
) -> tuple[Sequence[Problem], dict[str, bytes]]:
    """Return the problems, and the content of the files that describe them, by file name."""
    if request.kind != "images":
        return request.problems, {}
    from bubblenet.benchmark.image_problem import create_image_problem

    search_scaling = replace(scaling_config, worker_count=request.simulated_workers)
    problem, files = create_image_problem(
        request.resolved, request.manifest, search_scaling, directory.read_settings(), terminal
    )
    return [problem], files


def _get_resume_settings(
    request: ComparisonRequest, problems: Sequence[Problem], scaling_config: ScalingConfig | None
) -> Settings:
    """Return the values that must match those of saved searches."""
    settings = request.setup
    for problem in problems:
        settings.update(problem.identity)
    # A worker's resources determine how much training fits into the time limit.
    if scaling_config and request.kind == "images" and request.config.minutes is not None:
        settings["cluster.cpus"] = scaling_config.cpus_per_worker
        settings["cluster.gpus"] = scaling_config.gpus_per_worker
    return settings


def _buffer_until_first_result(records: Iterator[SearchRecord]) -> Iterator[SearchRecord]:
    """Withhold records until one has a result, so that a broken setup writes no output."""
    buffered_records: list[SearchRecord] = []
    for record in records:
        buffered_records.append(record)
        if record.best_params is not None:
            yield from buffered_records
            yield from records
            return
        if len(buffered_records) == MAX_INITIAL_FAILURES:
            break
    errors = [error for record in buffered_records for error in record.errors]
    detail = f"Trials failed with: {errors[0]}" if errors else "Use a larger --minutes."
    raise RunError(
        f"None of the first {len(buffered_records)} searches has a result at the last stage. "
        f"{detail}"
    )


class _ProgressDisplay:
    """Updates the status line after each search, and prints a line every `PROGRESS_INTERVAL_S`."""

    def __init__(self, terminal: Terminal, initial_count: int, total_count: int) -> None:
        self._terminal = terminal
        self._initial_count = initial_count
        self._total_count = total_count
        self._start_time = time.monotonic()
        self._last_print_time = self._start_time
        terminal.set_status("Searching", initial_count / total_count)

    def show_count(self, finished_count: int) -> None:
        now = time.monotonic()
        elapsed_seconds = now - self._start_time
        remaining_count = self._total_count - finished_count
        remaining_seconds = (
            elapsed_seconds / (finished_count - self._initial_count) * remaining_count
        )
        status = f"{finished_count:,} of {self._total_count:,} searches"
        self._terminal.set_status(status, finished_count / self._total_count)
        self._terminal.set_eta(remaining_seconds)
        if remaining_count and now - self._last_print_time > PROGRESS_INTERVAL_S:
            self._terminal.print_message(
                f"{format_duration(elapsed_seconds):>7}  {status}, "
                f"about {format_duration(remaining_seconds)} left"
            )
            self._last_print_time = now
