"""The description of one arm's run on one seed."""

from dataclasses import dataclass
from pathlib import Path

from arms import ARMS
from splits import Split

GRACE_PERIOD_S = 600


@dataclass(frozen=True)
class Job:
    arm: str
    seed: int
    scale: float
    core_count: int
    table: Path
    split: Split
    working_directory: Path  # Its files name images and patients.

    @property
    def budget_seconds(self) -> float:
        return 60 * ARMS[self.arm].minutes * self.scale

    @property
    def timeout_seconds(self) -> float:
        """The time after which the job is considered hung."""
        return self.budget_seconds + GRACE_PERIOD_S
