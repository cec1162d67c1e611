"""Measure regret under noise, failures, conditions, many parameters and a biased first stage.

python benchmarks/searchers/conditions.py
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
from markdown_table import print_table
from runs import SEED_COUNT, compute_regret_curves, create_optimizer, run_search
from tasks import Task, compute_sphere, create_function_task

from bubblenet.search import Choice, Float, Space, create
from bubblenet.search.space import Params

TRIAL_COUNT = 40
SEARCHERS = ("auto", "stock-tpe", "random")

TaskFactory = Callable[[int], Task]


def create_sphere_task(seed: int) -> Task:
    return create_function_task("sphere", seed, "fffic")


def create_corrupted_task(
    corrupt_loss: Callable[[float, np.random.Generator], float], seed: int
) -> Task:
    """Create a task that reports corrupted losses, and is scored by the true regret."""
    task = create_sphere_task(seed)
    rng = np.random.default_rng(seed)
    return replace(task, compute_loss=lambda params: corrupt_loss(task.compute_regret(params), rng))


def create_failing_region_task(seed: int) -> Task:
    task = create_sphere_task(seed)

    def compute_loss(params: Params) -> float:
        # The outer tenth at each end of the range fails. It never contains the optimum.
        return task.compute_loss(params) if 0.1 < params["f0"] < 0.9 else np.inf

    return replace(task, compute_loss=compute_loss)


def create_corner_task(seed: int) -> Task:
    optimum = np.random.default_rng(seed).integers(2, size=6)

    def compute_loss(params: Params) -> float:
        return 200 * float(np.abs(np.array(list(params.values())) - optimum).mean())

    return Task(Space({f"x{index}": Float(0, 1) for index in range(6)}), compute_loss, compute_loss)


def create_conditional_task(seed: int) -> Task:
    rate, momentum, beta = np.random.default_rng(seed).uniform(0.1, 0.9, 3)
    space = Space(
        optimizer=Choice(["adam", "sgd", "rmsprop"]),
        rate=Float(0, 1),
        momentum=Float(0, 1, when={"optimizer": ["sgd"]}),
        beta=Float(0, 1, when={"optimizer": ["adam"]}),
    )

    def compute_loss(params: Params) -> float:
        offsets = [
            params["rate"] - rate,
            params.get("momentum", momentum) - momentum,
            params.get("beta", beta) - beta,
        ]
        penalty = {"sgd": 0, "adam": 10, "rmsprop": 20}[params["optimizer"]]
        return penalty + 400 * float(compute_sphere(np.array(offsets)))

    return Task(space, compute_loss, compute_loss)


CONDITIONS: dict[str, TaskFactory] = {
    "A sphere in 5 parameters": create_sphere_task,
    "with noise of standard deviation 10": partial(
        create_corrupted_task, lambda loss, rng: loss + rng.normal(0, 10)
    ),
    "with 10% of losses multiplied by 10^6": partial(
        create_corrupted_task, lambda loss, rng: loss * (1e6 if rng.random() < 0.1 else 1)
    ),
    "with 20% of trials failing at random": partial(
        create_corrupted_task, lambda loss, rng: np.inf if rng.random() < 0.2 else loss
    ),
    "with a region that always fails": create_failing_region_task,
    "Optimum in a corner": create_corner_task,
    "Conditional parameters": create_conditional_task,
    "An ellipsoid in 20 parameters": partial(
        create_function_task, "ellipsoid", type_codes="ffffffiioc" * 2
    ),
    "An ellipsoid in 50 parameters": partial(
        create_function_task, "ellipsoid", type_codes="ffffffiioc" * 5
    ),
}


def measure_mean_regret(searcher: str, create_task: TaskFactory) -> float:
    regrets = []
    for seed in range(SEED_COUNT):
        task = create_task(seed)
        optimizer = create_optimizer(searcher, task.space, TRIAL_COUNT, seed)
        regrets.append(compute_regret_curves(run_search(optimizer, task, TRIAL_COUNT, seed))[-1])
    return np.mean(regrets)


def measure_two_stage_regret(seed: int, bias: float, *, reports_second_stage: bool) -> float:
    """Promote the best third to a second stage, and return the lowest regret there.

    `bias` is the weight of an unrelated function in the first stage's loss.
    """
    task = create_sphere_task(seed)
    unrelated_task = create_sphere_task(seed + SEED_COUNT)
    optimizer = create("auto", task.space, budget=TRIAL_COUNT, seed=seed)
    first_stage_losses = []
    promoted_regrets = []
    for _ in range(TRIAL_COUNT):
        candidate = optimizer.ask()
        regret = task.compute_regret(candidate.params)
        loss = 500 + (1 - bias) * regret + bias * unrelated_task.compute_regret(candidate.params)
        first_stage_losses.append(loss)
        optimizer.tell(candidate, loss)
        if loss <= np.quantile(first_stage_losses, 1 / 3):
            promoted_regrets.append(regret)
            if reports_second_stage:
                optimizer.tell(candidate, regret, stage=1)
    return min(promoted_regrets)


def main() -> None:
    condition_rows = [
        [name, *(measure_mean_regret(searcher, create_task) for searcher in SEARCHERS)]
        for name, create_task in CONDITIONS.items()
    ]
    print_table([f"Regret at {TRIAL_COUNT} trials", *SEARCHERS], condition_rows)

    stage_rows = []
    for bias in (0.0, 0.3):
        row = [bias]
        for reports_second_stage in (True, False):
            regrets = [
                measure_two_stage_regret(seed, bias, reports_second_stage=reports_second_stage)
                for seed in range(SEED_COUNT)
            ]
            row.append(np.mean(regrets))
        stage_rows.append(row)
    print_table(["Bias of the first stage", "Both stages reported", "First stage only"], stage_rows)


if __name__ == "__main__":
    main()
