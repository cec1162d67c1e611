"""Describe the hardware and code versions, and build the environment of an arm's process."""

import os
import platform
import subprocess
from importlib.metadata import version
from pathlib import Path

from huggingface_hub.constants import HF_HUB_CACHE

import bubblenet
from bubblenet.hardware import count_usable_cpus, get_usable_memory_bytes

PACKAGES = ("bubblenet", "numpy", "optuna", "pillow", "ray", "timm", "torch", "torchvision")
INSTRUCTION_SETS = {"avx2", "avx512f", "avx512_bf16", "amx_bf16", "bf16", "sve"}


def describe_processor() -> dict:
    """Return the name, model and flags, since VMs report several generations as "AMD EPYC"."""
    first_processor = Path("/proc/cpuinfo").read_text().split("\n\n")[0]
    entries = (line.partition(":") for line in first_processor.splitlines())
    fields = {key.strip(): value.strip() for key, _, value in entries}
    flags = fields.get("flags", fields.get("Features", "")).split()
    return {
        "name": fields.get("model name", platform.machine()),
        "model": [fields[key] for key in ("cpu family", "model", "CPU part") if key in fields],
        "instructions": sorted(INSTRUCTION_SETS.intersection(flags)),
        "cores": count_usable_cpus(),
    }


def collect_provenance() -> dict:
    package_versions = {package: version(package) for package in PACKAGES}
    return {
        "processor": describe_processor(),
        "memory_gib": round(get_usable_memory_bytes() / 2**30, 1),
        "niceness": os.nice(0),
        "versions": {"python": platform.python_version()} | package_versions,
        "commit": _run_git("rev-parse", "HEAD"),
        "uncommitted_changes": bool(_run_git("status", "--porcelain", ".")),
    }


def build_environment(**overrides: str | Path) -> dict[str, str]:
    """Return this process's environment without thread limits, downloads or GPUs."""
    inherited = {
        key: value for key, value in os.environ.items() if not key.endswith("_NUM_THREADS")
    }
    return inherited | {
        "HF_HUB_OFFLINE": "1",  # Network time must not be measured.
        "HF_HUB_CACHE": HF_HUB_CACHE,  # Explicit, because Ray's workers have a different HOME.
        "CUDA_VISIBLE_DEVICES": "",  # The baselines use no GPU, so bubblenet must not either.
        **{key: str(value) for key, value in overrides.items()},
    }


def _run_git(*arguments: str) -> str | None:
    directory = Path(bubblenet.__file__).parent
    process = subprocess.run(["git", *arguments], cwd=directory, capture_output=True, text=True)
    return process.stdout.strip() if process.returncode == 0 else None
