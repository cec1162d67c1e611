"""Run a Ray Tune baseline: a timed search, followed by untimed scoring of its checkpoints."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from arms import ARMS, CURVE_MINUTES, ArmFailedError
from job import Job
from machine import build_environment
from PIL import Image
from resource_usage import measure_command

from bubblenet.config.layers import load_settings
from bubblenet.config.validation import validate_config

SETTING_BY_PARAMETER = {
    "lr": "train.lr",
    "weight_decay": "train.weight_decay",
    "dropout": "model.dropout",
    "strength": "augment.strength",
}


def run_job(job: Job) -> dict:
    """Run the search in a subprocess, and return its resource usage."""
    _check_bit_depth(job)
    is_tuned = job.arm == "tuned"
    task = {  # The search receives no test image.
        "tuned": is_tuned,
        "backbone": ARMS[job.arm].backbone,
        "seed": job.seed,
        "threads": max(job.core_count // 2, 1),
        "marks": [60 * minutes * job.scale for minutes in CURVE_MINUTES],
        "first": get_first_candidate() if is_tuned else None,
        "classes": len(job.split.classes),
        "train": job.split.list_examples("train"),
        "val": job.split.list_examples("val"),
    }
    (job.working_directory / "task.json").write_text(json.dumps(task))
    command = [sys.executable, "-m", "baseline.search"]
    environment = _build_baseline_environment()
    return measure_command(command, environment, job.working_directory, job.timeout_seconds)


def collect_results(job: Job, usage: dict) -> tuple[dict, np.ndarray]:
    """Return the search's metadata, and the test probabilities at each point of its curve."""
    directory = job.working_directory
    (directory / "test.json").write_text(json.dumps(job.split.list_examples("test")))
    command = [sys.executable, "-m", "baseline.score"]
    process = subprocess.run(command, cwd=directory, env=_build_baseline_environment())
    if process.returncode:
        raise ArmFailedError(f"baseline.score exited with status {process.returncode}")
    return json.loads((directory / "search.json").read_text()), np.load(directory / "test.npy")


def get_first_candidate() -> dict[str, float]:
    """Return the first candidate of bubblenet's default search, by baseline parameter name."""
    config = validate_config(load_settings(None, {"model.backbone": ARMS["bubblenet-15"].backbone}))
    config = config.with_params(next(iter(config.search.starts), {}))
    return {name: float(config.get_setting(key)) for name, key in SETTING_BY_PARAMETER.items()}


def _build_baseline_environment() -> dict[str, str]:
    import_paths = [str(Path(__file__).resolve().parent), os.environ.get("PYTHONPATH")]
    return build_environment(PYTHONPATH=os.pathsep.join(filter(None, import_paths)))


def _check_bit_depth(job: Job) -> None:
    """Reject images above 8 bits: Pillow would clip them silently and handicap the baseline."""
    for sample in job.split.samples:
        with Image.open(sample.path) as image:
            if image.mode.startswith(("I", "F")):
                raise ArmFailedError(
                    f"the baselines need 8-bit images, but {sample.path} has mode {image.mode}"
                )
