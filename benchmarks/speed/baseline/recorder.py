"""A Tune callback that keeps the best checkpoint so far at each of a list of times."""

import math
import time
from pathlib import Path

from ray import tune


class SearchRecorder(tune.Callback):
    """Records every trial's validation losses. `snapshot_seconds` count from `start_time`."""

    def __init__(self, directory: Path, start_time: float, snapshot_seconds: list[float]) -> None:
        self._directory = directory
        self._start_time = start_time
        self._snapshot_seconds = snapshot_seconds
        self._improvements: list[dict] = []  # Results that were the best so far when reported.
        self._actor_pids: set[int] = set()
        self._precision = None
        self.trials: dict[str, dict] = {}
        self.failure_count = 0

    def on_trial_result(self, iteration, trials, trial, result: dict, **info) -> None:
        elapsed_seconds = time.time() - self._start_time
        if elapsed_seconds > self._snapshot_seconds[-1]:
            return
        loss = result["loss"]
        new_entry = {"trial": len(self.trials), **trial.config, "seconds": [], "val_log_loss": []}
        entry = self.trials.setdefault(trial.trial_id, new_entry)
        entry["seconds"].append(elapsed_seconds)
        entry["val_log_loss"].append(loss)
        self._actor_pids.add(result["pid"])
        self._precision = result["precision"]
        best_loss = self._improvements[-1]["val_log_loss"] if self._improvements else math.inf
        if loss < best_loss:
            # Keep one file per snapshot. A hard link takes no time, and outlives Tune's copy.
            snapshot_index = sum(seconds < elapsed_seconds for seconds in self._snapshot_seconds)
            checkpoint_path = self._directory / f"best-{snapshot_index}.pt"
            checkpoint_path.unlink(missing_ok=True)
            checkpoint_path.hardlink_to(Path(trial.path, result["checkpoint_dir_name"], "model.pt"))
            self._improvements.append(
                {
                    "reported": elapsed_seconds,
                    "trial": entry["trial"],
                    "epoch": result["training_iteration"],
                    "val_log_loss": loss,
                    "checkpoint": checkpoint_path.name,
                }
            )

    def on_trial_error(self, iteration, trials, trial, **info) -> None:
        self.failure_count += 1

    def build_metadata(self) -> dict:
        curve = []
        for seconds in self._snapshot_seconds:
            improvements = [entry for entry in self._improvements if entry["reported"] <= seconds]
            if improvements:
                curve.append({"seconds": seconds, **improvements[-1]})
        return {
            "curve": curve,
            "candidates": len(self.trials),
            "epochs": sum(len(trial["seconds"]) for trial in self.trials.values()),
            "actors": len(self._actor_pids),
            "failed": self.failure_count,
            "precision": self._precision,
            "trials": list(self.trials.values()),
        }
