"""Measure a run's start-up time, and the fraction of its time limit that it uses.

Usage:
    python benchmarks/time_limit.py labels.csv start --baseline DIRECTORY
    python benchmarks/time_limit.py labels.csv limit [--minutes 5] [--busy-seconds 120]

`start` interrupts each run after its first stage. It alternates between this checkout and the one
in DIRECTORY, after one run of each to fill the cache. `limit` makes one complete run, while another
process occupies a core for the first --busy-seconds.
"""

import argparse
import csv
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
BUSY_LOOP_SCRIPT = "import sys, time\nwhile time.time() < float(sys.argv[1]): pass"


def start_run(checkout, options, output_directory, **streams):
    command = [sys.executable, "-m", "bubblenet", "run", "--data", options.data.resolve()]
    command += ["--out", output_directory, "--minutes", str(options.minutes)]
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    return subprocess.Popen(command, cwd=checkout, env=environment, **streams)


def read_trials(output_directory):
    path = output_directory / "trials.csv"
    return list(csv.DictReader(path.read_text("utf-8").splitlines())) if path.exists() else []


def measure_startup_seconds(checkout, options):
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory) / "run"
        with start_run(checkout, options, directory, stdout=subprocess.DEVNULL) as process:
            while not (rows := read_trials(directory)):
                if process.poll() is not None:
                    sys.exit(f"The run in {checkout} ended before its first stage.")
                time.sleep(0.5)
            process.send_signal(signal.SIGTERM)
    return min(float(row["started"]) for row in rows)


def compare_startup_times(options):
    for repetition in range(options.repeats + 1):
        current_seconds = measure_startup_seconds(CHECKOUT, options)
        baseline_seconds = measure_startup_seconds(options.baseline, options)
        label = "Warm cache" if repetition else "Cold cache"
        print(
            f"{label}: {current_seconds:.1f} s against {baseline_seconds:.1f} s "
            f"({current_seconds / baseline_seconds:.2f})",
            flush=True,
        )


def measure_time_limit_usage(options):
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory) / "run"
        start_time = time.time()
        busy_until = str(start_time + options.busy_seconds)
        with subprocess.Popen([sys.executable, "-c", BUSY_LOOP_SCRIPT, busy_until]):
            start_run(CHECKOUT, options, directory).wait()
            elapsed_seconds = time.time() - start_time
        test_scores = json.loads((directory / "summary.json").read_bytes())["test"]
        rows = read_trials(directory)
    print(
        f"Trained from {rows[0]['started']} s to {rows[-1]['finished']} s, and ended after "
        f"{elapsed_seconds:.0f} s: {elapsed_seconds / options.minutes / 60:.1%} of the limit. "
        f"Test accuracy {test_scores['accuracy']:.1%}, log loss {test_scores['log_loss']:.3f}."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("measure", choices=["start", "limit"])
    parser.add_argument("--baseline", type=lambda path: Path(path).resolve(), default=CHECKOUT)
    parser.add_argument("--minutes", type=float, default=5)
    parser.add_argument("--busy-seconds", type=float, default=0)
    parser.add_argument("--repeats", type=int, default=2)
    options = parser.parse_args()
    if options.measure == "start":
        compare_startup_times(options)
    else:
        measure_time_limit_usage(options)


if __name__ == "__main__":
    main()
