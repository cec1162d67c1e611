"""Diagnosis of worker failures."""

import re
from pathlib import Path

import ray
from ray.exceptions import ActorUnavailableError, RayActorError

from bubblenet.cluster.job_queue import WorkerInfo
from bubblenet.cluster.nodes import run_on_node
from bubblenet.errors import InputError, RunError

STDERR_TAIL_BYTES = 2**15
LOG_FETCH_TIMEOUT_S = 10
MAX_CRASH_MESSAGE_LENGTH = 300
_CRASH_PATTERN = re.compile(r"Fatal Python error: .*|(?<=what\(\):).*|SIG[A-Z]+ received")


def describe_worker_failure(
    error: BaseException | None, info: WorkerInfo | None, is_node_alive: bool
) -> str:
    """Return the cause of a worker's exit as a clause without a final period."""
    if not is_node_alive:
        return "its node left the cluster"
    if isinstance(error, InputError | RunError):
        return str(error).rstrip(".")
    if isinstance(error, ray.exceptions.OutOfMemoryError) or (
        isinstance(error, RayActorError) and "low on memory" in str(error)  # Ray's own wording.
    ):
        return "Ray killed it because its node was low on memory"
    if isinstance(error, ActorUnavailableError):
        return "it stopped responding, probably because its node failed"
    if error is not None and not isinstance(error, RayActorError):
        error = getattr(error, "cause", None) or error  # Unwrap the error of a remote task.
        first_line = str(error).strip().partition("\n")[0]
        return f"{type(error).__name__}: {first_line}"
    crash_lines = _CRASH_PATTERN.findall(_fetch_stderr_tail(info)) if info is not None else []
    if crash_lines:
        message = "; ".join(dict.fromkeys(line.strip() for line in crash_lines))
        return f"it crashed: {message[:MAX_CRASH_MESSAGE_LENGTH]}"
    return "its process exited or was killed, possibly for lack of memory"


def _fetch_stderr_tail(info: WorkerInfo) -> str:
    try:
        tail = run_on_node(info.node_id, _read_file_tail, info.stderr_path)
        return ray.get(tail, timeout=LOG_FETCH_TIMEOUT_S)
    except ray.exceptions.RayError:
        return ""


def _read_file_tail(path: str) -> str:
    with Path(path).open("rb") as file:
        file.seek(max(Path(path).stat().st_size - STDERR_TAIL_BYTES, 0))
        return file.read().decode(errors="replace")
