"""Detect settings that have no effect with the selected task or command."""

from functools import reduce
from typing import Any

from bubblenet.config.schema import SEARCHABLE_PREFIXES, Config
from bubblenet.config.task_settings import IgnoredSettings, load_task_settings
from bubblenet.errors import InputError

IGNORED_WITH_FIXED_MEMBERS = IgnoredSettings(
    "ensemble.fixed (as in the recipe weighted-ensemble), which trains every member to the end "
    "without a search",
    ("search.", "trials", "stages.order", "stages.reduction", "ensemble.members", "baselines"),
)
IGNORED_BY_EVALUATE = IgnoredSettings(
    "evaluate, which scores the model unchanged",
    tuple(
        key
        for name in Config.model_fields
        if name not in ("seed", "data", "report", "cluster")
        for key in (name, f"{name}.")
    ),
    exceptions=("ensemble.positive",),
)


def list_ignored_settings(config: Config) -> list[IgnoredSettings]:
    """Return every group of settings that a run with `config` never reads."""
    task = config.task_settings
    foreign_sections = tuple(
        f"{section}."
        for other_task in load_task_settings().values()
        if other_task.name != task.name
        for section in other_task.sections
    )
    groups = [
        *task.list_ignored_settings(config),
        IgnoredSettings(task.description, foreign_sections),
    ]
    if config.ensemble.fixed and not task.has_single_stage:
        groups.append(IGNORED_WITH_FIXED_MEMBERS)
    return groups


def is_ignored(config: Config, key: str) -> bool:
    """Return whether a run with `config` never reads the setting `key`."""
    return _find_ignoring_group(config, key) is not None


def drop_or_reject_ignored(
    settings: dict[str, Any], config: Config, explicit_keys: set[str], stored_keys: set[str]
) -> None:
    """Remove the ignored non-default values from `settings`, which `config` was built from.

    Keys in `stored_keys` come from a run's config.yaml, and are kept.

    Raises:
        InputError: An ignored key is in `explicit_keys`, the search space or a fixed member.
    """
    for key in sorted(settings.keys() - stored_keys):
        group = _find_ignoring_group(config, key)
        is_empty_section = "." not in key and settings[key] is None
        if group is None or is_empty_section or _has_default_value(config, key):
            continue
        if key in explicit_keys:
            raise _create_error(key, group)
        del settings[key]
    _reject_ignored_varied_keys(config, stored_keys)
    if config.task_settings.has_single_stage and "stages.sizes" not in stored_keys:
        _keep_last_size(settings, config, "stages.sizes" in explicit_keys)


def reject_ignored_by_evaluate(config: Config, explicit_keys: set[str]) -> None:
    for key in sorted(explicit_keys):
        if key in IGNORED_BY_EVALUATE and not _has_default_value(config, key):
            raise _create_error(key, IGNORED_BY_EVALUATE)


def _reject_ignored_varied_keys(config: Config, stored_keys: set[str]) -> None:
    varied_keys = {
        "search.space": [] if is_ignored(config, "search.space") else list(config.search.space),
        "ensemble.fixed": [key for member in config.ensemble.fixed for key in member],
    }
    for parent_key in sorted(varied_keys.keys() - stored_keys):
        for key in varied_keys[parent_key]:
            group = _find_ignoring_group(config, key)
            # `validate_config` rejects a key that is not searchable.
            if group and key.startswith(SEARCHABLE_PREFIXES):
                raise _create_error(f"{key} in {parent_key}", group)


def _keep_last_size(settings: dict[str, Any], config: Config, is_explicit: bool) -> None:
    sizes = config.stages.sizes
    if len(sizes) > 1 and is_explicit:
        raise InputError(
            f"stages.sizes is {sizes}, but {config.task_settings.description} uses one size. "
            f"Set stages.sizes={sizes[-1:]}."
        )
    if "stages.sizes" in settings:
        settings["stages.sizes"] = sizes[-1:]


def _find_ignoring_group(config: Config, key: str) -> IgnoredSettings | None:
    if key == "trials" and config.trials == len(config.ensemble.fixed):
        return None  # A run's config.yaml stores the member count here.
    return next((group for group in list_ignored_settings(config) if key in group), None)


def _create_error(key: str, group: IgnoredSettings) -> InputError:
    return InputError(f"{key} has no effect with {group.context}. Remove it.")


def _has_default_value(config: Config, key: str) -> bool:
    def get_value(source: Config) -> Any:
        return reduce(getattr, key.split("."), source)

    return bool(get_value(config) == get_value(Config()))
