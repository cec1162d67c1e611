"""A task whose jobs train nothing, for testing the engine with real files and the real journal."""

import random
import time
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass
from unittest.mock import patch

import numpy as np
import torch
from torch import nn

from bubblenet.config.resolved import load_config
from bubblenet.data.dataset import SealedTestSet
from bubblenet.data.manifest import Manifest
from bubblenet.experiment.clock import RunClock
from bubblenet.experiment.executor import LocalExecutor
from bubblenet.experiment.multi_fidelity import MultiFidelitySearch
from bubblenet.experiment.preparation import PreparationContext, PreparedData, Score
from bubblenet.experiment.result_writer import create_summary
from bubblenet.experiment.resume import ResumeValidator
from bubblenet.experiment.search_runner import RunContext
from bubblenet.experiment.split_summary import summarize_split
from bubblenet.experiment.task import Task
from bubblenet.report.result.presenter import Presenter
from bubblenet.report.terminal import Terminal
from bubblenet.storage.backend import Storage
from bubblenet.storage.directories import RunDirectory
from bubblenet.storage.journal import Journal
from bubblenet.storage.stages import get_checkpoint_name
from bubblenet.tasks.classification.settings import SETTINGS
from bubblenet.train.checkpoints import deserialize_checkpoint, serialize_checkpoint
from bubblenet.train.job_result import JobResult
from bubblenet.train.workload import Workload

FAKE_SETTINGS = {
    "stages.sizes": [16, 24, 32],
    "stages.epochs": 1,
    "search.searcher": "random",
    "search.space": {"train.lr": {"low": 1e-4, "high": 1e-1, "log": True}},
    "search.starts": [],
    "cluster.ray": False,
    "cluster.cpus": 1,
    "report.figures": False,
}
ARRAY_LENGTH = 256  # Of the weights and of the outputs, so that most of each file is data.


def ignore_job(job):
    """The default job hook. Another hook can record a job, or raise to make it fail."""


class FakeJobRunner:
    """Uses checkpoints as a trainer does. The loss is a pseudorandom function of the job."""

    def __init__(self, workload, job, device, heartbeat, distributed):
        self._storage = Storage(workload.checkpoint_directory)
        self._job_hook = workload.data
        self._job = job

    def run(self):
        start_time = time.time()
        job = self._job
        self._job_hook(job)
        if job.stage > 0:
            previous_name = get_checkpoint_name(job.trial, job.stage - 1)
            deserialize_checkpoint(self._storage.read(previous_name))
        loss = random.Random(f"{job.params} {job.stage}").random()
        checkpoint = serialize_checkpoint(nn.ParameterList([torch.full([ARRAY_LENGTH], loss)]))
        self._storage.write(get_checkpoint_name(job.trial, job.stage), checkpoint)
        return JobResult(start_time, time.time(), validation_outputs=np.full(ARRAY_LENGTH, loss))


@dataclass(frozen=True)
class FakePreparedData(PreparedData):
    job_hook: Callable

    def create_workload(self, checkpoint_directory):
        runner = "fake_task:FakeJobRunner"
        return Workload(self.config, self.job_hook, checkpoint_directory, {}, runner=runner)

    @property
    def scorer(self):
        return lambda outputs: Score(float(outputs[0]), None, 1 - float(outputs[0]))


class FakePresenter(Presenter):
    def format_headline(self, summary):
        return f"Validation loss: {summary['val']['loss']:.3f}"


class FakeTask(Task):
    """Stands in for classification. It has no samples, and calls `job_hook` before each job."""

    settings = SETTINGS
    presenter = FakePresenter()

    def __init__(self, job_hook=ignore_job):
        self.job_hook = job_hook

    def prepare(self, manifest, context):
        validator = ResumeValidator(context)
        config = validator.apply_defaults()
        validator.check_data([])
        validator.start_run()
        data_summary = summarize_split(config, manifest, [])
        return FakePreparedData(config, SealedTestSet([]), data_summary, self.job_hook)

    def finalize(self, prepared, search, context):
        members, outputs = search.load_intact_members()
        context.run_directory.model.mkdir(exist_ok=True)
        scores = {"loss": float(outputs.mean())}
        if prepared.config.open_test:
            prepared.test.open(context.record_test_opening)
        return create_summary(
            "run",
            SETTINGS.name,
            [],
            prepared.data_summary,
            val=scores,
            test=scores if prepared.config.open_test else None,
            test_opened=context.count_test_openings(),
            objective=prepared.config.objective,
            ensemble=[{"trial": member.trial, "stage": member.stage} for member in members],
            search=search.summarize_search(),
        )


def load_fake_config(settings):
    return load_config(None, FAKE_SETTINGS | dict(settings))


def create_fake_search(out, settings=(), job_hook=ignore_job, callbacks=()):
    """Return a search of 4 trials by default, restored from the journal in `out`."""
    resolved = load_fake_config({"trials": 4} | dict(settings))
    out.mkdir(exist_ok=True)
    run_directory = RunDirectory(out)
    journal = run_directory.open_journal()
    terminal = Terminal(quiet=True)
    executor = LocalExecutor(resolved.config, terminal.print_warning)
    executor.connect(run_directory.storage, cpu_bound=False, uses_torch=False)
    prepared = FakeTask(job_hook).prepare(
        Manifest([], None),
        PreparationContext(resolved, executor.scaling_config, run_directory, journal, terminal),
    )
    clock = RunClock(journal.elapsed_seconds, time.time())
    context = RunContext(run_directory, journal, clock, executor, callbacks)
    return MultiFidelitySearch(prepared, context)


def run_fake_search(out, settings=(), job_hook=ignore_job, callbacks=()):
    """Run or resume the search in `out` to its end, and return it."""
    search = create_fake_search(out, settings, job_hook, callbacks)
    if not search.has_ended:
        search.start_search()
        executor = search.context.executor
        executor.run_schedule(search.scheduler, search.record_result, search.create_workload())
        search.end_search()
    return search


@contextmanager
def interrupt_after_events(event_count, event_type=object):
    """Raise KeyboardInterrupt once the journal has `event_count` events of `event_type`."""
    append_event = Journal.append

    def append_and_interrupt(journal, event):
        append_event(journal, event)
        if isinstance(event, event_type) and len(journal.get_events(event_type)) == event_count:
            raise KeyboardInterrupt

    with patch.object(Journal, "append", append_and_interrupt):
        yield


def corrupt_files(paths):
    """Flip one bit of the data in each file, and return the files' (trial, stage) keys."""
    keys = set()
    for path in paths:
        content = bytearray(path.read_bytes())
        content[-400] ^= 1
        path.write_bytes(content)
        keys.add(tuple(map(int, path.stem.split("-"))))
    return keys
