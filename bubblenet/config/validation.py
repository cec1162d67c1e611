"""Validate settings into a `Config`, or raise one error that names the cause and the remedy."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from pydantic import ValidationError

from bubblenet.config.fields import PER_STAGE_KEYS
from bubblenet.config.layers import flatten_settings, nest_settings
from bubblenet.config.schema import MODEL_OPTION_PREFIX, SEARCHABLE_PREFIXES, Config
from bubblenet.config.sections.search import Parameter
from bubblenet.config.task_settings import load_task_settings
from bubblenet.errors import InputError, format_suggestion

SETTING_KEYS = list(flatten_settings(Config().model_dump()))
SEARCHABLE_KEYS = [
    key for key in SETTING_KEYS if key.startswith(SEARCHABLE_PREFIXES) and key != "model.options"
]
DENSE_HEAD_KEYS = {"model.units", "model.activation"}


def validate_config(settings: Mapping[str, Any]) -> Config:
    """Validate dotted settings, and every value that the search space could give them."""
    for key in settings:
        if key not in SETTING_KEYS and key not in Config.model_fields:
            raise InputError(f"There is no setting '{key}'. {_suggest_key(key, SETTING_KEYS)}")
    with _translate_validation_errors():
        config = Config.model_validate(nest_settings(settings))
    _check_objective(config)
    if forced_settings := config.task_settings.get_forced_settings(config):
        return Config.model_validate(nest_settings({**settings, **forced_settings}))
    if config.ensemble.fixed:
        return _validate_fixed_members(settings, [dict(m) for m in config.ensemble.fixed])
    used_keys = {*settings, *config.search.space}
    if "model.head" not in used_keys and DENSE_HEAD_KEYS & used_keys:
        return validate_config({**settings, "model.head": "three_dense"})
    _check_searched_head_keys(config)
    _check_per_stage_lengths(config)
    _check_search_space(config)
    return config


def _check_objective(config: Config) -> None:
    task = config.task_settings
    if config.objective in task.objectives:
        return
    recipes = [
        other_task.recipe
        for other_task in (task, *load_task_settings().values())
        if other_task.recipe and (other_task is task or config.objective in other_task.objectives)
    ]
    remedy = f" Start from the recipe: bubblenet run {recipes[0]}." if recipes else ""
    raise InputError(
        f"objective must be one of {', '.join(task.objectives)} with task: {task.name}, "
        f"got {config.objective}.{remedy}"
    )


def _validate_fixed_members(settings: Mapping[str, Any], members: list[dict[str, Any]]) -> Config:
    """Validate `members`, which replace the search space and the trial budget."""
    base_settings = {
        **settings,
        "search.space": {},
        "search.starts": [],
        "trials": len(members),
        "ensemble.fixed": [],
    }
    for member in members:
        for key in member:
            if not _is_searchable(key):
                hint = _suggest_key(key, SEARCHABLE_KEYS)
                raise InputError(f"ensemble.fixed cannot set '{key}'. {hint}")
        member_settings = {key: value for key, value in member.items() if key in SETTING_KEYS}
        head = validate_config(base_settings | member_settings).model.head
        if DENSE_HEAD_KEYS & member.keys():
            member["model.head"] = head
    config = validate_config(base_settings)
    ensemble = config.ensemble.model_copy(update={"fixed": members})
    return config.model_copy(update={"ensemble": ensemble})


def _check_searched_head_keys(config: Config) -> None:
    dense_keys = sorted(DENSE_HEAD_KEYS & config.search.space.keys())
    if dense_keys and config.model.head == "linear" and "model.head" not in config.search.space:
        raise InputError(
            f"Searching {dense_keys[0]} has no effect with model.head: linear. "
            "Set model.head to one_dense or three_dense, or remove the key from search.space."
        )


def _check_per_stage_lengths(config: Config) -> None:
    sizes = config.stages.sizes
    for key in PER_STAGE_KEYS:
        value = config.get_setting(key)
        if isinstance(value, list) and len(value) != len(sizes):
            raise InputError(
                f"{key} has {len(value)} values for the {len(sizes)} stages.sizes {sizes}. "
                "Give one for each size, or a single number."
            )


def _check_search_space(config: Config) -> None:
    for key, parameter in config.search.space.items():
        if not _is_searchable(key):
            hint = _suggest_key(key, SEARCHABLE_KEYS)
            raise InputError(f"search.space cannot contain '{key}'. {hint}")
        for value in parameter.boundary_values:
            with _translate_validation_errors(prefix="In search.space, "):
                _check_per_stage_lengths(config.with_params({key: value}))


def _is_searchable(key: str) -> bool:
    if key.startswith(MODEL_OPTION_PREFIX):
        return key.removeprefix(MODEL_OPTION_PREFIX).isidentifier()
    return key in SEARCHABLE_KEYS


def _suggest_key(key: str, valid_keys: list[str]) -> str:
    # `lr` alone, or in the wrong section, is closer to `train.lr` than its edit distance says.
    parts = key.split(".")
    for valid_key in valid_keys:
        if valid_key.split(".")[-1] == parts[-1]:
            return f"Did you mean '{valid_key}'?"
    section_keys = [valid_key for valid_key in valid_keys if valid_key.split(".")[0] == parts[0]]
    return format_suggestion(key, section_keys or valid_keys)


@contextmanager
def _translate_validation_errors(prefix: str = "") -> Iterator[None]:
    try:
        yield
    except ValidationError as validation_error:
        # A number-or-list setting fails twice. Report the failure for the type of the input.
        errors = validation_error.errors()
        error = next((e for e in errors if not e["type"].endswith("_type")), errors[0])
        location = error["loc"]
        key_length = 3 if location[:2] == ("search", "space") else 2
        key = ".".join(map(str, location[:key_length]))
        if error["type"] == "extra_forbidden":
            field_name = str(location[-1])
            hint = format_suggestion(field_name, Parameter.model_fields)
            raise InputError(f"{key} has no field '{field_name}'. {hint}") from None
        if error["type"] == "model_type":
            hint = _suggest_key(f"{key}.", SETTING_KEYS)
            raise InputError(f"{key} is a section, not a setting. {hint}") from None
        reason = error["msg"].removeprefix("Value error, ")
        value = "" if isinstance(error["input"], dict) else f" cannot be {error['input']!r}"
        raise InputError(f"{prefix}{key}{value}: {reason}.") from None
