"""Validate the arguments of a comparison. This module imports quickly, so errors appear at once."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bubblenet.benchmark.function_problem import Objective, create_function_problem
from bubblenet.benchmark.problem import Problem
from bubblenet.benchmark.searchers import SearcherSpec, parse_searchers
from bubblenet.benchmark.table_sources import load_table_problems
from bubblenet.config.layers import Settings, flatten_settings, load_settings
from bubblenet.config.resolved import ResolvedConfig
from bubblenet.config.schema import Config
from bubblenet.config.validation import validate_config
from bubblenet.data.manifest import Manifest
from bubblenet.errors import InputError
from bubblenet.experiment.search_space import build_optimizer
from bubblenet.search import Space
from bubblenet.search.dimensions import Integer

DEFAULT_TRIALS = 50
# The prefixes of the settings that apply to functions and tables too.
COMMON_KEY_PREFIXES = ("trials", "minutes", "cluster.", "stages.reduction", "stages.order")
SEARCHER_KEYS = ("search.searcher", "search.options")


@dataclass(frozen=True)
class ComparisonRequest:
    """The validated arguments of `bubblenet compare`."""

    kind: str  # "images", "function" or "tables".
    resolved: ResolvedConfig
    searchers: dict[str, SearcherSpec]  # By label.
    swarm_settings: dict[str, dict[str, Any] | None]  # By label.
    seed_count: int
    simulated_workers: int
    problems: Sequence[Problem]  # Empty for images, whose slow preparation is left to the runner.
    manifest: Manifest

    @property
    def config(self) -> Config:
        return self.resolved.config

    @property
    def setup(self) -> Settings:
        """The settings that affect every search, apart from its problem."""
        return {
            "kind": self.kind,
            "trials": self.config.trials,
            "minutes": self.config.minutes,
            "simulated_workers": self.simulated_workers,
            "stages.reduction": self.config.stages.reduction,
            "stages.order": self.config.stages.order,
        }


def build_request(
    config: str | Path | Mapping[str, Any] | None,
    overrides: Settings,
    *,
    function: str | Objective | None,
    space: str | Space | None,
    optimum: float | None,
    tables: str | Path | Iterable[str | Path] | None,
    searchers: str | Iterable[str] | None,
    seeds: int,
    simulated_workers: int,
) -> ComparisonRequest:
    """Validate the arguments of `bubblenet.compare`, and load its problems or its manifest.

    Raises:
        InputError: If an argument is invalid.
    """
    _check_positive_integer("--seeds", seeds)
    _check_positive_integer("--simulated-workers", simulated_workers)
    overrides = flatten_settings(overrides)
    has_images = config is not None or any(key.startswith("data.") for key in overrides)
    kind = _select_kind(images=has_images, function=function is not None, tables=bool(tables))
    if function is None and (space is not None or optimum is not None):
        raise InputError("--space and --optimum apply only to --function. Remove them.")
    searcher_specs = parse_searchers(searchers)
    if has_images:
        raw_config = _load_image_settings(config, overrides)
    else:
        raw_config = _load_common_settings(overrides)
    resolved = ResolvedConfig.from_settings(raw_config)
    validated_config = resolved.config
    validated_config.task_settings.check_command(
        "compare", "Use 'run', which compares its optimizers itself."
    )
    problems = _load_problems(validated_config, function, space, optimum, tables)
    search_space = problems[0].space if problems else build_optimizer(validated_config).space
    if not search_space:
        raise InputError(
            "search.space is empty, so every searcher would train the same network. Add a "
            "parameter to it."
        )
    return ComparisonRequest(
        kind=kind,
        resolved=resolved,
        searchers=searcher_specs,
        swarm_settings={
            label: searcher.describe_swarm(search_space)
            for label, searcher in searcher_specs.items()
        },
        seed_count=int(seeds),
        simulated_workers=int(simulated_workers),
        problems=problems,
        manifest=_read_manifest(validated_config) if has_images else Manifest([], None),
    )


def _check_positive_integer(option: str, value: object) -> None:
    if not isinstance(value, Integer) or value < 1:
        raise InputError(f"{option} must be an integer >= 1, got {value!r}.")


def _select_kind(**is_requested: bool) -> str:
    kinds = [kind for kind in is_requested if is_requested[kind]]
    if len(kinds) != 1:
        raise InputError(
            "Specify exactly one of images (CONFIG or --data), a --function, or tuning tables "
            f"(--table), got {' and '.join(kinds) or 'none'}."
        )
    return kinds[0]


def _load_problems(
    config: Config,
    function: str | Objective | None,
    space: str | Space | None,
    optimum: float | None,
    tables: str | Path | Iterable[str | Path] | None,
) -> Sequence[Problem]:
    if function is not None:
        if config.minutes is not None:
            raise InputError("--minutes does not apply to --function. Use --trials.")
        return [create_function_problem(function, space, optimum)]
    if not tables:
        return []
    problems = load_table_problems(tables)
    untimed_names = [problem.name for problem in problems if not problem.has_timings]
    if config.minutes is not None and untimed_names:
        raise InputError(f"--minutes needs a seconds column in {untimed_names[0]}. Use --trials.")
    return problems


def _load_common_settings(overrides: Settings) -> Settings:
    validate_config(overrides)  # First, so that a misspelt key gets a suggestion.
    image_keys = [key for key in overrides if not key.startswith(COMMON_KEY_PREFIXES)]
    if image_keys:
        raise InputError(f"The setting {image_keys[0]} applies only to images. Remove it.")
    return overrides if "minutes" in overrides else {"trials": DEFAULT_TRIALS, **overrides}


def _load_image_settings(
    config: str | Path | Mapping[str, Any] | None, overrides: Settings
) -> Settings:
    searcher_keys = [key for key in overrides if key.startswith(SEARCHER_KEYS)]
    if searcher_keys:
        raise InputError(
            f"Set {searcher_keys[0]} with --searcher, as in --searcher dcwoa:population=20."
        )
    settings = load_settings(config, overrides)
    if settings.get("trials") is None and settings.get("minutes") is None:
        raise InputError(
            "A comparison on images trains a full search for each searcher and seed, so it has no "
            "default budget. Set the budget of one search with --trials or --minutes."
        )
    return {key: value for key, value in settings.items() if key not in SEARCHER_KEYS}


def _read_manifest(config: Config) -> Manifest:
    from bubblenet.experiment.inputs import read_data  # It imports OpenCV, which is slow.

    return read_data(config)
