"""Detect the local GPUs, or the reason why torch cannot use them."""

import re
import warnings
from dataclasses import dataclass

MIN_DRIVER_VERSIONS = {"12": 525, "13": 580}  # By CUDA major version, on Linux.
TORCH_BUILDS_URL = "https://pytorch.org/get-started/locally/"


@dataclass(frozen=True)
class GpuStatus:
    """The result of `detect_gpus`."""

    count: int = 0  # Usable GPUs.
    min_memory_bytes: int = 0  # The memory of the smallest GPU.
    problem: str | None = None  # Cause and remedy, if there are GPUs that torch cannot use.


def detect_gpus() -> GpuStatus:
    """Return the count and memory of the GPUs that torch can use.

    This creates no CUDA context, which would block the workers in exclusive-process mode.
    """
    import torch

    build = f"torch {torch.__version__}"
    with warnings.catch_warnings(action="ignore"):  # torch warns about the same problems.
        try:
            indices = range(torch.cuda.device_count())
            gpus = [torch.cuda.get_device_properties(index) for index in indices]
        except (RuntimeError, AssertionError) as error:
            return GpuStatus(
                problem=_describe_initialization_failure(build, torch.version.cuda, error)
            )
        architectures = re.findall(
            r"sm_(\d+)", " ".join(torch.cuda.get_arch_list() if gpus else [])
        )
    min_capability = min(map(int, architectures), default=0)
    for gpu in gpus:
        if 10 * gpu.major + gpu.minor < min_capability:
            return GpuStatus(
                problem=f"The GPU cannot be used: {build} needs compute capability "
                f"{min_capability / 10}, and {gpu.name} has {gpu.major}.{gpu.minor}. "
                f"Install a build of torch for an older CUDA ({TORCH_BUILDS_URL})."
            )
    return GpuStatus(len(gpus), min((gpu.total_memory for gpu in gpus), default=0))


def _describe_initialization_failure(build: str, cuda_version: str | None, error: Exception) -> str:
    cause = str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")
    driver_version = MIN_DRIVER_VERSIONS.get((cuda_version or "").partition(".")[0])
    driver = f"NVIDIA driver {driver_version} or newer" if driver_version else "a compatible driver"
    return (
        f"The GPU cannot be used: {cause}. {build} is built for CUDA {cuda_version}, and needs "
        f"{driver}. Update the driver, or install a build of torch that supports it "
        f"({TORCH_BUILDS_URL})."
    )
