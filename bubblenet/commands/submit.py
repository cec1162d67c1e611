"""The `submit` command: the client that submits a run as a Ray job, and the job's entry point."""

import hashlib
import importlib
import json
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from bubblenet.cluster.connection import attach_to_cluster
from bubblenet.cluster.job_client import JobClient, clear_job_runtime_env, get_download_directory
from bubblenet.cluster.user_code import find_user_modules
from bubblenet.config.resolved import ResolvedConfig
from bubblenet.config.schema import Config
from bubblenet.ensembles.bundle_files import WEIGHTS_PATTERN
from bubblenet.errors import InputError, RunError
from bubblenet.experiment.task import get_stored_task, get_task
from bubblenet.files import (
    replace_atomically,
    to_absolute_path,
    write_bytes,
    write_directory,
    write_text,
)
from bubblenet.storage.backend import parse_bucket_uri
from bubblenet.storage.directories import OutputDirectory
from bubblenet.storage.locking import lock_directory

REQUEST_FILE_NAME = "bubblenet-request.json"  # In the job's working directory.
ORIGIN_FILE_NAME = "origin.txt"  # In the download directory: the location of the run.
JOB_ID_FILE_NAME = ".job"  # In the run directory: the ID of the last job that finished there.
# The other outputs contain image paths and patient IDs, so they stay on the cluster.
# A segmentation report does contain the names of its test cases.
DOWNLOADED_OUTPUTS = (
    "model",
    "tensorboard",
    "tables",
    "figures",
    "config.yaml",
    "trials.csv",
    "report.html",
    "summary.json",
)
MAX_FAILURE_MESSAGE_LENGTH = 500


def submit_job(resolved: ResolvedConfig, out: str, address: str, to: Path | None) -> int:
    """Submit a run or attach to its job, stream the output, and download the results.

    Args:
        resolved: The run's configuration.
        out: The run directory on the cluster: a path or an S3 URI.
        address: The URL of the Ray dashboard.
        to: The local directory for the results. Defaults to the last component of `out`.

    Returns:
        The exit status: 0 on success, 2 if the job rejected its input, and 1 otherwise.

    Raises:
        InputError: A setting is invalid, or `out` or `to` is in use by another run.
        RunError: The job was terminated, or the connection to the dashboard failed.
    """
    config = resolved.config
    run_location = _normalize_location(out)
    get_task(config).check_search(config)
    if config.split.is_cross_validation:
        raise InputError(
            "submit runs one fold per job. Submit each fold with --set split.fold=N and its own "
            "--out."
        )
    request = json.dumps({"out": run_location, "settings": resolved.settings}, default=str)
    destination = to_absolute_path(to or Path(run_location).name)
    is_run_directory = destination.resolve() == Path(run_location).resolve()
    if not is_run_directory:
        with _lock_destination(destination, run_location):
            pass  # Reject an unusable destination before the run starts.
    client = JobClient(address, _compute_job_prefix(run_location))
    submission_id = _attach_or_start_job(client, request, config, run_location)
    job = client.stream_logs(submission_id, _print_output)
    if job.status == "FAILED" and job.driver_exit_code not in (1, 2):
        cause = _format_failure_message(str(job.message))
        raise RunError(f"The job ended early: {cause} Run the same command again to resume.")
    if job.status != "SUCCEEDED":
        return 2 if job.driver_exit_code == 2 else 1
    if (to is None or is_run_directory) and _has_local_results(run_location, submission_id):
        return 0
    with _lock_destination(destination, run_location), tempfile.TemporaryFile() as archive:
        client.download_file(job, f"{submission_id}.zip", archive)
        _extract_results(zipfile.ZipFile(archive), destination, run_location)
    _print_output(f"Downloaded the report, the model and the TensorBoard logs to {destination}\n")
    return 0


def stop_job(out: str, address: str) -> None:
    """Stop the job whose run directory is `out`. Raises InputError if there is none."""
    client = JobClient(address, _compute_job_prefix(_normalize_location(out)))
    job = client.get_running_job()
    if job is None:
        raise InputError(f"The cluster has no running job with --out {out}.")
    client.stop_job(str(job.submission_id))
    _print_output("Stopped. Run the command that submitted the job again to resume.\n")


def run_job(submission_id: str, run_search: Callable[..., Any]) -> None:
    """Run a submitted request on the cluster, and archive the results for download.

    `run_search` is `bubblenet.run`, which this layer cannot import.
    """
    request = json.loads(Path(REQUEST_FILE_NAME).read_bytes())
    clear_job_runtime_env()
    with attach_to_cluster("auto"):
        run_path = run_search(request["settings"], out=request["out"], address="auto").folder
        write_text(run_path / JOB_ID_FILE_NAME, submission_id)
        download_directory = get_download_directory()
        job_prefix = _compute_job_prefix(request["out"])
        for stale_archive in download_directory.glob(f"{job_prefix}-*.zip"):
            stale_archive.unlink()
        _archive_results(run_path, download_directory / f"{submission_id}.zip")


