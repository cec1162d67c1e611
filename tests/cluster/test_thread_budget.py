from types import SimpleNamespace

import pytest

from bubblenet.cluster import thread_budget


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(wall=100.0, cpu=0.0)
    timers = SimpleNamespace(monotonic=lambda: clock.wall, thread_time=lambda: clock.cpu)
    monkeypatch.setattr(thread_budget, "time", timers)
    return clock


def simulate_updates(budget, clock, second_count, cpu_fraction):
    thread_counts = []
    for _ in range(second_count):
        thread_counts.append(budget.update_thread_count(2))
        clock.wall += 1
        clock.cpu += cpu_fraction
    return thread_counts


def test_thread_budget_grants_extra_threads_on_idle_cores(clock):
    assert simulate_updates(thread_budget.ThreadBudget(3), clock, 30, 0.98) == [6] * 30


def test_thread_budget_backs_off_during_contention(clock):
    budget = thread_budget.ThreadBudget(1)
    assert simulate_updates(budget, clock, 60, 0.6).count(2) == 4
    assert simulate_updates(budget, clock, 30, 0.98)[16:] == [2] * 14


def test_thread_budget_ignores_wait_between_jobs(clock):
    budget = thread_budget.ThreadBudget(1)
    simulate_updates(budget, clock, 1, 0.0)
    budget.reset()
    assert budget.update_thread_count(2) == 2
