"""The examples in CONTRIBUTING.md work."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from manual import ROOT, list_examples
from support import read_csv

from bubblenet.data.imaging.decode_settings import Decoding
from bubblenet.ensembles.validation_predictions import ValidationPredictions
from bubblenet.search import Float, Space

PAGE = ROOT / "CONTRIBUTING.md"
# Each Python example starts with its path as a comment.
SOURCES = {text.split()[1]: text for _, text in list_examples(PAGE, "python")}


def load_example(path):
    namespace = {}
    exec(SOURCES[path], namespace)
    return namespace


@pytest.fixture
def checkout_with_task(tmp_path):
    """A copy of the package, plus the example's package and its registry line."""
    shutil.copytree(ROOT / "bubblenet", tmp_path / "bubblenet")
    package = tmp_path / "bubblenet/tasks/ridge"
    package.mkdir()
    (package / "__init__.py").touch()
    for name in ("settings.py", "task.py"):
        (package / name).write_text(SOURCES[f"bubblenet/tasks/ridge/{name}"])
    ((_, registry_line),) = list_examples(PAGE, "text")
    registry = tmp_path / "bubblenet/tasks/registry.py"
    registry.write_text(registry.read_text().replace("\n)\n", f"\n{registry_line})\n"))
    ((_, config),) = list_examples(PAGE, "yaml")
    (tmp_path / "ridge.yaml").write_text(config)
    return tmp_path


def test_example_task_runs_on_ray_with_only_its_package_and_registry_line(
    checkout_with_task, phantom_table
):
    arguments = ["run", "ridge.yaml", "--data", str(phantom_table), "--out", "run"]
    process = subprocess.run(
        [sys.executable, "-m", "bubblenet", *arguments, "--set", "cluster.workers=1"],
        cwd=checkout_with_task,
        env=os.environ | {"PYTHONPATH": str(checkout_with_task)},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    run_directory = checkout_with_task / "run"
    summary = json.loads((run_directory / "summary.json").read_text())
    headline = f"Ridge accuracy (test): {summary['test']['accuracy']:.1%}"
    assert (summary["task"], summary["test_opened"]) == ("ridge", 1)
    assert headline in process.stdout
    assert headline in (run_directory / "report.html").read_text()
    trials = read_csv(run_directory / "trials.csv")
    assert {row["status"] for row in trials} == {"ok"}
    assert {row["size"] for row in trials} == {"16", "24"}
    assert len({row["ridge.alpha"] for row in trials}) == 6


def test_example_swarm_converges():
    swarm_type = load_example("bubblenet/search/swarms/drift.py")["Drift"]
    swarm = swarm_type(Space(x=Float(0, 1)), budget=60, seed=0)
    for _ in range(60):
        candidate = swarm.ask()
        swarm.tell(candidate, abs(candidate.params["x"] - 0.3))
    assert swarm.best_loss < 0.02


def test_example_reader_returns_every_slice(tmp_path):
    reader = load_example("bubblenet/data/formats/array.py")
    path = tmp_path / "stack.npy"
    np.save(path, np.arange(24, dtype=np.uint8).reshape(2, 3, 4))
    assert reader["read_header"](path, Decoding()).slice_count == 2
    assert len(reader["read_scans"](path, Decoding())) == 2


def test_example_ensemble_method_favours_the_better_member():
    fit_inverse_loss = load_example("bubblenet/ensembles/inverse_loss.py")["fit_inverse_loss"]
    probabilities = np.array([[[0.9, 0.1], [0.1, 0.9]], [[0.5, 0.5], [0.5, 0.5]]])
    rule = fit_inverse_loss(ValidationPredictions(probabilities, np.arange(2), np.arange(2)))
    assert rule.weights[0] > 0.8
