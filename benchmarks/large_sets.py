"""Compare the time and peak memory of `audit` and `evaluate` on a large data set across checkouts.

python benchmarks/large_sets.py --baseline DIRECTORY --images 30000

The images are phantoms. The model is the demo's, trained on one set of that size and evaluated on
another. Both sets and the model are generated once and kept under `--inputs`. The first audit and
the evaluation each start with an empty cache.
"""

import argparse
import filecmp
import tempfile
from pathlib import Path

from commands import measure_command

from bubblenet.data.imaging.phantoms import generate_phantoms

CHECKOUT = Path(__file__).resolve().parents[1]
IMAGES_PER_PATIENT = 7  # The mean.
ADDED_IMAGE_COUNT = 10


def prepare_inputs(directory, image_count):
    patient_count = round(image_count / IMAGES_PER_PATIENT)
    for seed, name in enumerate(("training", "cohort")):
        if not (directory / name / "labels.csv").exists():
            generate_phantoms(directory / name, patient_count, seed)
    table = directory / "training/labels.csv"
    cohort_lines = (directory / "cohort/labels.csv").read_text().splitlines(keepends=True)
    added_lines = [
        "../cohort/" + line.replace(",phantom", ",added")
        for line in cohort_lines[-ADDED_IMAGE_COUNT:]
    ]
    table.with_name("extended.csv").write_text(table.read_text() + "".join(added_lines))
    if not (directory / "run/summary.json").exists():
        arguments = ["run", "demo", "--data", table, "--trials", 1, "--out", directory / "run"]
        arguments += ["--set", f"stages.epochs={200 / patient_count}", "--set", "cluster.ray=false"]
        with tempfile.TemporaryDirectory() as cache:
            measure_command("-m", "bubblenet", *arguments, cache=cache, checkout=CHECKOUT)


def list_cases(inputs):
    """Return each case's name, arguments, cache name, and the output file to compare."""
    audit = ["audit", inputs / "training/labels.csv"]
    extended_audit = ["audit", inputs / "training/extended.csv"]
    evaluate = ["evaluate", inputs / "run/model", inputs / "cohort/labels.csv"]
    return [
        ("audit", audit, "audit", "split.csv"),
        ("audit, unchanged", audit, "audit", "split.csv"),
        (f"audit, {ADDED_IMAGE_COUNT} files added", extended_audit, "audit", "split.csv"),
        ("evaluate", evaluate, "evaluate", "cohort.csv"),
    ]


def compare_checkouts(cases, checkouts, temporary_directory):
    for index, (case, arguments, cache_name, output_name) in enumerate(cases):
        results = {}
        for name, checkout in checkouts.items():
            command = [
                "-m",
                "bubblenet",
                *arguments,
                "--out",
                temporary_directory / f"{name}-{index}",
            ]
            cache = temporary_directory / f"{name}-{cache_name}-cache"
            results[name] = measure_command(*command, cache=cache, checkout=checkout)
        columns = [
            f"{name} {elapsed_s:6.1f} s {peak_memory_gb:.2f} GB"
            for name, (elapsed_s, peak_memory_gb) in results.items()
        ]
        if "baseline" in results:
            outputs = [temporary_directory / f"{name}-{index}" / output_name for name in checkouts]
            comparison = "identical" if filecmp.cmp(*outputs, shallow=False) else "differs"
            columns.append(f"ratio {results['baseline'][0] / results['current'][0]:5.2f}")
            columns.append(f"{output_name} {comparison}")
        print(f"{case:<22}", "   ".join(columns), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", type=Path, help="a checkout of another commit")
    parser.add_argument("--images", type=int, default=30_000)
    parser.add_argument(
        "--command", choices=["audit", "evaluate"], help="benchmark only this command"
    )
    default_inputs = Path(tempfile.gettempdir()) / "bubblenet-large-sets"
    parser.add_argument("--inputs", type=Path, default=default_inputs)
    options = parser.parse_args()
    checkouts = {"current": CHECKOUT}
    if options.baseline:
        if not (options.baseline / "bubblenet/__init__.py").exists():
            parser.error(f"--baseline must be a checkout of bubblenet, got {options.baseline}")
        checkouts = {"baseline": options.baseline.resolve()} | checkouts
    inputs = options.inputs.resolve() / str(options.images)
    prepare_inputs(inputs, options.images)
    cases = [case for case in list_cases(inputs) if options.command in (None, case[1][0])]
    with tempfile.TemporaryDirectory() as temporary_directory:
        compare_checkouts(cases, checkouts, Path(temporary_directory))


if __name__ == "__main__":
    main()
