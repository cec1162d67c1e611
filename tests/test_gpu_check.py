"""Run the scripts of `make gpu-check` on the CPU, with tiny inputs. See also train/test_gpu.py."""

import os
import re
import subprocess
import sys
from pathlib import Path

from bubblenet.config.recipes import list_recipes

SCRIPT_DIRECTORY = Path(__file__).parents[1] / "benchmarks/gpu"


def run_script(name, *arguments):
    command = [sys.executable, SCRIPT_DIRECTORY / name, *map(str, arguments)]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_default_job_script_prints_trial_counts(phantom_table):
    settings = ["model.backbone=test_resnet", "model.pretrained=false", "stages.sizes=[16,24]"]
    settings += ["stages.epochs=1", "report.figures=false", "trials=2"]
    options = [f"--set={setting}" for setting in settings]
    output = run_script("default_job.py", "--data", phantom_table, *options)
    assert "Candidates: 2\n" in output
    assert "Failed stages: 0\n" in output


def test_throughput_script_prints_row_per_size():
    options = ["--device=cpu", "--backbone=test_resnet", "--images=64", "--epochs=1", "--workers=1"]
    output = run_script("throughput.py", *options, "--sizes", 16, 24)
    assert re.findall(r"^\| (\w+) \|.* \d+\.\d\d \|$", output, re.MULTILINE) == ["16", "24", "All"]


def test_recipes_script_trains_every_recipe():
    output = run_script("recipes.py", "--tiny")
    assert re.findall(r"^(\S+) .* ok at sizes", output, re.MULTILINE) == list(list_recipes())