def _attach_or_start_job(client: JobClient, request: str, config: Config, run_location: str) -> str:
    """Return the submission ID of the run's unfinished job, or of a new one."""
    request_digest = hashlib.sha256(request.encode()).hexdigest()
    job = client.get_running_job()
    if job is not None:
        if (job.metadata or {}).get("request") != request_digest:
            raise InputError(
                f"A job with different settings is still running with --out {run_location}. Pass "
                "the same settings to attach to it, or stop it with --stop."
            )
        _print_output(f"Attaching to job {job.submission_id}\n")
        return str(job.submission_id)
    with tempfile.TemporaryDirectory() as temporary_path:
        working_directory = Path(temporary_path)
        (working_directory / REQUEST_FILE_NAME).write_text(request)
        _copy_user_modules(config.custom_code_names, working_directory)
        submission_id = client.submit_job("job", working_directory, {"request": request_digest})
    _print_output(
        f"Submitted job {submission_id}, which writes to {run_location}. Ctrl-C detaches without "
        "stopping it.\n"
    )
    return submission_id


def _copy_user_modules(import_names: list[str], directory: Path) -> None:
    """Copy the modules of custom networks and searchers, and the local modules they import."""
    for import_name in import_names:
        # The module may be installed only on the cluster. If not, the job reports the error.
        with suppress(Exception):
            importlib.import_module(import_name.partition(":")[0])
    for relative_path, source in find_user_modules(import_names).items():
        destination = directory / relative_path
        destination.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, destination)


def _format_failure_message(ray_message: str) -> str:
    """Return Ray's message on one line, without the logs, which have already been streamed."""
    cause = ray_message.partition("last available logs")[0]
    return " ".join(cause.split())[:MAX_FAILURE_MESSAGE_LENGTH]


def _has_local_results(run_location: str, submission_id: str) -> bool:
    """Return whether the job wrote to a file system that this machine also mounts."""
    job_id_path = Path(run_location) / JOB_ID_FILE_NAME
    return job_id_path.exists() and job_id_path.read_text() == submission_id


@contextmanager
def _lock_destination(destination: Path, run_location: str) -> Iterator[None]:
    origin_path = destination / ORIGIN_FILE_NAME
    with lock_directory(destination, origin_path, "download", option="--to"):
        if origin_path.exists():
            origin = origin_path.read_text(encoding="utf-8").strip()
            if origin != run_location:
                raise InputError(
                    f"{destination} contains the results of {origin}. Use another --to."
                )
        yield


def _archive_results(run_path: Path, archive_path: Path) -> None:
    with (
        replace_atomically(archive_path) as temporary_path,
        zipfile.ZipFile(temporary_path, "w") as archive,
    ):
        for name in DOWNLOADED_OUTPUTS:
            output_path = run_path / name
            for path in [output_path, *output_path.rglob("*")]:
                archive.write(path, path.relative_to(run_path))


def _extract_results(archive: zipfile.ZipFile, destination: Path, run_location: str) -> None:
    """Replace the results in `destination`, but only after the whole archive is extracted."""
    from bubblenet.experiment.result_writer import ResultWriter  # Slow to import.
    from bubblenet.report.tensorboard import remove_event_files

    with tempfile.TemporaryDirectory(dir=destination, prefix=".") as temporary_path:
        extracted = OutputDirectory(Path(temporary_path))
        archive.extractall(extracted.path)
        write_text(destination / ORIGIN_FILE_NAME, f"{run_location}\n")
        task = get_stored_task(extracted.read_summary())
        ResultWriter(OutputDirectory(destination)).clear_results(task)
        remove_event_files(destination / "tensorboard")
        model_files = {
            path.name: path.read_bytes() for path in extracted.model.iterdir() if path.is_file()
        }
        write_directory(destination / "model", model_files, WEIGHTS_PATTERN)
        for path in extracted.path.rglob("*"):
            if path.is_file() and path.parent != extracted.model:
                target_path = destination / path.relative_to(extracted.path)
                target_path.parent.mkdir(parents=True, exist_ok=True)
                write_bytes(target_path, path.read_bytes())


def _normalize_location(out: str) -> str:
    return parse_bucket_uri(out) or str(to_absolute_path(out))


def _compute_job_prefix(run_location: str) -> str:
    """Return the prefix of the submission IDs of all jobs that write to `run_location`."""
    return f"bubblenet-{hashlib.sha256(run_location.encode()).hexdigest()[:10]}"


def _print_output(text: str) -> None:
    print(text, end="", flush=True)
