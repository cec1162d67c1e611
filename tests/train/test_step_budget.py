from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bubblenet.train import step_budget
from bubblenet.train.plan import StagePlan
from bubblenet.train.step_budget import MIN_STEP_FRACTION, StepBudget

PLAN = StagePlan(64, 64, 1, 32, 1e-3, 1)


def simulate_stage(
    planned_steps,
    deadline,
    get_step_seconds=lambda now: 1.0,
    may_extend=True,
    stage_count=1,
    untimed_steps=0,
):
    """Run a StepBudget on a fake clock. Return the progress at each step, and the end time."""
    clock = SimpleNamespace(now=0.0)
    clock.time = lambda: clock.now
    workload = SimpleNamespace(deadline=deadline, may_extend_last_stage=may_extend)
    progress = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(step_budget, "time", clock)
        budget = StepBudget(workload, [PLAN] * stage_count, planned_steps, 0, untimed_steps)
        while budget.remaining_fraction > 0:
            progress.append(budget.start_step())
            clock.now += get_step_seconds(clock.now)
    return progress, clock.now


@given(st.integers(1, 500))
def test_step_budget_spaces_steps_evenly_without_deadline(planned_steps):
    progress, _ = simulate_stage(planned_steps, None)
    expected = [(step + 0.5) / planned_steps for step in range(planned_steps)]
    assert progress == pytest.approx(expected)


@given(st.integers(100, 900), st.floats(0.5, 2))
def test_step_budget_completes_at_deadline_despite_speed_change(planned_steps, later_step_seconds):
    progress, end_time = simulate_stage(
        planned_steps, 160, lambda now: 1.0 if now < 60 else later_step_seconds
    )
    assert 157 < end_time < 161
    assert progress == sorted(progress)
    assert progress[-1] > 0.98


def test_step_budget_extends_last_stage_to_deadline():
    progress, _ = simulate_stage(100, 150)
    assert len(progress) == pytest.approx(150, abs=1)


@pytest.mark.parametrize(
    ("deadline", "options"),
    [(150, {"may_extend": False}), (150, {"stage_count": 2}), (250, {})],
    ids=["fixed_epochs", "early_stage", "time_for_another_stage"],
)
def test_step_budget_keeps_planned_steps_if_extension_does_not_apply(deadline, options):
    progress, _ = simulate_stage(100, deadline, **options)
    assert len(progress) == 100


def test_step_budget_ignores_graph_capture_and_queued_steps():
    def generate_host_durations():
        yield from [0.3, 0.02, 0.02, 0.5]
        while True:  # Steps are queued without blocking, and each epoch ends with a sync.
            yield from [0.0] * 16 + [0.006] * 36 + [17 * 0.006]

    durations = generate_host_durations()
    progress, _ = simulate_stage(1000, 14, lambda now: next(durations), untimed_steps=20)
    assert progress == pytest.approx([(step + 0.5) / 1000 for step in range(1000)])


def test_step_budget_gives_early_stage_minimum_step_fraction():
    progress, _ = simulate_stage(100, 100, stage_count=20)
    assert len(progress) == 100 * MIN_STEP_FRACTION


def test_step_budget_prioritizes_deadline_over_minimum_step_fraction():
    _, end_time = simulate_stage(100, 25, stage_count=20)
    assert end_time <= 25
