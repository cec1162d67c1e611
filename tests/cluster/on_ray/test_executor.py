import subprocess
import sys
from types import ModuleType

import pytest
import ray
import torch
from loopback_cluster import TESTS_DIRECTORY, wait_until
from support import read_csv, read_untimed_trials, run_quick_search, write_csv

import bubblenet
from bubblenet.cluster.executor import RayExecutor
from bubblenet.cluster.nodes import get_current_node_id
from bubblenet.cluster.worker_pool import WorkerPool
from bubblenet.config.schema import Config
from bubblenet.hardware import Hardware
from bubblenet.storage.backend import Storage
from bubblenet.tasks.classification.cpu_defaults import CPU_SIZES

requires_no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a node without a GPU")

ONE_RAY_WORKER = {"cluster.ray": True, "cluster.workers": 1}
NOTEBOOK_SOURCE = """
from torch import nn

class Activation(nn.ReLU):
    pass

def create_layer(width):
    return nn.Conv2d(3, width, 3)

class Network(nn.Sequential):
    def __init__(self, width, activation):
        super().__init__(create_layer(width), activation())
"""


def wait_for_free_cpus():
    wait_until(lambda: ray.available_resources().get("CPU") == 2, timeout_s=60)


def count_train_workers():
    """Count the Train workers that the cluster has ever started."""
    actors = ray._private.state.actors().values()
    return sum(actor["ActorClassName"] == "RayTrainWorker" for actor in actors)


def list_live_resources():
    actors = ray._private.state.actors().values()
    placement_groups = ray.util.placement_group_table().values()
    return [
        *(actor for actor in actors if actor["State"] != "DEAD"),
        *(group for group in placement_groups if group["state"] != "REMOVED"),
    ]


@pytest.fixture
def phantom_gpu(monkeypatch):
    """Makes each node list a GPU that does not exist."""
    monkeypatch.setattr("bubblenet.cluster.nodes._parse_resources", lambda _: Hardware(2, 1, 2**34))


def test_ray_executor_matches_local_executor_regardless_of_test_labels(completed_run, tmp_path):
    rows = read_csv(completed_run.folder / "split.csv")
    relabelled_rows = [{**row, "label": "ring"} if row["split"] == "test" else row for row in rows]
    table = write_csv(tmp_path / "labels.csv", relabelled_rows)
    initial_worker_count = count_train_workers()
    result = run_quick_search(tmp_path / "run", table, ONE_RAY_WORKER)
    assert read_untimed_trials(result.folder) == read_untimed_trials(completed_run.folder)
    for path in completed_run.model.iterdir():
        assert (result.model / path.name).read_bytes() == path.read_bytes()
    assert result.summary["test"] != completed_run.summary["test"]
    assert count_train_workers() == initial_worker_count + 1  # One warm worker ran every stage.
    wait_for_free_cpus()


def test_ray_executor_sends_notebook_network_to_workers(phantom_table, tmp_path, monkeypatch):
    notebook = ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", notebook)
    exec(NOTEBOOK_SOURCE, vars(notebook))
    settings = ONE_RAY_WORKER | {
        "model.backbone": notebook.Network,
        "model.options.activation": notebook.Activation,
        "search.space": {"model.options.width": [3, 5]},
        "stages.sizes": [16],
    }
    image_directory = phantom_table.parent / "ring"
    result = run_quick_search(tmp_path / "run", phantom_table, settings, trials=2)
    rows = read_csv(tmp_path / "run/trials.csv")
    statuses = {(row["model.options.width"], row["status"]) for row in rows}
    assert statuses == {("3", "ok"), ("5", "ok")}
    assert bubblenet.load(result.model).predict(image_directory).labels

    options = {"searchers": ["random", "sobol"], "seeds": 1, "trials": 1, "quiet": True}
    assert bubblenet.compare(settings, data=phantom_table, out=tmp_path / "out", **options).summary

    notebook.Activation.forward = lambda self, features: features.tanh()
    with pytest.raises(bubblenet.InputError, match="your network's code"):
        run_quick_search(tmp_path / "run", phantom_table, settings, trials=3)
    notebook.create_layer = lambda width: torch.nn.Conv2d(3, width, 5)
    with pytest.raises(bubblenet.InputError, match="have changed since it was trained"):
        bubblenet.load(result.model).predict(image_directory)
    del notebook.Network
    with pytest.raises(bubblenet.InputError, match="Define it again"):
        bubblenet.load(result.model).predict(image_directory)
    wait_for_free_cpus()


def test_call_workers_predicts_without_test_labels(phantom_table, tmp_path, monkeypatch):
    sent_functions = []
    run_functions = WorkerPool.run_functions

    def record_functions(pool, functions):
        sent_functions.extend(functions)
        return run_functions(pool, functions)

    monkeypatch.setattr(WorkerPool, "run_functions", record_functions)
    monkeypatch.delattr("bubblenet.cluster.executor.call_in_process")
    monkeypatch.setattr("bubblenet.tasks.classification.search.MIN_SHARD_IMAGES", 2)
    result = run_quick_search(tmp_path / "run", phantom_table, {"cluster.ray": True}, trials=2)
    assert len(sent_functions) == 2 * len(result.summary["combiner"]["candidates"])
    argument_types = {
        tuple(type(argument).__name__ for argument in function.args) for function in sent_functions
    }
    assert argument_types == {("FineTunedMember", "ndarray")}
    rows = read_csv(result.folder / "test_predictions.csv")
    expected = bubblenet.load(result.model).predict([row["path"] for row in rows])
    expected_by_path = dict(zip(map(str, expected.paths), expected.probabilities, strict=True))
    for row in rows:
        probabilities = [float(row[f"p_{name}"]) for name in expected.classes]
        assert probabilities == pytest.approx(expected_by_path[row["path"]], abs=1e-4)
    wait_for_free_cpus()


