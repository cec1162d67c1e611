"""Slow imports must delay neither an input error nor the first stage."""

import json
import subprocess
import sys

from support import QUICK_SETTINGS

INVALID_RUNS_SOURCE = """
import json, sys
import bubblenet

for arguments, message in json.loads(sys.argv[1]):
    try:
        bubblenet.run(out="run", **arguments)
    except bubblenet.InputError as error:
        assert message in str(error), error
    else:
        sys.exit(f"{arguments} were accepted")
print(*sys.modules)
"""
FIRST_STAGE_SOURCE = """
import json, sys
import bubblenet
from bubblenet.experiment.executor import LocalExecutor

def print_modules_and_exit(*arguments):
    print(*sys.modules)
    sys.exit()

LocalExecutor.run_schedule = print_modules_and_exit
bubblenet.run(out="run", quiet=True, **json.loads(sys.argv[1]))
"""


def list_imported_modules(source, argument, directory):
    command = [sys.executable, "-c", source, json.dumps(argument)]
    process = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return set(process.stdout.split())


def test_run_reports_input_errors_before_importing_torch_or_ray(phantom_table, tmp_path):
    data = str(phantom_table)
    invalid_runs = [
        ({}, "--data"),
        ({"data": "missing.csv"}, "missing.csv"),
        ({"data": data, "settings": {"train.rl": 1}}, "train.rl"),
        ({"data": data, "searcher": "whale"}, "whale"),
        ({"data": data, "settings": {"split.folds": 50, "split.fold": 1}}, "50"),
        ({"config": "wbm-dlnets", "data": data, "searcher": "whale"}, "whale"),
        ({"config": "wbm-dlnets", "data": "missing.csv"}, "missing.csv"),
        ({"config": "unet3d", "data": "missing"}, "missing"),
    ]
    assert not {"torch", "ray"} & list_imported_modules(INVALID_RUNS_SOURCE, invalid_runs, tmp_path)


def test_run_starts_training_before_importing_its_finalizer(phantom_table, tmp_path):
    settings = QUICK_SETTINGS | {"model.backbone": "resnet18", "model.pretrained": False}
    arguments = {"data": str(phantom_table), "settings": settings}
    deferred_modules = {
        "bubblenet.tasks.classification.finalization",
        "bubblenet.tasks.classification.presenter",
        "matplotlib",
        "pandas",
        "sklearn",
        "statsmodels",
    }
    assert not deferred_modules & list_imported_modules(FIRST_STAGE_SOURCE, arguments, tmp_path)
