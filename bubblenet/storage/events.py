"""The events that the journal records."""

import secrets
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from bubblenet.storage.stored_model import StoredModel, store_as

JOURNAL_FORMAT = 2

# Keys of `RunStarted.settings` that are not settings, but must not change during a run either.
EXTRACTORS_KEY = "digests.extractors"
NETWORK_CODE_KEY = "digests.network_code"
WEIGHTS_FILES_KEY = "digests.weights_files"
# Maps the keys that journal format 1 stored to the current keys.
FORMAT_1_KEYS = {
    "the networks' weights": EXTRACTORS_KEY,
    "the digest of your network's code": NETWORK_CODE_KEY,
}


class Event(StoredModel):
    """One line of the journal.

    Attributes:
        elapsed_seconds: The run time, excluding the time between an interruption and a resume.
    """

    elapsed_seconds: Annotated[float, store_as("at")]


class RunStarted(Event):
    """The first event, which a resume compares with the current settings and data.

    Attributes:
        settings: All settings, by dotted key.
        defaults: The settings that were derived from the data, hardware and time limit.
        data_digest: The digest of the images, their labels and their split.
    """

    event: Literal["began"] = "began"
    format: int = JOURNAL_FORMAT
    settings: dict[str, Any]
    defaults: dict[str, Any]
    data_digest: Annotated[str, store_as("data")]

    @field_validator("settings")
    @classmethod
    def _migrate_keys(cls, settings: dict[str, Any]) -> dict[str, Any]:
        return {FORMAT_1_KEYS.get(key, key): value for key, value in settings.items()}


class StageStarted(Event):
    """A new candidate started at stage 0, or a trial was promoted to a later stage."""

    event: Literal["started"] = "started"
    trial: int
    stage: int
    params: dict[str, Any]


class StageFinished(Event):
    """A stage succeeded or failed.

    Attributes:
        start_seconds: The run time at which the stage started.
        loss: The objective's loss on the validation set, or None if the stage failed.
        tiebreak_loss: The loss that ranks trials whose `loss` is equal.
        secondary_metric: The task's validation metric for display, such as accuracy or Dice.
        completed_fraction: The fraction of the planned training steps that the stage ran.
        extra_cpu_ratio: The idle workers' cores that it used, as a multiple of its own cores.
        warmup_seconds: The one-time start-up cost, which the worker's later stages do not have.
        reserved_seconds: The time left unused before the deadline, for the test set predictions.
        curves: The (step, value) points of each training curve, by name.
        metadata: The values that later jobs or the report need, such as a feature mask.
        error: The cause of the failure, or None if the stage succeeded.
    """

    event: Literal["finished"] = "finished"
    trial: int
    stage: int
    size: int
    start_seconds: Annotated[float, store_as("started")]
    loss: float | None = None
    tiebreak_loss: Annotated[float | None, store_as("log_loss")] = None
    secondary_metric: Annotated[float | None, store_as("accuracy")] = None
    completed_fraction: Annotated[float, store_as("completed")] = 1.0
    extra_cpu_ratio: Annotated[float, store_as("borrowed")] = 0.0
    warmup_seconds: float = 0.0
    reserved_seconds: float = 0.0
    curves: dict[str, list[tuple[int, float]]] = {}
    metadata: Annotated[dict[str, Any], store_as("facts")] = {}
    error: str | None = None


class CheckpointLost(Event):
    """A finished stage's checkpoint is corrupt. Its scores remain valid, but it cannot be used."""

    event: Literal["lost"] = "lost"
    trial: int
    stage: int


class RunPaused(Event):
    """The run was interrupted. The event records the elapsed time for the resume."""

    event: Literal["paused"] = "paused"


class RunAborted(Event):
    """No stage succeeded. There is nothing to resume, so the next attempt restarts the run."""

    event: Literal["gave_up"] = "gave_up"


class SearchEnded(Event):
    """The search ended with this budget. A rerun with a larger budget continues it."""

    event: Literal["search_ended"] = "search_ended"
    minutes: float | None
    trials: int | None


class TestOpened(Event):
    """The test set was scored.

    Attributes:
        opening_id: The same in the journals of all runs that one command scored together.
    """

    event: Literal["test_opened"] = "test_opened"
    opening_id: Annotated[str, store_as("opening")] = Field(
        default_factory=lambda: secrets.token_hex(8)
    )


class RunCompleted(Event):
    """The bundle, summary and report were written.

    Attributes:
        is_tested: Whether the test set was scored.
        scoring_settings: The `report` settings that the scores depend on.
    """

    event: Literal["completed"] = "completed"
    is_tested: Annotated[bool, store_as("tested")]
    scoring_settings: Annotated[dict[str, Any], store_as("report")] = {}


AnyEvent = Annotated[
    RunStarted
    | StageStarted
    | StageFinished
    | CheckpointLost
    | RunPaused
    | RunAborted
    | SearchEnded
    | TestOpened
    | RunCompleted,
    Field(discriminator="event"),
]
