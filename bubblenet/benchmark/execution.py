"""Run a comparison's searches on an `Executor`."""

import math
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager

from bubblenet.benchmark.request import ComparisonRequest
from bubblenet.benchmark.search import SearchSimulator
from bubblenet.cluster.fork_server import start_fork_server_if_needed
from bubblenet.cluster.local import FunctionCallError, SerializationError
from bubblenet.config.schema import Config
from bubblenet.errors import InputError, RunError
from bubblenet.experiment.executor import Executor, create_executor
from bubblenet.storage.comparison import SearchKey, SearchRecord

RAY_OVERHEAD_S = 15.0  # For Ray and its workers to start, import the searchers and shut down.
WORKER_MODULES = ("bubblenet.cluster.actor_run", "bubblenet.benchmark.search")
IMAGE_WORKER_MODULES = (*WORKER_MODULES, "bubblenet.benchmark.image_problem")


@contextmanager
def open_executor(
    request: ComparisonRequest, search_count: int, warn: Callable[[str], None]
) -> Iterator[Executor]:
    """Yield a connected executor, each of whose workers runs one whole search at a time."""
    requested_gpus = request.config.cluster.requested_gpus
    if len(set(requested_gpus)) > 1 or max(requested_gpus, default=0) > 1:
        raise InputError(
            "cluster.gpus must be a single number <= 1, because a search runs in one process, "
            f"got {request.config.cluster.gpus}."
        )
    uses_torch = request.kind == "images" or any(requested_gpus)
    config = _create_executor_config(request, search_count, uses_torch)
    modules = IMAGE_WORKER_MODULES if request.kind == "images" else WORKER_MODULES
    with (
        start_fork_server_if_needed(config, modules) as fork_server,
        create_executor(config, fork_server, warn) as executor,
    ):
        # Records return through the driver, so the nodes need no access to the output directory.
        executor.connect(None, cpu_bound=False, uses_torch=uses_torch)
        yield executor


def run_searches(
    executor: Executor, simulator: SearchSimulator, keys: list[SearchKey], start_in_process: bool
) -> Generator[SearchRecord]:
    """Yield the record of each search as it finishes.

    If `start_in_process` is set, searches run in this process until starting Ray would save time.
    """
    if start_in_process:
        keys = yield from _run_until_break_even(
            simulator, keys, executor.scaling_config.worker_count
        )
        if not keys:
            return
    try:
        yield from executor.map_unordered(simulator.run_search, keys)
    except SerializationError as error:
        raise InputError(
            f"The function, its space or a searcher cannot be sent to Ray's workers: {error}. "
            "Define it at the top level of a module, or pass --no-ray (ray=False in Python)."
        ) from None
    except FunctionCallError as error:
        key = error.item
        raise RunError(
            f"The search of {key.task} by {key.searcher} with seed {key.seed} failed: "
            f"{error.cause.rstrip('.')}. Finished searches are saved. Rerun the command with "
            "--no-ray to run the others in this process."
        ) from None


def _create_executor_config(
    request: ComparisonRequest, search_count: int, uses_torch: bool
) -> Config:
    settings = request.config.cluster
    if not uses_torch:
        settings = settings.model_copy(
            update={
                "workers": settings.workers if settings.ray else 1,
                "cpus": settings.cpus or 1,
                "gpus": 0.0,
            }
        )
    # A function sends no heartbeat during a call, and one call may legitimately take hours.
    if request.kind == "function" and not request.resolved.is_set("cluster.stall_minutes"):
        settings = settings.model_copy(update={"stall_minutes": math.inf})
    # The executor starts at most one worker for each of `trials`, and here a job is a search.
    return request.config.model_copy(update={"cluster": settings, "trials": search_count})


def _run_until_break_even(
    simulator: SearchSimulator, keys: list[SearchKey], worker_count: int
) -> Generator[SearchRecord, None, list[SearchKey]]:
    """Run searches in this process until Ray would save `RAY_OVERHEAD_S`. Returns the rest."""
    start_time = time.perf_counter()
    for finished_count, key in enumerate(keys, start=1):
        yield simulator.run_search(key)
        seconds_per_search = (time.perf_counter() - start_time) / finished_count
        serial_seconds = seconds_per_search * (len(keys) - finished_count)
        if serial_seconds - serial_seconds / worker_count > RAY_OVERHEAD_S:
            return keys[finished_count:]
    return []
