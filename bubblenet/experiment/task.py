"""The `Task` protocol, through which the engine and the commands use every task.

This module is imported before the data is validated, so it imports no heavy library.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, NoReturn, Protocol

from bubblenet.config.resolved import ResolvedConfig
from bubblenet.config.schema import Config
from bubblenet.config.task_settings import TaskSettings, load_task_settings
from bubblenet.errors import InputError

if TYPE_CHECKING:
    from bubblenet.data.manifest import Manifest, Sample
    from bubblenet.experiment.cost import CostEstimate
    from bubblenet.experiment.preparation import PreparationContext, PreparedData
    from bubblenet.experiment.search_runner import RunContext, SearchRunner
    from bubblenet.hardware import ScalingConfig
    from bubblenet.report.result.presenter import Presenter
    from bubblenet.storage.directories import OutputDirectory, Result
    from bubblenet.storage.summary import Summary


@dataclass(frozen=True)
class PredictionRequest:
    """The arguments of `bubblenet predict`."""

    model_directory: Path
    paths: Sequence[Path]
    out: Path
    by_patient: Path | None = None
    patient_pattern: str | None = None
    overlays: Path | None = None


@dataclass(frozen=True)
class EvaluationRequest:
    """The arguments of `bubblenet evaluate`, with its data read."""

    model_directory: Path
    config: Config
    manifest: "Manifest"
    out: str | Path
    class_mapping: Mapping[str, str]
    against: str | Path | None
    quiet: bool


class Task(Protocol):
    """One kind of problem: its data, jobs, model and report.

    A class that inherits from `Task` must define `settings`, `presenter`, `prepare` and
    `finalize`. The defaults read a labelled image set, search with successive halving, and
    reject the remaining commands.

    Attributes:
        settings: The task's configuration sections.
        is_cpu_bound: Whether jobs mostly use the CPU, even when there is a GPU.
    """

    settings: TaskSettings
    is_cpu_bound: bool = False

    @property
    def presenter(self) -> "Presenter":
        """The object that renders a summary as text, tables and figures."""

    def check_search(self, config: Config) -> None:
        """Raise InputError for an invalid searcher, option or space, before any work starts."""
        from bubblenet.experiment.search_space import build_optimizer

        build_optimizer(config)

    def read_data(self, config: Config) -> "Manifest":
        """List the samples, without decoding them."""
        from bubblenet.experiment.inputs import read_labelled_images

        return read_labelled_images(config)

    def prepare(self, manifest: "Manifest", context: "PreparationContext") -> "PreparedData":
        """Split and preprocess the data, fit the defaults, and start or resume the journal."""

    def create_search(self, prepared: Any, context: "RunContext") -> "SearchRunner":
        """Return the search over the result of `prepare`, restored from the journal."""
        from bubblenet.experiment.multi_fidelity import MultiFidelitySearch

        return MultiFidelitySearch(prepared, context)

    def preload_finalizer(self) -> None:
        """Import what `finalize` needs. This runs in a background thread during the search."""
        return None

    def finalize(self, prepared: Any, search: Any, context: "RunContext") -> "Summary":
        """Write the model, then score the test set if `open_test` is true."""

    def estimate_cost(
        self,
        resolved: ResolvedConfig,
        samples: Sequence["Sample"],
        scaling_config: "ScalingConfig",
    ) -> "CostEstimate":
        """Estimate the time and disk space of one run on `samples`, which have their splits."""
        self._reject_command("estimate")

    def load_model(self, model_directory: Path) -> Any:
        """Return the object that `bubblenet.load` gives for a bundle."""
        self._reject_command("load")

    def write_predictions(self, request: PredictionRequest) -> None:
        self._reject_command("predict")

    def evaluate(self, request: EvaluationRequest) -> "Result":
        self._reject_command("evaluate")

    def export_model(self, model_directory: Path, out: str | Path) -> float:
        """Write a bundle as ONNX, and return the largest difference from torch's output."""
        self._reject_command("export")

    def upgrade_summary(self, directory: "OutputDirectory", summary: dict[str, Any]) -> None:
        """Convert the task's part of a summary of an earlier format, in place."""
        return None

    def _reject_command(self, command: str) -> NoReturn:
        raise InputError(f"{command} does not support {self.settings.description}.")


def get_task(config: Config) -> Task:
    """Return the task that `config` selects."""
    return _load_task(config.task_settings)


def get_stored_task(metadata: Mapping[str, Any]) -> Task:
    """Return the task that wrote the summary or bundle with the keys in `metadata`."""
    for settings in load_task_settings().values():
        if settings.matches_result(metadata):
            return _load_task(settings)
    raise InputError(
        f"This version of bubblenet has no task '{metadata['task']}'. Upgrade to open the result."
    )


def locate_model(model: str | Path) -> tuple[Task, Path]:
    """Return the task and the bundle directory of a run directory or its `model` directory."""
    from bubblenet.ensembles.bundle_files import read_bundle_task, resolve_bundle_directory

    model_directory = resolve_bundle_directory(model)
    return get_stored_task({"task": read_bundle_task(model_directory)}), model_directory


def _load_task(settings: TaskSettings) -> Task:
    package = next(name for name, other in load_task_settings().items() if other is settings)
    return resolve_name(f"{package}.task:TASK")
