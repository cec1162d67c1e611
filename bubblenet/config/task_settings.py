"""The interface through which a task extends the configuration schema."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from bubblenet.config.fields import Section
from bubblenet.errors import InputError
from bubblenet.tasks.registry import TASK_PACKAGES

if TYPE_CHECKING:
    from bubblenet.config.schema import Config


@dataclass(frozen=True)
class IgnoredSettings:
    """Settings that one kind of run never reads.

    Attributes:
        context: Completes the message "KEY has no effect with ...".
        keys: Dotted keys. An entry that ends in a dot covers a whole section.
        exceptions: Keys of such a section that are read nevertheless.
    """

    context: str
    keys: tuple[str, ...]
    exceptions: tuple[str, ...] = ()

    def __contains__(self, key: str) -> bool:
        section = key.partition(".")[0]
        return key not in self.exceptions and (key in self.keys or f"{section}." in self.keys)


class TaskSettings:
    """A task's configuration sections, and how it interprets the shared settings.

    Every command loads every task's subclass while `Config` is being defined. The subclass's
    module must therefore import neither a heavy library nor `bubblenet.config.schema`.

    Attributes:
        name: The value of the setting `task`, which is also stored in summaries and bundles.
        objectives: The values of the setting `objective` that the task accepts.
        recipe: The built-in recipe to start from, if the default settings do not suit the task.
        sections: The configuration sections that the task adds, by name.
        searchable_prefixes: The prefixes of the added keys that `search.space` may contain.
        secondary_metric_name: The name of the validation metric that is shown beside the loss.
        optional_commands: The supported commands and flags, of those that not every task has.
        has_single_stage: Whether the task uses only the last of `stages.sizes`.
        default_trainable_fraction: The default of `stages.unfreeze`, if it is a constant.
    """

    name: str
    objectives: tuple[str, ...]
    recipe: str | None = None
    sections: Mapping[str, type[Section]] = {}
    searchable_prefixes: tuple[str, ...] = ()
    secondary_metric_name = "accuracy"
    optional_commands: tuple[str, ...] = ("compare",)
    has_single_stage = False
    default_trainable_fraction: float | None = None

    @property
    def description(self) -> str:
        """The settings that select this task, for error messages."""
        recipe_hint = f" (as in the recipe {self.recipe})" if self.recipe else ""
        return f"task: {self.name}{recipe_hint}"

    def matches_config(self, config: "Config") -> bool:
        return config.task == self.name

    def matches_result(self, metadata: Mapping[str, Any]) -> bool:
        """Return whether this task wrote the summary or bundle with the keys in `metadata`."""
        return metadata["task"] == self.name

    def list_ignored_settings(self, config: "Config") -> list[IgnoredSettings]:
        """Return the settings that the task never reads, apart from other tasks' sections."""
        return []

    def get_forced_settings(self, config: "Config") -> dict[str, Any]:
        """Return values that replace the search settings, for a task that plans its own jobs."""
        return {}

    def list_network_names(self, config: "Config") -> list[str]:
        """Return the networks named in the task's sections. Custom ones are sent to workers."""
        return []

    def list_searcher_names(self, config: "Config") -> list[str]:
        return [config.search.searcher]

    def get_crop_size(self, config: "Config") -> int | None:
        """Return the side of a training crop, or None to derive it from `augment.window`."""
        return None

    def format_size(self, size: int) -> str:
        """Return an entry of `stages.sizes` with its unit."""
        return f"{size} px"

    def check_command(self, command: str, remedy: str) -> None:
        """Raise InputError unless `command` is in `optional_commands`."""
        if command not in self.optional_commands:
            raise InputError(f"{command} does not support {self.description}. {remedy}")


@cache
def load_task_settings() -> dict[str, TaskSettings]:
    """Return the `TaskSettings` of every registered task, by package name."""
    return {package: resolve_name(f"{package}.settings:SETTINGS") for package in TASK_PACKAGES}
