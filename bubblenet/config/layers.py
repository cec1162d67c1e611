"""Merge the default recipe, a configuration source and overrides into settings by dotted key."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from bubblenet.config.applicability import drop_or_reject_ignored, reject_ignored_by_evaluate
from bubblenet.config.python_values import to_plain_value
from bubblenet.config.recipes import RECIPE_DIRECTORY, list_recipes
from bubblenet.config.schema import MODEL_OPTION_PREFIX, SEARCHABLE_PREFIXES, Config, SharedSettings
from bubblenet.config.yaml_parser import MAX_CONFIG_BYTES, check_nesting_depth, parse_yaml
from bubblenet.errors import InputError, format_suggestion
from bubblenet.files import to_absolute_path

Settings = dict[str, Any]

SPACE_KEY = "search.space"
STARTS_KEY = "search.starts"
FIXED_MEMBERS_KEY = "ensemble.fixed"
EXTRACTOR_WEIGHTS_KEY = "features.weights"
PATH_KEYS = ("data.path", "data.cache", "model.weights")
# Mappings whose entries can be overridden individually, as in `model.options.width`.
MERGEABLE_KEYS = ("search.options", "model.options")
# The top-level settings that accept None. Any other top-level None is an empty YAML section.
NULLABLE_TOP_LEVEL_KEYS = ("minutes", "trials")
# The arguments of `run` whose names differ from their settings' keys.
KEYS_BY_RUN_OPTION = {
    "data": "data.path",
    "searcher": "search.searcher",
    "address": "cluster.address",
    "ray": "cluster.ray",
}


def load_settings(
    source: str | Path | Mapping[str, Any] | None, overrides: Mapping[str, Any]
) -> Settings:
    """Merge the default recipe, `source` and `overrides`, in increasing order of precedence.

    A non-default setting that the task never reads is dropped if it comes from a built-in recipe,
    and kept if it comes from a run's own config.yaml.

    Args:
        source: A YAML file, the name of a recipe, a mapping of settings, or None.
        overrides: Settings, nested or by dotted key.

    Returns:
        The unvalidated settings by dotted key, with absolute paths.

    Raises:
        InputError: `source` cannot be read, or the user set a value that the task never reads.
    """
    path = None
    source_layer: Settings = {}
    if isinstance(source, Mapping):
        source_layer = _resolve_paths(flatten_settings(source), Path.cwd())
    elif source is not None:
        path = _find_config_file(source)
        source_layer = _read_config_file(path)
    override_layer = _resolve_paths(flatten_settings(overrides), Path.cwd())
    explicit_keys = _get_setting_keys(override_layer)
    stored_keys: set[str] = set()
    if _is_stored_config(source_layer, path):
        stored_keys = _get_setting_keys(source_layer) - explicit_keys
    elif path is None or path.parent != RECIPE_DIRECTORY:
        explicit_keys |= _get_setting_keys(source_layer)
    settings = _read_config_file(RECIPE_DIRECTORY / "default.yaml")
    _apply_layer(settings, source_layer)
    _apply_layer(settings, override_layer)
    if (config := _try_build_config(settings)) is not None:
        drop_or_reject_ignored(settings, config, explicit_keys, stored_keys)
    return settings


def check_evaluation_settings(overrides: Mapping[str, Any]) -> None:
    """Raise InputError for a non-default setting that `evaluate` never reads."""
    layer = flatten_settings(overrides)
    settings: Settings = {SPACE_KEY: {}}
    _apply_layer(settings, layer)
    if (config := _try_build_config(settings)) is not None:
        reject_ignored_by_evaluate(config, _get_setting_keys(layer))


def convert_run_options(**options: Any) -> Settings:
    """Convert arguments such as `data` and `minutes` to settings, omitting those that are None."""
    return {
        KEYS_BY_RUN_OPTION.get(name, name): value
        for name, value in options.items()
        if value is not None
    }


def get_fold_overrides(folds: int | None) -> Settings:
    """Return the settings for `--folds`, which runs all folds even if the config selects one."""
    return {} if folds is None else {"split.folds": folds, "split.fold": None}


def parse_overrides(assignments: Iterable[str]) -> Settings:
    """Parse `KEY=VALUE` strings, reading each value as YAML."""
    overrides = {}
    for assignment in assignments:
        key, separator, text = assignment.partition("=")
        if not separator:
            raise InputError(f"--set must have the form KEY=VALUE, got '{assignment}'.")
        overrides[key.strip()] = parse_yaml(text, f"--set {key}")
    return overrides


def flatten_settings(nested: Mapping[str, Any], prefix: str = "") -> Settings:
    """Convert `{section: {name: value}}` to `{"section.name": value}`, with plain values."""
    settings = {}
    for name, value in nested.items():
        key = f"{prefix}{name}"
        if isinstance(value, Mapping) and "." not in key:
            settings.update(flatten_settings(value, f"{key}."))
        else:
            check_nesting_depth(value, f"The setting {key}")
            settings[key] = to_plain_value(value)
    return settings


def nest_settings(settings: Mapping[str, Any]) -> Settings:
    """Invert `flatten_settings`, omitting empty sections."""
    nested: Settings = {}
    for key, value in settings.items():
        section, separator, name = key.partition(".")
        if not separator:
            if value is not None or key in NULLABLE_TOP_LEVEL_KEYS:
                nested[key] = value
        elif isinstance(nested.setdefault(section, {}), dict):
            nested[section][name] = value
    return nested


def _get_setting_keys(layer: Settings) -> set[str]:
    """Return the keys, without empty sections. `search.space.train.lr` gives `search.space`."""
    return {
        ".".join(key.split(".")[:2])
        for key, value in layer.items()
        if "." in key or value is not None
    }


def _is_stored_config(layer: Settings, path: Path | None) -> bool:
    """Return whether `layer` is a config.yaml in its run directory, or of an earlier version."""
    if not SharedSettings.model_fields.keys() <= {key.partition(".")[0] for key in layer}:
        return False
    if path is not None and path.name == "config.yaml" and path.with_name("journal.jsonl").exists():
        return True
    missing_keys = flatten_settings(Config().model_dump()).keys() - layer.keys()
    return any(not key.startswith(SEARCHABLE_PREFIXES) for key in missing_keys)


def _try_build_config(settings: Settings) -> Config | None:
    """Return None for invalid settings, which `validate_config` reports later."""
    try:
        config = Config.model_validate(nest_settings(settings))
    except ValidationError:
        return None
    return config if config.objective in config.task_settings.objectives else None


def _find_config_file(source: str | Path) -> Path:
    path = Path(source).expanduser()
    if path.is_file():
        return path
    recipe_paths = list_recipes()
    if str(source) in recipe_paths:
        return recipe_paths[str(source)]
    if path.is_dir():
        raise InputError(
            f"'{source}' is a directory, not a configuration file. If it contains the images, "
            f"pass --data {source}."
        )
    hint = format_suggestion(str(source), recipe_paths)
    raise InputError(f"'{source}' is neither a file nor a recipe. {hint}")


def _read_config_file(path: Path) -> Settings:
    if path.stat().st_size > MAX_CONFIG_BYTES:
        raise InputError(f"{path} exceeds the size limit of 1 MiB for a configuration file.")
    document = parse_yaml(path.read_bytes(), str(path))
    if not isinstance(document, dict | None):
        raise InputError(
            f"{path} must contain a YAML mapping of settings, such as 'minutes: 15'. "
            "If it is a table of images, pass it as --data."
        )
    return _resolve_paths(flatten_settings(document or {}), path.absolute().parent)


def _resolve_paths(layer: Settings, base_directory: Path) -> Settings:
    """Make the paths in `layer` absolute, in place, and return `layer`."""

    def resolve_path(value: Any) -> Any:
        if isinstance(value, str | Path):
            return str(to_absolute_path(value, base_directory))
        return value

    for key in PATH_KEYS:
        if key in layer:
            layer[key] = resolve_path(layer[key])
    weights_paths = layer.get(EXTRACTOR_WEIGHTS_KEY)
    if isinstance(weights_paths, Mapping):
        layer[EXTRACTOR_WEIGHTS_KEY] = {
            backbone: resolve_path(path) for backbone, path in weights_paths.items()
        }
    members = layer.get(FIXED_MEMBERS_KEY)
    if isinstance(members, list):
        layer[FIXED_MEMBERS_KEY] = [
            _resolve_paths(_flatten_parameters(member), base_directory)
            if isinstance(member, Mapping)
            else member
            for member in members
        ]
    return layer


def _apply_layer(settings: Settings, layer: Settings) -> None:
    """Merge `layer` into `settings`.

    A key that `layer` sets is removed from the search space, unless `layer` also searches it.
    """
    for key in _flatten_parameters(layer):
        _remove_from_search(settings, key)
    if SPACE_KEY in layer:
        settings[STARTS_KEY] = []  # These are points of the space that is being replaced.
    for key, value in layer.items():
        parent_key, _, name = key.rpartition(".")
        if key == SPACE_KEY and isinstance(value, Mapping):
            settings[SPACE_KEY] = _flatten_parameters(value)
        elif key.startswith(f"{SPACE_KEY}.") and isinstance(settings[SPACE_KEY], dict):
            _update_space_entry(settings, key.removeprefix(f"{SPACE_KEY}."), value)
        elif parent_key in MERGEABLE_KEYS and isinstance(settings.setdefault(parent_key, {}), dict):
            settings[parent_key][name] = value
        else:
            settings[key] = value


def _flatten_parameters(parameters: Mapping[str, Any]) -> Settings:
    """Convert nested sections and `model.options` to dotted keys, leaving ranges as mappings."""
    entries: Settings = {}
    for key, value in parameters.items():
        is_parent_key = key in Config.model_fields or f"{key}." == MODEL_OPTION_PREFIX
        if is_parent_key and isinstance(value, Mapping):
            children = {f"{key}.{name}": child for name, child in value.items()}
            entries |= _flatten_parameters(children)
        else:
            entries[key] = value
    return entries


def _update_space_entry(settings: Settings, key: str, value: Any) -> None:
    """Set an entry (`train.lr`) or one of its fields (`train.lr.high`). None deletes an entry."""
    entry_dot_count = 2 if key.startswith(MODEL_OPTION_PREFIX) else 1
    if key.count(".") > entry_dot_count:
        key, _, field_name = key.rpartition(".")
        entry = settings[SPACE_KEY].get(key)
        fields = entry if isinstance(entry, dict) else {}
        value = {**fields, field_name: value}
    _remove_from_search(settings, key)
    if value is not None:
        settings[SPACE_KEY][key] = value


def _remove_from_search(settings: Settings, key: str) -> None:
    """Remove `key` from the search space and from every starting point."""
    mappings = [settings.get(SPACE_KEY)]
    starts = settings.get(STARTS_KEY)
    if isinstance(starts, list):
        mappings += starts
    for mapping in mappings:
        if isinstance(mapping, dict):
            mapping.pop(key, None)
