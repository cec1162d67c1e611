import subprocess
import sys

import pytest
from typer.testing import CliRunner

from bubblenet import InputError
from bubblenet.cli import app
from bubblenet.search import Float, Space

SPACE = Space(x=Float(0, 1))


def compute_loss(params):
    return params["x"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"function": None}, "got none"),
        ({"tables": ["car"]}, "got function and tables"),
        ({"searchers": ["tpe"]}, "at least 2 searchers"),
        ({"searchers": ["tpe", "TPE"]}, "tpe is given twice"),
        ({"searchers": ["tpe", "dcwao"]}, "Did you mean 'dcwoa'"),
        ({"searchers": ["random", "woa:pop=3"]}, "woa:pop=3"),
        ({"searchers": ["random", "woa:population=1"]}, "integer >= 2"),
        ({"searchers": ["random", "woa:population"]}, "Cannot parse the options"),
        ({"searchers": ["random", "woa:seed=1"]}, "the same for every searcher"),
        ({"searchers": ["random", "woa:synchronous=no"]}, "true or false"),
        ({"searchers": ["random", "no_such_module:Searcher"]}, "Cannot import searcher"),
        ({"settings": {"cluster.gpus": 2}}, "cluster.gpus must be a single number"),
        ({"seeds": 0}, "--seeds must"),
        ({"simulated_workers": 1.5}, "--simulated-workers must"),
        ({"trials": 0}, "trials cannot be 0"),
        ({"minutes": 1}, "--minutes does not apply"),
        ({"optimum": float("nan")}, "finite"),
        ({"settings": {"train.lr": 0.1}}, "only to images"),
        ({"settings": {"cluster.workers": 10_000}}, "can never fit"),
        ({"function": "no_such_module:loss"}, "Cannot load --function"),
        ({"function": "math:pi"}, "not a function"),
        ({"function": "statistics:mean"}, "Define SPACE"),
        ({"function": lambda x, y: x}, "one dictionary of parameters"),
        ({"space": {"x": (0, 1)}}, r"needs a bubblenet\.search\.Space"),
        ({"function": None, "tables": "car", "optimum": 0}, "apply only to --function"),
        ({"function": None, "data": "scans", "trials": None}, "--trials or --minutes"),
        ({"function": None, "data": "scans", "settings": {"search.searcher": "ga"}}, "--searcher"),
        ({"function": None, "data": "no-such-directory"}, "no-such-directory"),
    ],
)
def test_compare_rejects_invalid_input_before_starting_ray(
    comparison_runner, tmp_path, monkeypatch, options, message
):
    monkeypatch.setattr("ray.is_initialized", lambda: False)
    monkeypatch.setattr("ray.init", lambda *args, **kwargs: pytest.fail("Ray was started."))
    with pytest.raises(InputError, match=message):
        comparison_runner(**{"function": compute_loss, "ray": True, **options})
    assert not (tmp_path / "out").exists()


@pytest.mark.usefixtures("comparison_runner")
def test_compare_command_prints_setup_and_rejects_changed_budget(tmp_path, monkeypatch):
    (tmp_path / "objectives.py").write_text(
        "from bubblenet.search import Float, Space\n"
        "WIDE_SPACE = Space(x=Float(-1, 1))\n"
        "def compute_loss(params):\n"
        "    return abs(params['x'])\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    command = ["compare", "--out", str(tmp_path / "out"), "--no-ray", "--searcher", "random,ga"]
    command += ["--function", "objectives.py:compute_loss", "--space", "objectives:WIDE_SPACE"]
    result = CliRunner().invoke(app, command)
    assert result.exit_code == 0
    assert "with 50 trials" in result.stdout
    assert "with 11 seeds" in result.stdout
    rejected_result = CliRunner().invoke(app, [*command, "--trials", "9"])
    assert rejected_result.exit_code == 2
    assert rejected_result.stderr.count("\n") == 1
    assert "trials was 50 and is now 9" in rejected_result.stderr


def test_compare_help_imports_no_heavy_module():
    command = [sys.executable, "-X", "importtime", "-m", "bubblenet", "compare", "--help"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    imported_modules = {line.split("|")[-1].strip() for line in process.stderr.splitlines()}
    assert "--simulated-workers" in process.stdout
    assert "typer" in imported_modules
    assert not imported_modules & {"numpy", "scipy", "ray", "torch", "matplotlib"}
