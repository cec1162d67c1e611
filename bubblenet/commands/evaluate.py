"""The `evaluate` command: read a cohort, and have the model's task score it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bubblenet.config.layers import check_evaluation_settings, convert_run_options
from bubblenet.config.resolved import load_config
from bubblenet.experiment.task import EvaluationRequest, locate_model
from bubblenet.storage.directories import Result


def evaluate_model(
    model: str | Path,
    data: str | Path,
    out: str | Path,
    class_mapping: Mapping[str, str],
    against: str | Path | None,
    settings: Mapping[str, Any],
    quiet: bool,
) -> Result:
    overrides = {**settings, **convert_run_options(data=data)}
    check_evaluation_settings(overrides)
    task, model_directory = locate_model(model)
    config = load_config(task.settings.recipe, overrides).config
    manifest = task.read_data(config)
    return task.evaluate(
        EvaluationRequest(model_directory, config, manifest, out, class_mapping, against, quiet)
    )
