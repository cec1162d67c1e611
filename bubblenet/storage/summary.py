"""The typed model of summary.json. It is validated whenever it is written or loaded."""

from typing import Any, Literal, NotRequired

from pydantic import ConfigDict, TypeAdapter, with_config
from typing_extensions import TypedDict

SUMMARY_FORMAT = 2

ResultKind = Literal["run", "ensemble", "evaluation", "cross-validation", "ablation", "baselines"]
Scores = dict[str, Any]  # Metrics and their intervals. The task defines the keys.


class SplitSize(TypedDict):
    images: int
    groups: int  # Patients, or groups of similar images where patients are unknown.


class Shortcut(TypedDict):
    """How well a feature that contains no anatomy predicts the class."""

    feature: str
    balanced_accuracy: float
    chance: float
    warning: bool


class DataSummary(TypedDict):
    """The data and its split. An evaluation has no training or validation keys."""

    test: SplitSize
    excluded: dict[str, int]  # The number of samples, by reason.
    patients_known: bool
    patients_from: str | None
    synthetic: bool
    leaky: bool
    train: NotRequired[SplitSize]
    val: NotRequired[SplitSize]
    unit: NotRequired[str]  # What a sample is called, if not "image".
    patients_guessed: NotRequired[bool]
    ignored_ids: NotRequired[list[str]]
    leaking_groups: NotRequired[int]
    fold: NotRequired[list[int] | None]  # The fold's number, and the number of folds.
    held_out: NotRequired[dict[str, list[str]] | None]  # The test set's values, by column.
    given_split_replaced: NotRequired[bool]
    copies: NotRequired[int]
    shortcuts: NotRequired[list[Shortcut]]
    overlap: NotRequired[int]  # Images of a cohort that the model was trained or tuned on.
    coincident_ids: NotRequired[int]
    warnings: NotRequired[dict[str, int]]  # The number of images, by warning.


class StageSummary(TypedDict):
    size: int
    scale: str  # The size with its unit.
    candidates: int
    best_loss: float | None


class BestTrial(TypedDict):
    trial: int
    params: dict[str, Any]


class ParameterImportance(TypedDict):
    share: float  # The fraction of the variance that the parameter explains.
    p: float


class SearchSummary(TypedDict):
    searcher: str
    candidates: int
    failed: int
    least_completed: float  # The smallest fraction of its planned steps that a stage took.
    fixed_unfinished: int
    stages: list[StageSummary]
    best: BestTrial
    leaders: list[dict[str, Any]]
    importance: dict[str, ParameterImportance]


class Seeds(TypedDict):
    search: int
    split: int


class InferenceTimes(TypedDict):
    """Milliseconds per image."""

    model: float
    candidates: list[float]


@with_config(ConfigDict(extra="allow", strict=True))
class Summary(TypedDict):
    """The content of summary.json. A task may add keys of its own."""

    format: int
    kind: ResultKind
    task: str
    classes: list[str]
    positive_class: str | None
    data: DataSummary
    test: Scores | None
    val: Scores | None
    search: SearchSummary | None
    features: dict[str, Any] | None
    ensemble: list[dict[str, Any]] | None  # The members, with their weights.
    combiner: dict[str, Any] | None
    seeds: Seeds | None
    notes: list[str]
    versions: dict[str, str]
    objective: NotRequired[str]
    test_opened: NotRequired[int]
    split: NotRequired[str]  # The digest of the samples, their labels and their splits.
    milliseconds: NotRequired[InferenceTimes]
    seconds: NotRequired[float]


_ADAPTER = TypeAdapter(Summary)


def validate_summary(content: Any) -> Summary:
    """Return `content` unchanged. Raise pydantic's ValidationError if it is not a `Summary`."""
    _ADAPTER.validate_python(content)
    return content
