import json
import subprocess
import sys
from importlib.resources import files

import jsonschema
import pytest
from ruamel.yaml import YAML
from typer.testing import CliRunner

from bubblenet.cli import app
from bubblenet.cluster.nodes import read_autoscaler_hardware
from bubblenet.config.sections.search import Cluster
from bubblenet.hardware import ScalingConfig, compute_cluster_scaling_config


def invoke_launchers_command(directory):
    return CliRunner().invoke(app, ["launchers", "--out", str(directory)])


@pytest.fixture(scope="module")
def launcher_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("launchers")
    assert invoke_launchers_command(directory).exit_code == 0
    return directory


@pytest.fixture(params=["ssh", "aws", "gcp"])
def cluster_config(request, launcher_directory):
    return YAML(typ="safe").load(launcher_directory / f"{request.param}.yaml")


def test_cluster_config_matches_ray_schema(cluster_config):
    schema = json.loads((files("ray") / "autoscaler/ray-schema.json").read_bytes())
    jsonschema.validate(cluster_config, schema)


def test_cluster_config_requires_token_and_binds_dashboard_to_loopback(cluster_config):
    assert cluster_config["auth_mode"] == "token"
    # Without this command, a config gets Ray's default, which exposes the dashboard.
    assert "--dashboard-host=127.0.0.1" in cluster_config["head_start_ray_commands"][-1]


@pytest.mark.parametrize("provider", ["aws", "gcp"])
def test_scaling_config_counts_autoscaler_nodes(launcher_directory, provider):
    nodes = read_autoscaler_hardware(launcher_directory / f"{provider}.yaml")
    scaling_config = compute_cluster_scaling_config(Cluster(gpus=[1, 4]), nodes, None)
    assert scaling_config == ScalingConfig(4, 2, 1)


def test_launchers_neither_bind_all_interfaces_nor_disable_authentication(launcher_directory):
    for path in launcher_directory.iterdir():
        assert "0.0.0.0" not in path.read_text()
        assert "disabled" not in path.read_text()


def test_slurm_script_has_valid_syntax(launcher_directory):
    assert subprocess.run(["bash", "-n", launcher_directory / "slurm.sh"]).returncode == 0


@pytest.mark.parametrize("subcommand", [["run"], []])
def test_launcher_script_forwards_arguments(launcher_directory, subcommand):
    command = [sys.executable, launcher_directory / "launcher.py", *subcommand]
    command += ["demo", "--out", "x", "--set", "cluster.ray=false"]
    process = subprocess.run(command, capture_output=True)
    assert process.returncode == 2
    assert b"address cannot be used with cluster.ray=false" in process.stderr


def test_launchers_command_does_not_overwrite_edited_file(tmp_path):
    (tmp_path / "aws.yaml").write_text("edited")
    assert invoke_launchers_command(tmp_path).exit_code == 2
    assert [path.read_text() for path in tmp_path.iterdir()] == ["edited"]
