import os
import threading
import time

import pytest

import bubblenet
from bubblenet import InputError, RunError
from bubblenet.search import Float, Optimizer, Space, register_searcher

pytestmark = pytest.mark.usefixtures("disabled_comparison_outputs")


@pytest.fixture
def disabled_comparison_outputs(monkeypatch):
    monkeypatch.setattr("bubblenet.report.comparison.outputs.write_outputs", lambda *args: None)


def run_comparison(function, out, **options):
    options = {"searchers": "random,woa", "seeds": 2, "trials": 15, "quiet": True, **options}
    return bubblenet.compare(function=function, space=Space(x=Float(0, 1)), out=out, **options)


def test_compare_matches_local_results_after_worker_crash(tmp_path):
    driver_pid = os.getpid()
    crash_marker = tmp_path / "crashed"

    def compute_loss(params, seed):
        if os.getpid() != driver_pid and not crash_marker.exists():
            crash_marker.touch()
            os._exit(1)
        return abs(params["x"] - 0.3) + seed

    actual = run_comparison(compute_loss, tmp_path / "ray").summary
    expected = run_comparison(compute_loss, tmp_path / "local", ray=False).summary
    assert crash_marker.exists()
    assert actual["curves"] == expected["curves"]
    assert actual["pairs"] == expected["pairs"]


def test_compare_reports_repeatedly_crashing_search_and_saves_others(tmp_path):
    def compute_loss(params, seed):
        return os._exit(1) if seed else params["x"]

    with pytest.raises(RunError, match=r"by random with seed 1 failed: its worker failed 3 times"):
        run_comparison(compute_loss, tmp_path, settings={"cluster.workers": 1})
    assert len(list((tmp_path / "searches").iterdir())) == 2


def test_compare_replaces_stalled_worker(tmp_path, capsys):
    hang_marker = tmp_path / "hung"

    def compute_loss(params):
        if not hang_marker.exists():
            hang_marker.touch()
            time.sleep(3600)
        return params["x"]

    settings = {"cluster.workers": 1, "cluster.stall_minutes": 0.05}
    result = run_comparison(compute_loss, tmp_path / "out", settings=settings, quiet=False)
    assert len(result.summary["searches"]) == 4
    assert "no heartbeat" in " ".join(capsys.readouterr().out.split())


def test_compare_sends_registered_searcher_to_workers(tmp_path, monkeypatch):
    class LowSearcher(Optimizer):
        def _propose_point(self):
            return 1e-6 * self.rng.random(len(self.space))

    monkeypatch.setattr("bubblenet.search.registry._registered_searchers", {})
    register_searcher("low", LowSearcher)
    result = run_comparison(lambda params: params["x"], tmp_path, searchers="random,low", trials=3)
    assert result.summary["searchers"][0]["name"] == "low"


def test_compare_rejects_unpicklable_function(tmp_path):
    lock = threading.Lock()
    with pytest.raises(InputError, match="--no-ray"):
        run_comparison(lambda params: lock.locked(), tmp_path)
