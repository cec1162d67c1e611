"""Run the speed benchmark's arms in sequence. Rerunning skips the arms that have a result."""

import argparse
import json
import shutil
import signal
import subprocess
import sys
import time
import traceback
from pathlib import Path

import baseline_arm
import bubblenet_arm
from arms import ARMS, DEFAULT_ARMS, ArmFailedError
from job import Job
from machine import build_environment, collect_provenance, describe_processor
from resource_usage import compute_cpu_utilisation
from results import Result, find_mismatched_keys, load_results, round_float, save_result
from splits import create_split

from bubblenet.config.layers import load_settings
from bubblenet.config.validation import validate_config
from bubblenet.files import to_absolute_path, write_text

MAX_KEPT_FILE_BYTES = 2**20  # Larger working files are deleted after an arm; logs and tables stay.
SAVED_USAGE_KEYS = ("seconds", "peak_memory_gb", "sampling_cores", "other_cores")
DOWNLOAD_SCRIPT = (
    "import sys, timm; [timm.create_model(name, pretrained=True) for name in sys.argv[1:]]"
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=to_absolute_path, help="A table of path, label and patient.")
    parser.add_argument("--out", type=to_absolute_path, required=True)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=DEFAULT_ARMS)
    parser.add_argument("--scale", type=round_float, default=1.0, help="Scales every time limit.")
    options = parser.parse_args()
    if not options.table.is_file():
        parser.error(f"table must be a file, got {options.table}")
    if not options.scale > 0:
        parser.error(f"--scale must be > 0, got {options.scale}")
    # SIGTERM raises KeyboardInterrupt, so that the running arm's processes are killed too.
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    pending_arms = _find_pending_arms(options)
    if pending_arms:
        _download_weights({arm for arms in pending_arms.values() for arm in arms})
        (options.out / "work").mkdir(parents=True, exist_ok=True)
        (options.out / "work" / ".gitignore").write_text("*\n")
    for seed, arms in pending_arms.items():
        _run_seed(options, seed, arms)
    if failed_arms := _find_pending_arms(options):
        sys.exit(f"These arms have no result, by seed: {failed_arms}")
    _log_message(f"All results are in {options.out}")


def _find_pending_arms(options: argparse.Namespace) -> dict[int, list[str]]:
    """Return the requested arms that have no result, by seed."""
    results_by_arm = load_results(options.out)
    requested_arms = dict.fromkeys(options.arms)
    pending_arms = {}
    for seed in options.seeds:
        if arms := [arm for arm in requested_arms if seed not in results_by_arm.get(arm, {})]:
            pending_arms[seed] = arms
    return pending_arms


def _download_weights(arms: set[str]) -> None:
    default_backbone = validate_config(load_settings(None, {})).model.backbone
    backbones = {ARMS[arm].backbone or default_backbone for arm in arms}
    command = [sys.executable, "-c", DOWNLOAD_SCRIPT, *backbones]
    # Try offline first, so that the network is used only if weights are missing.
    if subprocess.run(command, env=build_environment(), capture_output=True).returncode:
        subprocess.run(command, check=True)


def _run_seed(options: argparse.Namespace, seed: int, arms: list[str]) -> None:
    seed_directory = options.out / "work" / f"seed-{seed}"
    audit_cache = options.out / "work" / "audit-cache"
    _log_message(f"Seed {seed}: splitting")
    try:
        split = create_split(options.table, seed, seed_directory / "audit", audit_cache)
    except ArmFailedError as error:
        _log_message(f"Seed {seed} FAILED: {error}")
        return
    core_count = describe_processor()["cores"]
    for arm in arms:
        job = Job(arm, seed, options.scale, core_count, options.table, split, seed_directory / arm)
        try:
            _run_arm(job, options.out)
        except Exception as error:  # One failure must not cancel the remaining hours of arms.
            if not isinstance(error, ArmFailedError):
                traceback.print_exc()
            _log_message(f"Seed {seed}, {arm} FAILED: {error}")


def _run_arm(job: Job, output_directory: Path) -> None:
    runner = baseline_arm if ARMS[job.arm].is_baseline else bubblenet_arm
    directory = job.working_directory
    # The measurement is saved separately, so that a scoring failure does not repeat the timed run.
    measurement_path = directory / "timed.json"
    if measurement_path.exists():
        metadata, usage = json.loads(measurement_path.read_text())
        if metadata["split"] != job.split.digest or metadata["scale"] != job.scale:
            raise ArmFailedError(f"{directory} has a run with another split or scale; delete it")
        _check_comparability(metadata, output_directory)
    else:
        metadata = {"arm": job.arm, "seed": job.seed, "scale": job.scale, "split": job.split.digest}
        metadata |= collect_provenance()
        _check_comparability(metadata, output_directory)
        shutil.rmtree(directory, ignore_errors=True)  # A resumed run would get extra time.
        directory.mkdir(parents=True)
        _log_message(f"Seed {job.seed}, {job.arm}: running for {job.budget_seconds / 60:g} min")
        usage = runner.run_job(job)
        write_text(measurement_path, json.dumps([metadata, usage]))
    arm_metadata, probabilities = runner.collect_results(job, usage)
    metadata |= {key: usage[key] for key in SAVED_USAGE_KEYS}
    metadata["cpu_utilisation"] = compute_cpu_utilisation(usage, metadata["processor"]["cores"])
    result = Result(metadata | arm_metadata, probabilities, **job.split.encode_test_set())
    save_result(output_directory, result)
    measurement_path.unlink()
    _delete_large_files(directory)
    accuracy, log_loss = result.scores[-1]
    _log_message(f"Seed {job.seed}, {job.arm}: accuracy {accuracy:.1%}, log loss {log_loss:.3f}")


def _check_comparability(metadata: dict, output_directory: Path) -> None:
    for arm, results_by_seed in load_results(output_directory).items():
        saved_result = results_by_seed.get(metadata["seed"])
        if saved_result is None:
            continue
        if keys := find_mismatched_keys(metadata, saved_result.metadata):
            raise ArmFailedError(
                f"this seed's saved {arm} result has a different {' and '.join(keys)}. "
                "Use another --out, or remove the seed's results to repeat them all."
            )


def _delete_large_files(directory: Path) -> None:
    for path in list(directory.rglob("*")):
        if path.is_file() and path.stat().st_size > MAX_KEPT_FILE_BYTES:
            path.unlink()


def _log_message(message: str) -> None:
    print(time.strftime("%H:%M:%S"), message, flush=True)


if __name__ == "__main__":
    main()
