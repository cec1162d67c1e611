"""Run the default job on Ray, and report its candidates, GPU utilisation and elapsed time.

python benchmarks/gpu/default_job.py [--data labels.csv] [--minutes 4] [OPTION OF run]...

Without --data it runs on phantoms. Utilisation is sampled from nvidia-smi at 5 Hz, from
the start of the first stage to the end of the last.
"""

import argparse
import csv
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

PHANTOM_PATIENT_COUNT = 350  # About 2,400 images.


@contextmanager
def sample_utilisation():
    """Yield a list to which a thread appends the first GPU's (time, percent), if there is a GPU."""
    samples = []
    if shutil.which("nvidia-smi") is None:
        yield samples
        return
    query = ["--query-gpu=utilization.gpu", "--format=csv,noheader,nounits"]
    command = ["nvidia-smi", "--id=0", *query, "--loop-ms=200"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:

        def read_samples():
            for line in process.stdout:
                samples.append((time.time(), float(line)))

        reader = threading.Thread(target=read_samples)
        reader.start()
        try:
            yield samples
        finally:
            process.terminate()
            reader.join()


def print_run_statistics(run_directory, elapsed_seconds, limit_seconds, samples):
    with (run_directory / "trials.csv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    first_start = min(float(row["started"]) for row in rows)
    last_end = max(float(row["finished"]) for row in rows)
    test_metrics = json.loads((run_directory / "summary.json").read_bytes())["test"]
    print(f"Candidates: {len({row['trial'] for row in rows})}")
    print(f"Stages by size: {dict(Counter(int(row['size']) for row in rows))}")
    print(f"Failed stages: {sum(row['status'] != 'ok' for row in rows)}")
    print(f"Training: from {first_start:.0f} s to {last_end:.0f} s")
    print(f"Elapsed: {elapsed_seconds:.0f} s, {elapsed_seconds / limit_seconds:.1%} of the limit")
    percents = [percent for timestamp, percent in samples if first_start <= timestamp <= last_end]
    if percents:
        print(f"GPU utilisation: {statistics.fmean(percents):.0f}%")
    print(f"Test accuracy: {test_metrics['accuracy']:.1%}, log loss {test_metrics['log_loss']:.3f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data")
    parser.add_argument("--minutes", type=float, default=4)
    parser.add_argument("--out", help="output directory; by default the run is deleted")
    options, run_options = parser.parse_known_args()
    data = (
        ["--data", options.data]
        if options.data
        else [f"--set=data.phantoms={PHANTOM_PATIENT_COUNT}"]
    )
    with tempfile.TemporaryDirectory() as temporary_directory, sample_utilisation() as samples:
        run_directory = Path(options.out or f"{temporary_directory}/run")
        command = [sys.executable, "-m", "bubblenet", "run", *data, "--out", run_directory]
        start_time = time.time()
        subprocess.run([*command, "--minutes", str(options.minutes), *run_options], check=True)
        elapsed_seconds = time.time() - start_time
        samples = [(timestamp - start_time, percent) for timestamp, percent in samples]
        print_run_statistics(run_directory, elapsed_seconds, 60 * options.minutes, samples)


if __name__ == "__main__":
    main()
