"""The interface of a problem on which searchers are compared."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from bubblenet.search import Space
from bubblenet.search.schedulers.protocol import Job
from bubblenet.search.schedulers.simulation import JobEvaluation
from bubblenet.search.schedulers.successive_halving import SuccessiveHalvingScheduler

EvaluateFn = Callable[[Job], JobEvaluation]


@dataclass(frozen=True, kw_only=True)
class Problem(ABC):
    """A search space with an objective. The output files call a problem a "task".

    Attributes:
        identity: The values that must not change when a comparison resumes. Its keys are stored
            in comparison.json, and the resume check skips an unknown key, so never reword them.
        stage_costs: The expected cost of each stage, in any unit.
        starts: Configurations that every searcher evaluates first.
        first_seed: The seed of the first search. The others count up from it.
        optimum: The lowest possible loss at the last stage, if known.
        regret_scale: The regret that is reported as 100%. If None, regret is in units of loss.
        notes: Caveats for the report.
    """

    name: str
    space: Space
    identity: Mapping[str, Any]
    stage_costs: Sequence[float] = (1.0,)
    starts: Sequence[Mapping[str, Any]] = ()
    first_seed: int = 0
    optimum: float | None = None
    regret_scale: float | None = None
    notes: Sequence[str] = ()

    @abstractmethod
    def open_evaluator(
        self, seed: int, scheduler: SuccessiveHalvingScheduler, heartbeat: Callable[[], float]
    ) -> AbstractContextManager[EvaluateFn]:
        """Return a context that yields the function that evaluates the jobs of one search.

        The caller sends a heartbeat for each job, so only a long evaluation needs `heartbeat`.
        """
