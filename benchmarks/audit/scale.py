"""Measure the time and peak memory of `bubblenet audit` for 3,000 and 30,000 images.

python benchmarks/audit/scale.py figshare/images WORK_DIRECTORY

Each image is a blend of three slices, so it costs as much as a real scan but duplicates none. Every
20th image is a near duplicate of the previous one. The baseline only decodes the files, on one
thread.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np
from perturbations import apply_three_perturbations

IMAGE_COUNTS = (3_000, 30_000)
DUPLICATE_INTERVAL = 20
LABELS = "abc"


def is_duplicate_index(index):
    return index % DUPLICATE_INTERVAL == DUPLICATE_INTERVAL - 1


def generate_images(slices, directory, image_count):
    rng = np.random.default_rng(0)
    for label in LABELS:
        (directory / label).mkdir(parents=True)
    image = None
    for index in range(image_count):
        if is_duplicate_index(index):
            image = apply_three_perturbations(image, rng)
        else:
            first, second, third = rng.choice(len(slices), 3, replace=False)
            blend = cv2.addWeighted(slices[first], 0.5, slices[second], 0.5, 0)
            image = cv2.addWeighted(blend, 2 / 3, slices[third], 1 / 3, 0)
        label = LABELS[index // DUPLICATE_INTERVAL % len(LABELS)]
        cv2.imwrite(str(directory / label / f"{index}.jpg"), image)


def measure_decoding(directory):
    """Return the seconds that decoding all images takes."""
    start_time = time.perf_counter()
    for path in directory.rglob("*.jpg"):
        cv2.imread(str(path), cv2.IMREAD_GRAYSCALE)
    return time.perf_counter() - start_time


def measure_audit(directory, temporary_directory):
    """Return the elapsed seconds and the peak resident memory in GB."""
    output_directory = f"{temporary_directory}/out"
    command = [sys.executable, "-m", "bubblenet", "audit", directory, "--out", output_directory]
    environment = {**os.environ, "BUBBLENET_CACHE": temporary_directory}
    start_time = time.perf_counter()
    process = subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return time.perf_counter() - start_time, usage.ru_maxrss / 1e6


def is_injected_pair(pair):
    first, second = sorted(int(Path(image["path"]).stem) for image in pair["images"])
    return second == first + 1 and is_duplicate_index(second)


def main(source_directory, work_directory):
    directories = {count: Path(work_directory) / str(count) for count in IMAGE_COUNTS}
    missing_counts = [count for count in IMAGE_COUNTS if not directories[count].exists()]
    if missing_counts:
        slices = [
            cv2.resize(cv2.imread(str(path), cv2.IMREAD_GRAYSCALE), (512, 512))
            for path in sorted(Path(source_directory).rglob("*.jpg"))
        ]
        for image_count in missing_counts:
            generate_images(slices, directories[image_count], image_count)
        sys.exit("The images have been generated. Run the command again on an idle machine.")
    for image_count, directory in directories.items():
        decoding_s = measure_decoding(directory)
        with tempfile.TemporaryDirectory() as temporary_directory:
            cold_cache_s, peak_memory_gb = measure_audit(directory, temporary_directory)
            warm_cache_s, _ = measure_audit(directory, temporary_directory)
            pairs = json.loads(Path(temporary_directory, "out/audit.json").read_bytes())["copies"]
        detected_count = sum(map(is_injected_pair, pairs))
        print(
            f"{image_count} images: {cold_cache_s:.1f} s "
            f"({cold_cache_s / decoding_s:.1f} times the decoding time), {peak_memory_gb:.2f} GB; "
            f"{warm_cache_s:.1f} s with a warm cache; "
            f"{detected_count} of {image_count // DUPLICATE_INTERVAL} duplicates detected, "
            f"{len(pairs) - detected_count} other pairs"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
