import pytest

from bubblenet.search import Float, Space, create
from bubblenet.search.schedulers.protocol import Budget
from bubblenet.search.schedulers.simulation import JobEvaluation, SimulatedClock, simulate_search
from bubblenet.search.schedulers.successive_halving import SuccessiveHalvingScheduler


def run_simulation(budget, evaluate, stage_costs=(1.0,)):
    """Return each finished job with its end time, and the optimizer."""
    clock = SimulatedClock()
    optimizer = create("random", Space(x=Float(0, 1)), budget=10, seed=0)
    scheduler = SuccessiveHalvingScheduler(optimizer, stage_costs, budget, clock)
    finished_jobs = [(job, clock.now) for job, _ in simulate_search(scheduler, clock, evaluate)]
    return finished_jobs, optimizer


@pytest.mark.parametrize(("worker_count", "expected_seconds"), [(1, 24), (4, 6), (5, 6), (50, 2)])
def test_simulation_runs_jobs_in_parallel(worker_count, expected_seconds):
    finished_jobs, _ = run_simulation(
        Budget(max_trials=12, worker_count=worker_count), lambda job: JobEvaluation(0.0, 2.0)
    )
    assert len(finished_jobs) == 12
    assert finished_jobs[-1][1] == expected_seconds


def test_simulation_yields_jobs_in_order_of_end_time():
    finished_jobs, _ = run_simulation(
        Budget(max_trials=4, worker_count=2),
        lambda job: JobEvaluation(0.0, 1.0 if job.trial else 10.0),
    )
    end_times = [(job.trial, end_time) for job, end_time in finished_jobs]
    assert end_times == [(1, 1), (2, 2), (3, 3), (0, 10)]


def test_simulation_discards_result_after_deadline():
    finished_jobs, optimizer = run_simulation(
        Budget(deadline=10.0, worker_count=2),
        lambda job: JobEvaluation(1.0, 2.0) if job.trial else JobEvaluation(0.0, 11.0),
    )
    assert [end_time for _, end_time in finished_jobs] == [2, 4, 6, 8]
    assert optimizer.best_loss == 1.0


def test_simulation_promotes_best_trial_but_not_failed_trial():
    def evaluate_job(job):
        return JobEvaluation(None if job.trial == 0 else job.params["x"], 1.0)

    finished_jobs, optimizer = run_simulation(Budget(max_trials=9), evaluate_job, (1.0, 2.0, 4.0))
    stages = {
        trial: [job.stage for job, _ in finished_jobs if job.trial == trial] for trial in range(9)
    }
    assert stages[optimizer.best.id] == [0, 1, 2]
    assert stages[0] == [0]
