"""The schema of a whole configuration, and the values that derive from it."""

from functools import reduce
from operator import getitem
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from pydantic import PositiveFloat, PositiveInt, create_model, model_validator

from bubblenet.config.fields import Section, Seed, define_setting
from bubblenet.config.python_values import is_import_name
from bubblenet.config.sections.data import Data, Split
from bubblenet.config.sections.preprocess import Preprocess
from bubblenet.config.sections.results import Ensemble, Report
from bubblenet.config.sections.search import Cluster, Search
from bubblenet.config.sections.training import Augment, Gan, Model, Stages, Train
from bubblenet.config.task_settings import TaskSettings, load_task_settings

SectionT = TypeVar("SectionT", bound=Section)

_TASKS = load_task_settings().values()
_TASK_SECTIONS = {name: section for task in _TASKS for name, section in task.sections.items()}

DEFAULT_MINUTES = 30
MODEL_OPTION_PREFIX = "model.options."  # Followed by the name of a custom network's argument.
SEARCHABLE_PREFIXES = (
    "model.",
    "train.",
    "augment.",
    "stages.epochs",
    "stages.unfreeze",
    *(prefix for task in _TASKS for prefix in task.searchable_prefixes),
)


class SharedSettings(Section):
    """The settings that no single task declares."""

    task: str = define_setting(
        "classify", "The kind of problem. A task other than `classify` has a recipe to start from"
    )
    minutes: PositiveFloat | None = define_setting(
        None,
        "Time limit of the whole run; 30 if `trials` is not set either. Start-up and "
        "finalisation take about 40 s of it on two cores",
    )
    trials: PositiveInt | None = define_setting(
        None, "Number of distinct candidates. The search ends at whichever limit it reaches first"
    )
    seed: Seed = define_setting(0, "Random seed of the search and of training")
    objective: str = define_setting(
        "log_loss",
        "Validation metric that search, promotion and the ensemble optimise. It must be one of "
        "the task's. Log loss breaks ties",
    )
    open_test: bool = define_setting(
        True, "Whether to score the test set. If false, rerun with true to score it later"
    )
    baselines: bool = define_setting(
        False,
        "If true, `compare` compares the tuned network with "
        "[simpler models](../guides/volumes.md#baselines)",
    )
    data: Data = Data()
    split: Split = Split()
    preprocess: Preprocess = Preprocess()
    model: Model = Model()
    train: Train = Train()
    gan: Gan = Gan()
    augment: Augment = Augment()
    stages: Stages = Stages()
    search: Search = Search()
    ensemble: Ensemble = Ensemble()
    report: Report = Report()
    cluster: Cluster = Cluster()

    @model_validator(mode="before")
    @classmethod
    def _set_default_budget(cls, values: dict[str, Any]) -> dict[str, Any]:
        if values.get("minutes") is None and values.get("trials") is None:
            return {**values, "minutes": DEFAULT_MINUTES}
        return values


def _add_task_fields(base: type[SharedSettings]) -> Any:
    """Return a subclass of `base` with every task's sections, name and objectives."""
    allowed_values = {
        "task": [task.name for task in _TASKS],
        "objective": [objective for task in _TASKS for objective in task.objectives],
    }
    fields: dict[str, Any] = {
        name: (Literal[tuple(values)], base.model_fields[name])
        for name, values in allowed_values.items()
    }
    fields |= {name: (section, section()) for name, section in _TASK_SECTIONS.items()}
    return create_model("AllSettings", __base__=base, **fields)


if TYPE_CHECKING:
    _AllSettings = SharedSettings
else:
    _AllSettings = _add_task_fields(SharedSettings)


class Config(_AllSettings):
    """A validated configuration: the shared settings and every task's sections."""

    @property
    def task_settings(self) -> TaskSettings:
        return next(task for task in _TASKS if task.matches_config(self))

    @property
    def max_member_count(self) -> int:
        return len(self.ensemble.fixed) or self.ensemble.members

    @property
    def searcher_name(self) -> str:
        return "fixed members" if self.ensemble.fixed else self.search.searcher

    @property
    def searcher_names(self) -> list[str]:
        """Every searcher that the run may create, on the driver or on a worker."""
        return self.task_settings.list_searcher_names(self)

    @property
    def varied_keys(self) -> list[str]:
        """The keys in which candidates may differ."""
        member_keys = (key for member in self.ensemble.fixed for key in member)
        return list(dict.fromkeys([*self.search.space, *member_keys]))

    @property
    def custom_code_names(self) -> list[str]:
        """The custom networks, searchers and option classes, as `module:name`."""
        option_keys = [key for key in self.varied_keys if key.startswith(MODEL_OPTION_PREFIX)]
        values = [
            value
            for key in ("model.backbone", *option_keys)
            for value in self.get_possible_values(key)
        ]
        values += self.model.options.values()
        values += self.task_settings.list_network_names(self)
        values += [name.removesuffix("+gp") for name in self.searcher_names]
        return list(dict.fromkeys(filter(is_import_name, values)))

    def get_section(self, section_type: type[SectionT]) -> SectionT:
        """Return the section of type `section_type`, which a task declares."""
        name = next(name for name, section in _TASK_SECTIONS.items() if section is section_type)
        return getattr(self, name)

    def get_setting(self, key: str) -> Any:
        """Return the value of a dotted key such as `train.lr`."""
        if key.startswith(MODEL_OPTION_PREFIX):
            return self.model.options.get(key.removeprefix(MODEL_OPTION_PREFIX))
        section, name = key.split(".")
        return getattr(getattr(self, section), name)

    def get_possible_values(self, key: str) -> list[Any]:
        """Return the values of `key` that candidates may have. A range gives its two bounds."""
        if self.ensemble.fixed:
            return [self.with_params(member).get_setting(key) for member in self.ensemble.fixed]
        parameter = self.search.space.get(key)
        if parameter is None:
            return [self.get_setting(key)]
        values = [
            self.with_params({key: value}).get_setting(key) for value in parameter.boundary_values
        ]
        if parameter.when:
            values.append(self.get_setting(key))
        return values

    def format_size(self, size: int) -> str:
        """Return an entry of `stages.sizes` with the task's unit."""
        return self.task_settings.format_size(size)

    def with_params(self, params: dict[str, Any]) -> "Config":
        """Return the configuration of the candidate with the hyperparameters `params`."""
        settings = self.model_dump()
        for key, value in params.items():
            *sections, name = key.split(".")
            reduce(getitem, sections, settings)[name] = value
        return Config.model_validate(settings)
