"""The `estimate` command: predict a run's time and disk space on this machine."""

import math
from dataclasses import dataclass

from bubblenet.config.resolved import ResolvedConfig
from bubblenet.config.sections.search import Cluster
from bubblenet.data.splits.assignment import validate_split
from bubblenet.experiment.stage_defaults import RUN_OVERHEAD_S
from bubblenet.experiment.task import get_task
from bubblenet.hardware import compute_scaling_config, detect_hardware
from bubblenet.report.formatting import format_count

SECONDS_PER_UNIT = {"day": 86_400, "hour": 3600, "minute": 60}


@dataclass(frozen=True, repr=False)
class Estimate:
    """The result of `bubblenet.estimate`.

    Attributes:
        plan: Lines that describe the run, by title.
        seconds: The expected duration.
        seconds_without_a_limit: The duration without `minutes`, or None if `trials` is not set.
        cache_bytes: The space that the run adds to the cache.
        run_bytes: An upper bound on the size of the run directory.
    """

    plan: dict[str, str]
    seconds: float
    seconds_without_a_limit: float | None
    cache_bytes: float
    run_bytes: float

    def __repr__(self) -> str:
        duration = _format_time_span(self.seconds)
        unlimited_seconds = self.seconds_without_a_limit
        if unlimited_seconds is None:
            time = f"{duration}, which is the limit"
        elif unlimited_seconds > self.seconds:
            unlimited_duration = _format_time_span(unlimited_seconds)
            time = (
                f"{duration}, which is the limit. All trials would take about {unlimited_duration}"
            )
        else:
            time = f"about {duration}"
        disk = (
            f"{_format_bytes(self.cache_bytes)} in the cache, and up to "
            f"{_format_bytes(self.run_bytes)} in --out"
        )
        lines = self.plan | {"Time": time, "Disk": disk}
        return "\n".join(f"{title:<11} {line}" for title, line in lines.items())


def estimate_run(resolved: ResolvedConfig) -> Estimate:
    config = resolved.config
    task = get_task(config)
    task.check_search(config)
    samples = validate_split(task.read_data(config).samples, config.split)
    samples = [sample for sample in samples if sample.split != "excluded"]
    # torch loads only now, so that an input error is reported at once.
    from bubblenet.train.random_state import preserve_random_state
    from bubblenet.train.train_step import limit_threads

    fold_count = (config.split.folds or 1) if config.split.is_cross_validation else 1
    cluster = Cluster() if config.cluster.address else config.cluster
    scaling_config = compute_scaling_config(
        cluster, detect_hardware(), config.trials, task.is_cpu_bound
    )
    time_limit = math.inf
    if config.minutes:
        time_limit = 60 * config.minutes
        resolved = resolved.with_overrides({"minutes": config.minutes / fold_count})
    with limit_threads(scaling_config.cpus_per_worker), preserve_random_state():
        cost = task.estimate_cost(resolved, samples, scaling_config)
    unlimited_seconds = None
    if config.trials:
        unlimited_seconds = cost.shared_seconds + fold_count * (RUN_OVERHEAD_S + cost.seconds)

    train_count = sum(sample.split == "train" for sample in samples)
    plan = {
        "Training": f"{train_count:,} of {len(samples):,}",
        "Work": cost.description,
        "Workers": f"{scaling_config}, on this machine",
    }
    if fold_count > 1:
        plan["Training"] += f", in each of {fold_count} folds"
    if scaling_config.gpu_problem:
        plan["GPU"] = scaling_config.gpu_problem
    seconds = min(unlimited_seconds or time_limit, time_limit)
    return Estimate(plan, seconds, unlimited_seconds, cost.cache_bytes, fold_count * cost.run_bytes)


def _format_time_span(seconds: float) -> str:
    units = (unit for unit, length in SECONDS_PER_UNIT.items() if seconds >= 2 * length)
    unit = next(units, "minute")
    return format_count(max(round(seconds / SECONDS_PER_UNIT[unit]), 1), unit)


def _format_bytes(byte_count: float) -> str:
    if byte_count >= 1e9:
        return f"{byte_count / 1e9:.1f} GB"
    return f"{math.ceil(byte_count / 1e6)} MB"
