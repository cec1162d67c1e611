import math
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from bubblenet.benchmark import execution
from bubblenet.search import Float, Space


@pytest.fixture
def fake_ray(monkeypatch):
    """Records what reaches the Ray executor on a machine with two CPUs, without starting Ray."""
    calls = SimpleNamespace(keys=[], stall_minutes=None)

    def map_in_process(executor, function, keys):
        calls.keys.extend(keys)
        calls.stall_minutes = executor._config.cluster.stall_minutes
        return (function(key, lambda: 0.0) for key in keys)

    monkeypatch.setattr("bubblenet.hardware.count_usable_cpus", lambda: 2)
    monkeypatch.setattr("ray.is_initialized", lambda: False)
    monkeypatch.setattr("bubblenet.cluster.fork_server.start_fork_server", lambda _: nullcontext())
    monkeypatch.setattr("bubblenet.cluster.executor.RayExecutor.map_unordered", map_in_process)
    return calls


@pytest.mark.parametrize(("overhead_s", "expected_count"), [(math.inf, 0), (0.0, 3)])
def test_table_searches_move_to_ray_at_break_even(
    comparison_runner, fake_ray, monkeypatch, tmp_path, overhead_s, expected_count
):
    monkeypatch.setattr(execution, "RAY_OVERHEAD_S", overhead_s)
    (tmp_path / "table.csv").write_text("x,loss\n1,2\n2,1")
    result = comparison_runner(tables=tmp_path / "table.csv", ray=True)
    assert len(result.summary["searches"]) == 4
    assert len(fake_ray.keys) == expected_count


def test_function_searches_all_run_on_ray(comparison_runner, fake_ray):
    comparison_runner(function=lambda params: params["x"], space=Space(x=Float(0, 1)), ray=True)
    assert len(fake_ray.keys) == 4


@pytest.mark.parametrize(
    ("settings", "expected_minutes"), [({}, math.inf), ({"cluster.stall_minutes": 10}, 10)]
)
def test_function_searches_have_stall_timeout_only_if_set(
    comparison_runner, fake_ray, settings, expected_minutes
):
    space = Space(x=Float(0, 1))
    comparison_runner(function=lambda params: 1.0, space=space, ray=True, settings=settings)
    assert fake_ray.stall_minutes == expected_minutes
