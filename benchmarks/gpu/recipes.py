"""Train a short stage at each size of every recipe, on phantoms and from random weights.

python benchmarks/gpu/recipes.py [RECIPE]... [--tiny]

It runs in this process, on the GPU if there is one. --tiny selects small networks and sizes.
"""

import argparse
import csv
import sys
import tempfile
import time
import traceback
from pathlib import Path

import bubblenet
from bubblenet.config.recipes import list_recipes
from bubblenet.data.imaging import phantoms

sys.path.append(str(Path(__file__).parents[2] / "tests"))
from volume_files import write_cases

COMMON_SETTINGS = {
    "cluster.ray": False,
    "cluster.address": None,
    "cluster.gpus": None,
    "report.figures": False,
}
TRAINING_SETTINGS = {"trials": 1, "model.pretrained": False}
# Eight epochs of these phantoms reach the minimum step count for a CUDA graph.
RECIPE_SETTINGS = {
    "bcm-cnn": {"stages.epochs": 3},
    "unet3d": {"stages.epochs": 0.2},
    "wbm-dlnets": {
        "trials": None,
        "features.optimizers": ["gwo"],
        "features.population": 3,
        "features.iterations": 1,
    },
    "weighted-ensemble": {"trials": 4, "split.fold": 1, "stages.epochs": 8},
}
TINY_NETWORK = {"model.backbone": "test_resnet", "stages.epochs": 0.2, "stages.sizes": [32]}
TINY_SETTINGS = {
    "dcwoa-xception": TINY_NETWORK | {"stages.sizes": [32] * 5},
    "unet3d": {"volume.width": 2, "volume.patch": 32, "stages.sizes": [24], "stages.epochs": 0.05},
    "wbm-dlnets": {"features.backbones": ["test_resnet"], "stages.sizes": [32]},
    "weighted-ensemble": {
        "trials": 2,
        "ensemble.fixed": [{"model.backbone": name} for name in ("test_resnet", "test_byobnet")],
        "stages.epochs": 0.2,
        "stages.sizes": [32],
    },
}


def run_recipe(name, data, directory, is_tiny):
    """Run a recipe, and return the image sizes that it trained at."""
    settings = COMMON_SETTINGS | TRAINING_SETTINGS | RECIPE_SETTINGS.get(name, {"stages.epochs": 8})
    settings |= {"data.cache": directory / "cache"}
    if name == "unet3d":
        del settings["model.pretrained"]
    if name == "cpu":
        settings |= {"cluster.gpus": 0, "stages.epochs": 0.2}
    if is_tiny:
        settings |= TINY_SETTINGS.get(name, TINY_NETWORK)
    result = bubblenet.run(name, data=data, out=directory / name, settings=settings, quiet=True)
    with (result.folder / "trials.csv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    if any(row["status"] != "ok" for row in rows):
        raise RuntimeError(f"A stage failed in the recipe {name}.")
    return sorted({int(row["size"]) for row in rows})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", default=list(list_recipes()))
    parser.add_argument("--tiny", action="store_true")
    options = parser.parse_args()
    failure_count = 0
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        table = phantoms.generate_phantoms(directory / "phantoms", 18 if options.tiny else 30)
        for name in options.recipes:
            data = write_cases(directory / "cases", 6) if name == "unet3d" else table
            start_time = time.perf_counter()
            try:
                status = f"ok at sizes {run_recipe(name, data, directory, options.tiny)}"
            except Exception:
                status = f"FAILED\n{traceback.format_exc()}"
                failure_count += 1
            print(f"{name:<18} {time.perf_counter() - start_time:4.0f} s  {status}", flush=True)
    sys.exit(failure_count)


if __name__ == "__main__":
    main()
