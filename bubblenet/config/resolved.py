"""A validated configuration that remembers which settings were given explicitly."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bubblenet.config.layers import Settings, load_settings
from bubblenet.config.schema import Config
from bubblenet.config.validation import validate_config


@dataclass(frozen=True)
class ResolvedConfig:
    """The configuration that a command validates once and then passes on.

    Attributes:
        config: The validated result of `fitted_defaults` overridden by `settings`.
        settings: The values from recipes, files and overrides, by dotted key.
        fitted_defaults: The values that were derived from the data, hardware and time limit.
    """

    config: Config
    settings: Settings
    fitted_defaults: Settings

    @classmethod
    def from_settings(
        cls, settings: Settings, fitted_defaults: Settings | None = None
    ) -> "ResolvedConfig":
        fitted_defaults = fitted_defaults or {}
        return cls(validate_config(fitted_defaults | settings), settings, fitted_defaults)

    @property
    def has_explicit_budget(self) -> bool:
        return any(self.settings.get(key) is not None for key in ("minutes", "trials"))

    def is_set(self, key: str) -> bool:
        """Return whether `key` was given explicitly, so that no default may be fitted for it."""
        return key in self.settings

    def with_overrides(self, overrides: Settings) -> "ResolvedConfig":
        return self.from_settings(self.settings | overrides, self.fitted_defaults)

    def with_defaults(self, defaults: Settings) -> "ResolvedConfig":
        if defaults.items() <= self.fitted_defaults.items():
            return self
        return self.from_settings(self.settings, self.fitted_defaults | defaults)


def load_config(
    source: str | Path | Mapping[str, Any] | None, overrides: Mapping[str, Any]
) -> ResolvedConfig:
    """Load a recipe, YAML file or mapping, apply `overrides`, and validate the result.

    Raises:
        InputError: A setting is unknown or invalid, or has no effect with the selected task.
    """
    return ResolvedConfig.from_settings(load_settings(source, overrides))
