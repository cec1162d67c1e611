"""A client for the Ray Jobs API. Only the port of the cluster's dashboard must be reachable."""

import asyncio
import json
import logging
import os
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO
from unittest.mock import patch

import aiohttp
import ray
from ray._private.ray_constants import WORKER_PROCESS_SETUP_HOOK_ENV_VAR
from ray._private.runtime_env.constants import RAY_JOB_CONFIG_JSON_ENV_VAR
from ray.job_submission import JobDetails, JobSubmissionClient

from bubblenet.errors import InputError, RunError

DASHBOARD_PORT_SUFFIX = ":8265"
STATUS_POLL_INTERVAL_S = 0.5
DOWNLOAD_CHUNK_BYTES = 2**20
MAX_ERROR_LENGTH = 300
JOB_ENVIRONMENT = {
    "RAY_JOB_STOP_WAIT_TIME_S": "30",
    # Passed as a job option, the hook would not run in the process that starts the entrypoint.
    WORKER_PROCESS_SETUP_HOOK_ENV_VAR: "bubblenet.cluster.job_setup.prepend_python_to_path",
}
_CLIENT_LOGGERS = ("ray", "ray.dashboard.modules.dashboard_sdk", JobSubmissionClient.__module__)
_DASHBOARD_ERRORS = (OSError, RuntimeError, aiohttp.ClientError, ray.exceptions.RayError)


class JobClient:
    """Submits and controls the Ray jobs of one run.

    Args:
        address: The address of the cluster's dashboard.
        prefix: The prefix of the submission IDs of this run's jobs.

    Raises:
        InputError: If `address` contains credentials, or the dashboard cannot be used.
    """

    def __init__(self, address: str, prefix: str) -> None:
        if "@" in address:
            raise InputError("--address must not contain credentials. Set RAY_AUTH_TOKEN instead.")
        if "://" not in address and address.endswith(DASHBOARD_PORT_SUFFIX):
            address = f"http://{address}"
        self._prefix = prefix
        for logger_name in _CLIENT_LOGGERS:
            logging.getLogger(logger_name).setLevel(logging.ERROR)
        try:
            # RAY_ADDRESS would otherwise override the argument.
            with patch.dict(os.environ, RAY_API_SERVER_ADDRESS=address):
                self._client = JobSubmissionClient(address)
                self.get_running_job()
        except (*_DASHBOARD_ERRORS, ValueError) as error:
            raise InputError(
                f"Cannot use Ray's dashboard at {address}: {_format_error(error)} "
                "Forward its port first, as 'ray dashboard cluster.yaml' does, and put the "
                "cluster's token in ~/.ray/auth_token or RAY_AUTH_TOKEN."
            ) from None

    def get_running_job(self) -> JobDetails | None:
        """Return this run's unfinished job, if it has one."""
        for job in self._client.list_jobs():
            if str(job.submission_id).startswith(self._prefix) and not job.status.is_terminal():
                return job
        return None

    def submit_job(self, command: str, files: Path, metadata: dict[str, str]) -> str:
        """Run `bubblenet COMMAND ID` in a copy of the directory `files`, and return the ID."""
        submission_id = f"{self._prefix}-{secrets.token_hex(4)}"
        with _translate_dashboard_errors():
            return self._client.submit_job(
                submission_id=submission_id,
                entrypoint=f"python -m bubblenet {command} {submission_id}",
                metadata=metadata,
                runtime_env={"working_dir": str(files), "env_vars": JOB_ENVIRONMENT},
            )

    def stream_logs(self, submission_id: str, on_output: Callable[[str], None]) -> JobDetails:
        """Pass all of a job's output to `on_output`, and return the job when it has finished."""

        async def forward_output() -> None:
            async for text in self._client.tail_job_logs(submission_id):
                on_output(text)

        with _translate_dashboard_errors():
            asyncio.run(forward_output())
            return self._wait_for_job(submission_id)

    def stop_job(self, submission_id: str) -> None:
        """Stop a job, and wait until it has exited."""
        with _translate_dashboard_errors():
            self._client.stop_job(submission_id)
            self._wait_for_job(submission_id)

    def download_file(self, job: JobDetails, name: str, file: IO[bytes]) -> None:
        """Copy the file `name`, which `job` wrote to `get_download_directory()`, into `file`."""
        # Ray's `get_log` would query a second port of the head for the dashboard's address.
        query = {"node_id": job.driver_node_id, "filename": name, "lines": -1}
        with _translate_dashboard_errors():
            response = self._client._do_request(
                "GET", "/api/v0/logs/file", params=query, stream=True
            )
            response.raise_for_status()
            file.writelines(response.iter_content(DOWNLOAD_CHUNK_BYTES))

    def _wait_for_job(self, submission_id: str) -> JobDetails:
        while True:
            job = self._client.get_job_info(submission_id)
            if job.status.is_terminal():
                return job
            time.sleep(STATUS_POLL_INTERVAL_S)


def clear_job_runtime_env() -> None:
    """Keep other nodes from unpacking a job's files. Call this in the job, before `ray.init`."""
    job_config = json.loads(os.environ[RAY_JOB_CONFIG_JSON_ENV_VAR])
    os.environ[RAY_JOB_CONFIG_JSON_ENV_VAR] = json.dumps(job_config | {"runtime_env": {}})


def get_download_directory() -> Path:
    """Return the only directory whose files the dashboard serves. Call this in a job."""
    return Path(ray._private.worker.global_worker.node.get_logs_dir_path())


def _format_error(error: Exception) -> str:
    return " ".join(str(error).split())[:MAX_ERROR_LENGTH]


@contextmanager
def _translate_dashboard_errors() -> Iterator[None]:
    try:
        yield
    except _DASHBOARD_ERRORS as error:
        raise RunError(
            f"A request to the cluster's dashboard failed: {_format_error(error)} Rerun the "
            "command to reattach to the job, or to resume the run if the job has ended."
        ) from None