def test_call_workers_falls_back_to_driver_after_worker_error(
    completed_run, phantom_table, tmp_path, monkeypatch
):
    run_functions = WorkerPool.run_functions

    def break_first_function(pool, functions):
        return run_functions(pool, [divmod, *functions[1:]])

    monkeypatch.setattr(WorkerPool, "run_functions", break_first_function)
    result = run_quick_search(tmp_path / "run", phantom_table, ONE_RAY_WORKER)
    expected_loss = completed_run.summary["test"]["log_loss"]
    assert result.summary["test"]["log_loss"] == pytest.approx(expected_loss)
    assert "Function 0 failed on a worker" in (result.folder / "run.log").read_text()
    wait_for_free_cpus()


@requires_no_gpu
@pytest.mark.usefixtures("phantom_gpu")
def test_ray_executor_falls_back_to_cpu_if_no_gpu_is_usable(phantom_table, tmp_path, capsys):
    settings = {"model.backbone": "support:tiny", "stages.epochs": 0.2, "report.figures": False}
    result = bubblenet.run(data=phantom_table, out=tmp_path / "run", trials=1, settings=settings)
    assert [stage["size"] for stage in result.summary["search"]["stages"]] == CPU_SIZES
    assert capsys.readouterr().out.count("Ray lists a GPU that torch does not find") == 1
    wait_for_free_cpus()


@requires_no_gpu
@pytest.mark.usefixtures("phantom_gpu")
def test_ray_executor_excludes_only_node_with_unusable_gpu(tmp_path, monkeypatch):
    node = {"NodeManagerHostname": "old", "NodeManagerAddress": "127.0.0.1"}
    nodes = {get_current_node_id(): node, "another": node}
    monkeypatch.setattr("bubblenet.cluster.executor.get_eligible_nodes", lambda _: nodes)
    warnings = []
    with RayExecutor(Config(), None, warnings.append) as executor:
        executor.connect(Storage(tmp_path), cpu_bound=False)
    assert executor.scaling_config.uses_cuda
    assert warnings == [
        "Node old (127.0.0.1) is excluded. Ray lists a GPU that torch does not find."
    ]


@requires_no_gpu
@pytest.mark.usefixtures("phantom_gpu")
def test_ray_executor_falls_back_to_cpu_if_other_node_leaves_during_check(tmp_path, monkeypatch):
    node = {"NodeManagerHostname": "old", "NodeManagerAddress": "127.0.0.1"}
    remaining_nodes = {get_current_node_id(): node}
    node_lists = iter([remaining_nodes | {"another": node}, remaining_nodes])
    monkeypatch.setattr("bubblenet.cluster.executor.get_eligible_nodes", lambda _: next(node_lists))
    with RayExecutor(Config(), None, lambda message: None) as executor:
        executor.connect(Storage(tmp_path), cpu_bound=False)
    assert not executor.scaling_config.uses_cuda


def test_ray_executor_releases_resources_after_keyboard_interrupt(
    phantom_table, tmp_path, monkeypatch
):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(
        "bubblenet.experiment.search_runner.SearchRunner.record_result", raise_interrupt
    )
    # Like a notebook, `exception_info` keeps the traceback and all of its locals alive.
    with pytest.raises(KeyboardInterrupt) as exception_info:
        run_quick_search(tmp_path / "run", phantom_table, ONE_RAY_WORKER)
    wait_until(lambda: not list_live_resources(), timeout_s=30)
    assert exception_info.traceback


def test_attached_run_fails_only_trial_that_crashes_worker(phantom_table, tmp_path):
    (tmp_path / "config.yaml").write_text(
        "stages: {sizes: [16, 24], epochs: 1}\n"
        "cluster: {workers: 1}\n"
        "report: {figures: false}\n"
        "search:\n"
        "  space: {model.backbone: ['support:create_crashing_network', 'support:tiny']}\n"
        "  starts: [{model.backbone: 'support:create_crashing_network'}]\n"
    )
    command = [sys.executable, "-m", "bubblenet", "run", tmp_path / "config.yaml", "--trials", "2"]
    command += ["--data", phantom_table, "--out", tmp_path / "run"]
    command += ["--address", ray.get_runtime_context().gcs_address]
    process = subprocess.run(
        command, cwd=TESTS_DIRECTORY, capture_output=True, text=True, timeout=500
    )
    assert (process.returncode, process.stderr) == (0, "")
    assert "its worker failed 3 times: it crashed: " in process.stdout
    assert "Segmentation fault" in process.stdout
    statuses = [(row["trial"], row["status"]) for row in read_csv(tmp_path / "run/trials.csv")]
    assert statuses == [("0", "failed"), ("1", "ok"), ("1", "ok")]
    wait_for_free_cpus()
