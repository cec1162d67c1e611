"""The Python interface of the commands. Heavy libraries load only when they are needed."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bubblenet.errors import InputError, translate_storage_errors

if TYPE_CHECKING:
    from bubblenet.benchmark.runner import Comparison
    from bubblenet.commands.audit import AuditResult
    from bubblenet.commands.estimate import Estimate
    from bubblenet.search import Space
    from bubblenet.storage.directories import Result

DEFAULT_SEED_COUNT = 11  # For `compare`.


@contextmanager
def enter_command_scope() -> Iterator[None]:
    """Open a cache session, and report a full disk as one `RunError`."""
    from bubblenet.data.cache.session import open_cache_session

    with translate_storage_errors(), open_cache_session():
        yield


@enter_command_scope()
def run(
    config: str | Path | Mapping[str, Any] | None = None,
    *,
    out: str | Path,
    data: str | Path | None = None,
    minutes: float | None = None,
    trials: int | None = None,
    searcher: str | None = None,
    seed: int | None = None,
    address: str | None = None,
    folds: int | None = None,
    retrain: bool = False,
    settings: Mapping[str, Any] | None = None,
    quiet: bool = False,
) -> "Result":
    """Search hyperparameters, train an ensemble and score it. The same call resumes a run.

    Args:
        config: A YAML file, the name of a recipe, or a mapping of settings.
        out: The run directory: a path or an S3 URI.
        data: A directory of class directories, or a table of images.
        minutes: The time limit of the whole run. It is 30 if `trials` is not given either.
        trials: The number of distinct candidates.
        searcher: The name of the searcher.
        seed: The random seed of the search and of training, but not of the split.
        address: The address of a running Ray cluster.
        folds: Cross-validate with this many folds, with a search in each.
        retrain: With `folds`, search only in the first fold and retrain its best candidate.
        settings: Overrides of `config`, by dotted key.
        quiet: Whether to print nothing.

    Returns:
        The run's directory, model directory and summary.

    Raises:
        InputError: The data or a setting is invalid, or `out` holds another run.
        RunError: No model could be trained, or storage failed.

    Example:
        >>> result = bubblenet.run(data="labels.csv", out="runs/first", minutes=10)
        >>> result.summary["test"]["accuracy"]
    """
    start_time = time.time()
    from bubblenet.commands.run import run_once
    from bubblenet.config.layers import convert_run_options, get_fold_overrides
    from bubblenet.config.resolved import load_config

    options = convert_run_options(
        data=data, minutes=minutes, trials=trials, searcher=searcher, seed=seed, address=address
    )
    resolved = load_config(config, {**get_fold_overrides(folds), **(settings or {}), **options})
    if resolved.config.split.is_cross_validation:
        from bubblenet.commands.cross_validate import cross_validate

        return cross_validate(resolved, out, retrain, quiet)
    if retrain:
        raise InputError("--retrain requires --folds, and cannot be used with split.fold.")
    return run_once(resolved, out, quiet, start_time)


@enter_command_scope()
def estimate(
    config: str | Path | Mapping[str, Any] | None = None,
    *,
    data: str | Path | None = None,
    minutes: float | None = None,
    trials: int | None = None,
    folds: int | None = None,
    settings: Mapping[str, Any] | None = None,
) -> "Estimate":
    """Estimate the time and disk space of a run on this machine. Nothing is downloaded.

    Args:
        config: As for `run`.
        data: As for `run`.
        minutes: As for `run`.
        trials: As for `run`.
        folds: As for `run`.
        settings: As for `run`.

    Returns:
        The estimate, which prints as a table.

    Raises:
        InputError: The data or a setting is invalid.

    Example:
        >>> bubblenet.estimate(data="labels.csv", trials=20).seconds
    """
    from bubblenet.commands.estimate import estimate_run
    from bubblenet.config.layers import convert_run_options, get_fold_overrides
    from bubblenet.config.resolved import load_config

    options = convert_run_options(data=data, minutes=minutes, trials=trials)
    overrides = {**get_fold_overrides(folds), **(settings or {}), **options}
    return estimate_run(load_config(config, overrides))


@enter_command_scope()
def ensemble(
    runs: str | Path | Iterable[str | Path],
    *,
    out: str | Path,
    settings: Mapping[str, Any] | None = None,
    quiet: bool = False,
) -> "Result":
    """Select a new ensemble from the checkpoints of finished runs, without training.

    Args:
        runs: The directories of runs that have the same data and split.
        out: The output directory.
        settings: Overrides of `ensemble.*`, `report.figures`, `open_test` or `seed`.
        quiet: Whether to print nothing.

    Returns:
        The output directory, the new model's directory and the summary.

    Raises:
        InputError: A run is unfinished, the splits differ, or a setting requires training.

    Example:
        >>> bubblenet.ensemble(["runs/first", "runs/second"], out="runs/both")
    """
    from bubblenet.commands.ensemble import refit_ensemble

    run_paths = [runs] if isinstance(runs, str | Path) else list(runs)
    return refit_ensemble(run_paths, out, settings or {}, quiet)


@enter_command_scope()
def ablate(
    run: str | Path, *, out: str | Path, without: str | Iterable[str] = (), quiet: bool = False
) -> "Result":
    """Repeat a finished run without some components, and compare the results on its test set.

    Args:
        run: The directory of a finished run.
        out: The output directory.
        without: Any of `attention`, `balancing`, `progressive` and `ensemble`. The default is
            every one that the run used.
        quiet: Whether to print nothing.

    Returns:
        The output directory and the summary, with the paired differences in `test.without`.

    Raises:
        InputError: The run is unfinished, has no test scores, or did not use a component.
        RunError: A variant could not be trained.

    Example:
        >>> bubblenet.ablate("runs/first", out="runs/ablation", without="progressive")
    """
    from bubblenet.commands.ablate import run_ablation

    components = [without] if isinstance(without, str) else list(without)
    return run_ablation(run, out, components, quiet)


@enter_command_scope()
def evaluate(
    model: str | Path,
    data: str | Path,
    *,
    out: str | Path,
    classes: Mapping[str, str] | None = None,
    against: str | Path | None = None,
    settings: Mapping[str, Any] | None = None,
    quiet: bool = False,
) -> "Result":
    """Score a model on a labelled cohort, excluding the patients that it was trained or tuned on.

    Args:
        model: A run directory, or its `model` directory.
        data: A directory of class directories, or a table of images.
        out: The output directory.
        classes: The model's class name for each class name of the cohort that differs.
        against: A second model, to compare with by paired tests.
        settings: Overrides of `data.*`, `report.*` or `ensemble.positive`.
        quiet: Whether to print nothing.

    Returns:
        The output directory, the model's directory and the summary.

    Raises:
        InputError: The model or data is invalid, or no image is left to score.

    Example:
        >>> bubblenet.evaluate("runs/first/model", "other_hospital.csv", out="runs/external")
    """
    from bubblenet.commands.evaluate import evaluate_model

    return evaluate_model(model, data, out, classes or {}, against, settings or {}, quiet)


@enter_command_scope()
def export(model: str | Path, *, out: str | Path) -> float:
    """Write a classification model as one ONNX file, and check it against torch.

    Args:
        model: A run directory, or its `model` directory.
        out: The path of the `.onnx` file.

    Returns:
        The largest absolute difference from torch in a probability.

    Raises:
        InputError: The model cannot be exported, or `out` holds another file.

    Example:
        >>> bubblenet.export("runs/first/model", out="model.onnx")
    """
    from bubblenet.experiment.task import locate_model

    task, model_directory = locate_model(model)
    return task.export_model(model_directory, out)


@enter_command_scope()
def audit(
    data: str | Path,
    *,
    out: str | Path,
    config: str | Path | Mapping[str, Any] | None = None,
    settings: Mapping[str, Any] | None = None,
    quiet: bool = False,
) -> "AuditResult":
    """Find duplicates, leaks and shortcuts, and write the split that `run` would use.

    Args:
        data: A directory of class directories, or a table of images.
        out: The output directory.
        config: As for `run`.
        settings: As for `run`.
        quiet: Whether to print nothing.

    Returns:
        The paths of the split and the report, and the findings.

    Raises:
        InputError: The data cannot be split. The findings are written first.

    Example:
        >>> bubblenet.audit("labels.csv", out="audit").findings["copies"]
    """
    from bubblenet.commands.audit import run_audit
    from bubblenet.config.layers import convert_run_options
    from bubblenet.config.resolved import load_config

    resolved = load_config(config, {**(settings or {}), **convert_run_options(data=data)})
    return run_audit(resolved.config, out, quiet)


@enter_command_scope()
def fetch(name: str, *, out: str | Path, quiet: bool = False) -> Path:
    """Download a public data set and verify its checksums. The same call resumes a download.

    Args:
        name: The data set: `figshare`.
        out: The output directory.
        quiet: Whether to print nothing.

    Returns:
        The absolute path of `out`, to be passed as `data`.

    Raises:
        InputError: The name is unknown, or the disk has too little free space.
        RunError: The download failed.

    Example:
        >>> bubblenet.run(data=bubblenet.fetch("figshare", out="figshare"), out="runs/figshare")
    """
    from bubblenet.commands.fetch import fetch_dataset

    return fetch_dataset(name, out, quiet)


@enter_command_scope()
def compare(
    config: str | Path | Mapping[str, Any] | None = None,
    *,
    out: str | Path,
    data: str | Path | None = None,
    function: str | Callable[..., float | None] | None = None,
    space: "str | Space | None" = None,
    optimum: float | None = None,
    tables: str | Path | Iterable[str | Path] | None = None,
    searchers: str | Iterable[str] | None = None,
    seeds: int = DEFAULT_SEED_COUNT,
    trials: int | None = None,
    minutes: float | None = None,
    simulated_workers: int = 1,
    address: str | None = None,
    ray: bool = True,
    settings: Mapping[str, Any] | None = None,
    quiet: bool = False,
) -> "Comparison":
    """Compare searchers at equal cost over several seeds. The same call resumes or extends it.

    The problem is one of `data`, `function` and `tables`. If `config` sets `baselines` and no
    searcher is named, this compares the tuned network with simpler models instead.

    Args:
        config: As for `run`.
        out: The output directory.
        data: Images, as for `run`.
        function: A function from a dictionary of parameters to a loss, or its `module:name`.
        space: The function's `Space`, or its `module:name`.
        optimum: The function's lowest possible loss, if it is known.
        tables: Tuning tables, by name or as CSV files.
        searchers: Names with optional arguments, such as `dcwoa:population=20`.
        seeds: The number of searches for each searcher and problem.
        trials: The number of candidates in each search.
        minutes: The simulated time limit of each search.
        simulated_workers: The number of concurrent trials in each search.
        address: The address of a running Ray cluster.
        ray: If false, every search runs in this process.
        settings: As for `run`.
        quiet: Whether to print nothing.

    Returns:
        The output directory, the report's path, the verdict and the summary.

    Raises:
        InputError: An argument is invalid, or `out` holds another comparison.
        RunError: The searches could not finish.

    Example:
        >>> bubblenet.compare(function=loss, space=space, searchers=["auto", "tpe"], out="duel")
    """
    from bubblenet.benchmark.request import build_request
    from bubblenet.config.layers import convert_run_options
    from bubblenet.config.resolved import load_config

    options = convert_run_options(
        data=data, minutes=minutes, trials=trials, address=address, ray=None if ray else False
    )
    overrides = {**(settings or {}), **options}
    if config is not None and not (searchers or function or tables):
        resolved = load_config(config, overrides)
        if resolved.config.baselines:
            from bubblenet.commands.baselines import compare_with_baselines

            return compare_with_baselines(resolved, out, seeds, quiet)
    request = build_request(
        config,
        overrides,
        function=function,
        space=space,
        optimum=optimum,
        tables=tables,
        searchers=searchers,
        seeds=seeds,
        simulated_workers=simulated_workers,
    )
    from bubblenet.benchmark.runner import run_comparison

    return run_comparison(request, out, quiet)


@enter_command_scope()
def load(model: str | Path) -> Any:
    """Load a trained model. This needs neither Ray nor a network connection.

    Args:
        model: A run directory, or its `model` directory.

    Returns:
        A `Bundle` for classification, or a `Segmenter` for segmentation. Both have `predict`.

    Raises:
        InputError: `model` holds no model, or a corrupt or newer one.

    Example:
        >>> bubblenet.load("runs/first/model").predict(["scan.png"]).labels
    """
    from bubblenet.experiment.task import locate_model

    task, model_directory = locate_model(model)
    return task.load_model(model_directory)
