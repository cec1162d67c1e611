"""Run one job, as a function of the workload and the job that is independent of Ray."""

import time
import traceback
from collections.abc import Callable
from pkgutil import resolve_name
from typing import TypeVar

import torch

from bubblenet.search.schedulers import Job
from bubblenet.storage.backend import StorageError
from bubblenet.train.checkpoints import CorruptCheckpointError
from bubblenet.train.distributed import SINGLE_PROCESS, DistributedContext
from bubblenet.train.job_result import JobResult
from bubblenet.train.random_state import preserve_random_state
from bubblenet.train.trainer import HeartbeatFn
from bubblenet.train.workload import Workload

T = TypeVar("T")

# A function that a worker runs outside the scheduler.
WorkerFunction = Callable[[Workload, torch.device, HeartbeatFn], T]


def try_run_stage(
    workload: Workload,
    job: Job,
    device: torch.device,
    heartbeat: HeartbeatFn = lambda: 0.0,
    distributed: DistributedContext = SINGLE_PROCESS,
) -> JobResult:
    """Call `run_stage`, and return any exception as a JobResult with `error` set."""
    start_time = time.time()
    try:
        return run_stage(workload, job, device, heartbeat, distributed)
    except (StorageError, torch.distributed.DistError) as error:
        return JobResult(start_time, time.time(), error=str(error), error_source="system")
    except CorruptCheckpointError as error:
        return JobResult(start_time, time.time(), error=str(error), error_source="checkpoint")
    except Exception as error:
        return JobResult(
            start_time,
            time.time(),
            error=f"{type(error).__name__}: {error}",
            error_traceback=traceback.format_exc(),
        )


def run_stage(
    workload: Workload,
    job: Job,
    device: torch.device,
    heartbeat: HeartbeatFn = lambda: 0.0,
    distributed: DistributedContext = SINGLE_PROCESS,
) -> JobResult:
    """Run `job` with the class that `workload.runner` names, and restore torch's random state."""
    runner_type = resolve_name(workload.runner)
    with preserve_random_state(device):
        return runner_type(workload, job, device, heartbeat, distributed).run()
