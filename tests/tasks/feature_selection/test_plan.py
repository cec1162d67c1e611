import pytest

from bubblenet.config.resolved import load_config
from bubblenet.config.validation import validate_config
from bubblenet.search.schedulers import Budget
from bubblenet.storage.events import StageFinished
from bubblenet.tasks.feature_selection.plan import SelectionPlan

SECONDS_BY_STEP = {"extract": 100, "select": 60}
FINAL_STEP_TIME_S = 2
RECIPE_PAIR_COUNT = 128


def create_result(trial, metadata, elapsed_seconds=0, error=None):
    return StageFinished(
        elapsed_seconds=elapsed_seconds,
        start_seconds=0,
        trial=trial,
        stage=0,
        size=1,
        metadata=metadata,
        error=error,
    )


def simulate_recipe(deadline, worker_count):
    """Run the wbm-dlnets plan on a simulated clock, and return it with the elapsed seconds."""
    now = 0.0
    config = load_config("wbm-dlnets", {}).config
    plan = SelectionPlan(
        config, Budget(None, deadline, worker_count), lambda: now, lambda job: None
    )
    end_times = {}
    errors = {}
    while not plan.scheduler.is_done:
        while job := plan.scheduler.start_next_job():
            step = job.params["step"]
            required_seconds = SECONDS_BY_STEP.get(step, FINAL_STEP_TIME_S)
            end_times[job.trial] = now + min(required_seconds, job.time_limit_seconds)
            if step == "extract" and required_seconds > job.time_limit_seconds:
                errors[job.trial] = "timeout"
        trial = min(end_times, key=end_times.get)
        now = end_times.pop(trial)
        metadata = {
            "cost": 1 / (trial + 2),
            "accuracy": 0.9,
            "mask": "ff",
            "seconds": 1,
            "milliseconds": 9,
        }
        plan.record_result(create_result(trial, metadata, now, errors.pop(trial, None)))
    return plan, now


@pytest.mark.parametrize("worker_count", [1, 2, 16])
@pytest.mark.parametrize(("minutes", "min_pair_count"), [(4, 8), (20, 8), (600, RECIPE_PAIR_COUNT)])
def test_selection_plan_finishes_within_time_limit(minutes, min_pair_count, worker_count):
    deadline = 60 * minutes
    plan, elapsed_seconds = simulate_recipe(deadline, worker_count)
    assert elapsed_seconds <= deadline + FINAL_STEP_TIME_S
    assert all(map(plan.get_result, plan.get_join_steps()))
    finished_count = sum(plan.get_result(step) is not None for step in plan.selection_steps)
    assert min_pair_count <= finished_count <= RECIPE_PAIR_COUNT


@pytest.mark.parametrize(("keep_above", "expected"), [(0.94, ["c", "a"]), (0.99, ["c"])])
def test_selection_plan_keeps_networks_above_accuracy_threshold(keep_above, expected):
    accuracy_by_network = {"a": 0.945, "b": 0.93, "c": 0.95}
    settings = {
        "features.backbones": list(accuracy_by_network),
        "features.keep": None,
        "features.keep_above": keep_above,
    }
    plan = SelectionPlan(
        validate_config(settings), Budget(None, 60, 1), lambda: 0, lambda job: None
    )
    for network, accuracy in accuracy_by_network.items():
        plan.best_results[network] = create_result(0, {"cost": 1 - accuracy, "accuracy": accuracy})
    assert plan.kept_networks == expected
