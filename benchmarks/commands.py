"""Measure each command's time and peak memory at three data set sizes.

Usage: python benchmarks/commands.py [--patients 43 430 4300]

The images are phantoms, about seven per patient. The demo's network trains once on a fixed number
of images, so the results show the overhead around training. The baseline is a script that only
imports torch and timm and decodes the files, which every classifier has to do.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from bubblenet.data.imaging.phantoms import generate_phantoms

BASELINE_SCRIPT = (
    "import sys, pathlib, cv2, timm\n"
    "for file in pathlib.Path(sys.argv[1]).rglob('*.png'): cv2.imread(file)"
)


def measure_command(*arguments, cache="", expected_status=0, checkout=None):
    """Run Python with `arguments`, and return the seconds and the main process's peak gigabytes.

    `checkout` is the directory from which bubblenet is imported.
    """
    environment = os.environ | {"BUBBLENET_CACHE": str(cache)}
    if checkout:
        environment["PYTHONPATH"] = str(checkout)
        arguments = ("-P", *arguments)  # -P stops the working directory from shadowing `checkout`.
    start_time = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env=environment,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    _, wait_status, usage = os.wait4(process.pid, 0)
    assert os.waitstatus_to_exitcode(wait_status) == expected_status, arguments
    return time.perf_counter() - start_time, usage.ru_maxrss / 1e6


def benchmark_data_commands(patient_count, directory):
    table = generate_phantoms(directory / "scans", patient_count)
    external_table = generate_phantoms(directory / "other", patient_count, seed=1)
    run_directory = directory / "run"
    run_options = ["--data", table, "--trials", 1, "--set", f"stages.epochs={200 / patient_count}"]
    arguments_by_command = {
        "estimate": ["demo", *run_options],
        "audit": [table, "--out", directory / "audit"],
        "run": ["demo", *run_options, "--out", run_directory],
        "predict": [run_directory, table.parent, "--out", directory / "predictions.csv"],
        "evaluate": [run_directory, external_table, "--out", directory / "external"],
        "ensemble": [run_directory, "--out", directory / "refitted"],
        "report": [run_directory],
    }
    baseline_seconds, _ = measure_command("-c", BASELINE_SCRIPT, table.parent)
    image_count = len(table.read_text().splitlines()) - 1
    print(f"{image_count:,} images; the baseline takes {baseline_seconds:.1f} s")
    for command, arguments in arguments_by_command.items():
        seconds, memory_gb = measure_command(
            "-m", "bubblenet", command, *arguments, cache=directory / "cache"
        )
        ratio = seconds / baseline_seconds
        print(f"  {command:<9} {seconds:6.1f} s  {ratio:5.1f}x  {memory_gb:.1f} GB", flush=True)


def benchmark_startup():
    misspelled_setting = ["run", "--out", "unused", "--set", "train.lrr=1"]
    for arguments, status in ((["--help"], 0), (["recipes"], 0), (misspelled_setting, 2)):
        seconds = min(
            measure_command("-m", "bubblenet", *arguments, expected_status=status)[0]
            for _ in range(3)
        )
        print(f"{' '.join(arguments)}: {seconds:.2f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--patients", type=int, nargs="*", default=[43, 430, 4300])
    options = parser.parse_args()
    benchmark_startup()
    for patient_count in options.patients:
        with tempfile.TemporaryDirectory() as directory:
            benchmark_data_commands(patient_count, Path(directory))


if __name__ == "__main__":
    main()
