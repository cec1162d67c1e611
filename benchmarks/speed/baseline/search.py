"""The timed process: Tune, OptunaSearch and ASHA on task.json in the working directory."""

import json
import os
import sys
import time
from pathlib import Path

from ray import tune
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search.optuna import OptunaSearch
from resource_usage import START_TIME_VARIABLE

from baseline import recipe
from baseline.image_cache import save_resized_images
from baseline.recorder import SearchRecorder
from bubblenet.cluster.connection import start_private_cluster

CONCURRENT_TRIALS = 2
MAX_INITIAL_FAILURES = 4  # Abort after this many failed trials if no epoch has finished.


class DeadlineStopper(tune.Stopper):
    """Stops at an absolute time, because Tune's `time_budget_s` excludes start-up."""

    def __init__(self, deadline: float, recorder: SearchRecorder) -> None:
        self._deadline = deadline
        self._recorder = recorder

    def __call__(self, trial_id: str, result: dict) -> bool:
        return False

    def stop_all(self) -> bool:
        if self._recorder.failure_count >= MAX_INITIAL_FAILURES and not self._recorder.trials:
            return True
        return time.time() >= self._deadline


def run_trial(config: dict, directory: str) -> None:
    from baseline.trainer import train_model  # Imported here, so that the driver skips timm.

    train_model(config, Path(directory))


def build_search_space(first_candidate: dict | None) -> dict:
    """Return the recipe's ranges, widened to include `first_candidate`."""
    space = {}
    for name, (low, high, is_log) in recipe.SPACE.items():
        if first_candidate:
            low = min(low, first_candidate[name])
            high = max(high, first_candidate[name])
        space[name] = tune.loguniform(low, high) if is_log and low > 0 else tune.uniform(low, high)
    return space


def main() -> None:
    directory = Path.cwd()
    start_time = float(os.environ[START_TIME_VARIABLE])
    task = json.loads((directory / "task.json").read_text())
    first_candidate = task["first"]
    deadline = start_time + task["marks"][-1]
    recorder = SearchRecorder(directory, start_time, task["marks"])
    if task["tuned"]:
        for split_name in ("train", "val"):
            image_paths = [path for path, _ in task[split_name]]
            save_resized_images(image_paths, directory / f"{split_name}.npy")
    # The CPU count limits concurrency. `max_concurrent_trials` would leave no trial pending, and
    # Tune reuses a finished trial's actor only for a pending one.
    with start_private_cluster(CONCURRENT_TRIALS * task["threads"]):
        trainable = tune.with_parameters(run_trial, directory=str(directory))
        tune.Tuner(
            tune.with_resources(trainable, {"cpu": task["threads"]}),
            param_space=build_search_space(first_candidate),
            tune_config=tune.TuneConfig(
                metric="loss",
                mode="min",
                num_samples=-1,
                search_alg=OptunaSearch(
                    seed=task["seed"],
                    points_to_evaluate=[first_candidate] if first_candidate else None,
                ),
                scheduler=ASHAScheduler(
                    max_t=recipe.EPOCHS,
                    grace_period=recipe.GRACE_EPOCHS,
                    reduction_factor=recipe.REDUCTION_FACTOR,
                ),
                reuse_actors=task["tuned"],
            ),
            run_config=tune.RunConfig(
                name="tune",
                storage_path=str(directory),
                stop=DeadlineStopper(deadline, recorder),
                callbacks=[recorder],
                checkpoint_config=tune.CheckpointConfig(num_to_keep=1),
                verbose=0,
            ),
        ).fit()
    if not recorder.trials:
        sys.exit("No trial finished an epoch.")
    if time.time() < deadline:  # After Ctrl-C, Tune returns as if it had finished.
        sys.exit("The search ended before its deadline.")
    metadata = recorder.build_metadata() | {"first_candidate": first_candidate}
    (directory / "search.json").write_text(json.dumps(metadata))


if __name__ == "__main__":
    main()
