"""Run a command, and measure the wall time, CPU time and memory of its process tree."""

import subprocess
import time
from contextlib import suppress
from pathlib import Path

import psutil
from arms import ArmFailedError

START_TIME_VARIABLE = "SPEED_BENCHMARK_STARTED"  # Passes the start timestamp to the command.
# The sampling intervals grow so that sampling uses at most these fractions of one core.
MIN_CPU_SAMPLE_INTERVAL_S = 1.0
MAX_CPU_SAMPLE_OVERHEAD = 0.003
MIN_MEMORY_SAMPLE_INTERVAL_S = 5.0
MAX_MEMORY_SAMPLE_OVERHEAD = 0.005


class ProcessTree:
    """A process and every descendant seen so far, including exited and orphaned ones."""

    def __init__(self, pid: int) -> None:
        self._root = psutil.Process(pid)
        self._live_processes = [self._root]
        self._cpu_seconds: dict[psutil.Process, float] = {}

    def sample_cpu_seconds(self) -> float:
        """Refresh the list of descendants, and return their total CPU time."""
        with suppress(psutil.Error):
            self._live_processes = [self._root, *self._root.children(recursive=True)]
        for process in self._live_processes:
            with suppress(psutil.Error):
                times = process.cpu_times()
                self._cpu_seconds[process] = times.user + times.system
        return sum(self._cpu_seconds.values())

    def sample_memory_bytes(self) -> int:
        """Return the total proportional set size of the live processes."""
        total_bytes = 0
        for process in self._live_processes:
            with suppress(psutil.Error):
                total_bytes += process.memory_full_info().pss
        return total_bytes

    def kill_processes(self) -> None:
        self.sample_cpu_seconds()
        for process in self._cpu_seconds:
            with suppress(psutil.Error):
                process.kill()  # psutil raises if the PID has been reused.


def measure_command(
    command: list[str], environment: dict[str, str], directory: Path, timeout_seconds: float
) -> dict:
    """Run `command` in `directory`, and return its resource usage.

    The entry "cpu" lists (elapsed seconds, cumulative CPU seconds) samples.
    """
    log_path = directory / "output.log"
    cpu_samples = [(0.0, 0.0)]
    peak_memory_bytes = 0
    next_memory_sample_time = 0.0
    initial_machine_cpu_seconds = _get_machine_cpu_seconds()
    initial_sampler_cpu_seconds = time.process_time()
    start_time = time.time()
    with log_path.open("wb") as log_file:
        process = subprocess.Popen(
            command,
            cwd=directory,
            env=environment | {START_TIME_VARIABLE: repr(start_time)},
            stdin=subprocess.DEVNULL,
            stdout=log_file,
            stderr=subprocess.STDOUT,
        )
    tree = ProcessTree(process.pid)
    try:
        while process.poll() is None:
            elapsed_seconds = time.time() - start_time
            if elapsed_seconds > timeout_seconds:
                raise ArmFailedError(f"timed out after {timeout_seconds:.0f} s; see {log_path}")
            sample_start = time.process_time()
            cpu_samples.append((elapsed_seconds, tree.sample_cpu_seconds()))
            cpu_interval = (time.process_time() - sample_start) / MAX_CPU_SAMPLE_OVERHEAD
            if elapsed_seconds >= next_memory_sample_time:
                sample_start = time.process_time()
                peak_memory_bytes = max(peak_memory_bytes, tree.sample_memory_bytes())
                memory_interval = (time.process_time() - sample_start) / MAX_MEMORY_SAMPLE_OVERHEAD
                memory_interval = max(MIN_MEMORY_SAMPLE_INTERVAL_S, memory_interval)
                next_memory_sample_time = elapsed_seconds + memory_interval
            with suppress(subprocess.TimeoutExpired):
                process.wait(max(MIN_CPU_SAMPLE_INTERVAL_S, cpu_interval))
        total_seconds = time.time() - start_time
    finally:
        tree.kill_processes()  # Leftover processes would slow down the next arm.
        process.wait()
    if process.returncode:
        raise ArmFailedError(f"exited with status {process.returncode}; see {log_path}")
    machine_cpu_seconds = _get_machine_cpu_seconds() - initial_machine_cpu_seconds
    return {
        "started": start_time,
        "seconds": total_seconds,
        "cpu": cpu_samples,
        "peak_memory_gb": peak_memory_bytes / 1e9,
        "sampling_cores": (time.process_time() - initial_sampler_cpu_seconds) / total_seconds,
        "other_cores": max(machine_cpu_seconds - cpu_samples[-1][1], 0) / total_seconds,
    }


def compute_cpu_utilisation(usage: dict, core_count: int, start_seconds: float = 0.0) -> float:
    """Return the fraction of the cores that the process tree used after `start_seconds`."""
    earlier_samples = [sample for sample in usage["cpu"] if sample[0] <= start_seconds]
    sample_time, initial_cpu_seconds = earlier_samples[-1]
    cpu_seconds = usage["cpu"][-1][1] - initial_cpu_seconds
    return cpu_seconds / (core_count * (usage["seconds"] - sample_time))


def _get_machine_cpu_seconds() -> float:
    times = psutil.cpu_times()
    return times.user + times.nice + times.system + times.steal
