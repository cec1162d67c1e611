"""Measure how well cheap stages predict the last stage's ranking, on validation patients.

python benchmarks/rungs.py figshare/labels.csv

Each trial runs every stage, and also two cheaper alternatives to the first stage.
"""

import argparse
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from joblib import Parallel, delayed
from scipy.stats import spearmanr

from bubblenet.config.layers import load_settings
from bubblenet.config.validation import validate_config
from bubblenet.data.cache.access import open_cache_root
from bubblenet.data.cache.image_cache import build_cache
from bubblenet.data.dataset import seal_test_set
from bubblenet.experiment.inputs import read_data
from bubblenet.experiment.search_space import build_optimizer
from bubblenet.metrics.scores import compute_log_loss
from bubblenet.report.terminal import Terminal
from bubblenet.search.schedulers import Job
from bubblenet.tasks.classification.audit import Audit
from bubblenet.tasks.classification.fine_tuning_preparation import CLASSIFICATION_TRAINER
from bubblenet.train.models.backbones import resolve_initial_weights
from bubblenet.train.stage import run_stage
from bubblenet.train.workload import Workload, get_weights_key

TRIAL_COUNT = 8
STAGE_SETTINGS = {"stages.sizes": [88, 128, 176], "stages.epochs": [1, 1.5, 2]}
CHEAP_FIRST_STAGES = {
    "head only, 88 px, 1 epoch": {"stages.sizes": [88], "stages.epochs": 1, "stages.unfreeze": 0},
    "88 px, 0.3 epochs": {"stages.sizes": [88, 128], "stages.epochs": 0.3},
}


def run_trial(workload, raw_config, trial, params):
    """Return (log loss, CPU seconds) for each cheap first stage, then for each regular stage."""
    torch.set_num_threads(1)
    stages = [(settings, 0) for settings in CHEAP_FIRST_STAGES.values()]
    stages += [(STAGE_SETTINGS, stage) for stage in range(len(STAGE_SETTINGS["stages.sizes"]))]
    results = []
    for settings, stage in stages:
        stage_workload = replace(workload, config=validate_config(raw_config | settings))
        start_time = time.process_time()
        result = run_stage(stage_workload, Job(trial, stage, params), torch.device("cpu"))
        loss = compute_log_loss(workload.data.val.labels, result.validation_outputs)
        results.append((loss, time.process_time() - start_time))
    formatted_params = {key: f"{value:.2g}" for key, value in params.items()}
    print(formatted_params, np.round(results, 3)[:, 0], flush=True)
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table")
    table_path = parser.parse_args().table
    overrides = {"data.path": table_path, "search.searcher": "random", "trials": TRIAL_COUNT}
    raw_config = load_settings(None, overrides)
    config = validate_config(raw_config)
    cache_root = open_cache_root(config)
    audit = Audit(config, read_data(config), Terminal(quiet=True))
    sizes = STAGE_SETTINGS["stages.sizes"]
    cache = build_cache(audit.images, config.preprocess, sizes, cache_root, 2)
    weights = {get_weights_key(config.model): resolve_initial_weights(config.model, cache_root)}
    optimizer = build_optimizer(config)
    with tempfile.TemporaryDirectory() as directory:
        workload = Workload(
            config,
            seal_test_set(audit.samples, cache)[0],
            Path(directory),
            weights,
            runner=CLASSIFICATION_TRAINER,
        )
        jobs = (
            delayed(run_trial)(workload, raw_config, trial, optimizer.ask().params)
            for trial in range(TRIAL_COUNT)
        )
        losses, seconds = np.array(Parallel(-1)(jobs)).T
    labels = list(CHEAP_FIRST_STAGES)
    for size, epochs in zip(sizes, STAGE_SETTINGS["stages.epochs"], strict=True):
        labels.append(f"{size} px, {epochs} epochs")
    final_losses = losses[-1]
    print("| Stage | CPU seconds | Rank correlation with last stage | Final loss of best trial |")
    for label, stage_losses, stage_seconds in zip(labels, losses, seconds, strict=True):
        correlation = spearmanr(stage_losses, final_losses).statistic
        final_loss = final_losses[stage_losses.argmin()]
        print(f"| {label} | {stage_seconds.mean():.0f} | {correlation:.2f} | {final_loss:.3f} |")
    print(f"The mean final loss is {final_losses.mean():.3f}.")


if __name__ == "__main__":
    main()
