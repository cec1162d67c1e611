"""The ask-and-tell base class of every searcher."""

import itertools
import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bubblenet.errors import InputError
from bubblenet.search.dimensions import Array, Integer, Number
from bubblenet.search.space import Params, Space

# After this many duplicate proposals in one `ask`, a random untried configuration is issued.
MAX_DUPLICATE_PROPOSALS = 20
# After this many random duplicates in a finite space, the grid is enumerated.
MAX_RANDOM_SAMPLES = 200


@dataclass(frozen=True)
class Candidate:
    """A configuration to evaluate, as returned by `Optimizer.ask` and `Optimizer.adopt`.

    Attributes:
        id: The index in `Optimizer.candidates`.
        params: The value of each active parameter, by name.
        point: The configuration's coordinates in the unit cube.
    """

    id: int
    params: Params
    point: Array = field(compare=False, repr=False)


def to_loss(value: Any) -> float:
    """Convert a reported value to a float. None, NaN and infinite values become infinity."""
    try:
        return float(value) if value is not None and math.isfinite(value) else math.inf
    except (TypeError, ValueError):
        raise InputError(
            f"loss must be one number, or None for a failure, got {value!r}."
        ) from None


class Optimizer(ABC):
    """An ask-and-tell minimiser over a `Space`. `create` builds one by name.

    `ask` never blocks, and `tell` accepts results in any order. No configuration is issued twice
    until the space is `exhausted`. A pickled optimizer continues exactly as the original would.
    An optimizer is not thread-safe.

    A subclass implements `_propose_point`, overrides the `_on_*` hooks that it needs, and draws
    all its random numbers from `self.rng`. `register_searcher` has an example.

    Args:
        space: The search space.
        budget: The expected number of evaluations. It sets the method's schedule, may be changed
            at any time, and does not limit `ask`.
        seed: The random seed, or None for a non-reproducible search.
        starts: Configurations to issue first. Parameters that they omit are drawn at random.

    Attributes:
        candidates: All issued candidates, in order.
        best: The candidate with the lowest stage-0 loss, or None until one has succeeded.
        best_loss: The loss of `best`, or infinity.

    Raises:
        InputError: If an argument is invalid, or a start is outside `space`.
    """

    def __init__(
        self,
        space: Space,
        *,
        budget: int,
        seed: int | None = None,
        starts: Iterable[Mapping[str, Any]] = (),
    ) -> None:
        if not isinstance(space, Space):
            raise InputError(f"space must be a Space, such as Space(x=Float(0, 1)), got {space!r}.")
        if not isinstance(budget, Number) or not budget >= 1:
            raise InputError(f"budget must be a number of evaluations >= 1, got {budget!r}.")
        if seed is not None and (not isinstance(seed, Integer) or seed < 0):
            raise InputError(f"seed must be an integer >= 0, got {seed!r}.")
        self.space = space
        self.budget = budget
        self.rng = np.random.default_rng(seed)
        self.candidates: list[Candidate] = []
        self.best: Candidate | None = None
        self.best_loss = math.inf
        self._configuration_count = space.count()
        self._losses_by_key: dict[bytes, float | None] = {}  # None while the result is pending.
        self._reported_stages: set[tuple[int, int]] = set()  # (candidate ID, stage)
        self._pending_starts = deque(self._complete_params(start) for start in starts)

    @property
    def progress(self) -> float:
        """The fraction of the budget that has been issued: t/T in the papers' notation."""
        return min(len(self.candidates) / self.budget, 1.0)

    @property
    def exhausted(self) -> bool:
        """Whether every configuration has been issued, so that `ask` returns only duplicates."""
        return len(self._losses_by_key) >= self._configuration_count

    def ask(self) -> Candidate:
        """Issue the next configuration to evaluate, without waiting for pending results.

        Returns:
            A new candidate. The configurations in `starts` come first.
        """
        while self._pending_starts:
            params, point = self._pending_starts.popleft()
            if not self.has_tried(point):
                return self._issue_candidate(params, point, is_proposal=False)
        for _ in range(MAX_DUPLICATE_PROPOSALS):
            point = np.clip(self._propose_point(), 0.0, 1.0)
            key = self.space.compute_key(point)
            if self.exhausted or key not in self._losses_by_key:
                return self._issue_candidate(self.space.decode(point), point, is_proposal=True)
            self._on_duplicate(point, self._losses_by_key[key])
        point = self._sample_untried_point()
        return self._issue_candidate(self.space.decode(point), point, is_proposal=False)

    def adopt(self, params: Mapping[str, Any]) -> Candidate:
        """Issue an externally chosen configuration, such as one replayed from a journal.

        Args:
            params: Values by parameter name. Omitted parameters are drawn at random.

        Returns:
            A new candidate, whose result can be passed to `tell`.

        Raises:
            InputError: If a name is not in the space, or a value is outside its dimension.
        """
        completed_params, point = self._complete_params(params)
        return self._issue_candidate(completed_params, point, is_proposal=False)

    def tell(self, candidate: Candidate, loss: float | None, stage: int = 0) -> None:
        """Report the loss of a candidate.

        Args:
            candidate: A candidate that this optimizer issued.
            loss: The value to minimise. None, NaN and infinity mean failure, which ranks last.
            stage: The fidelity level. Losses are compared only within a stage. Every candidate
                has a stage 0, which is the only stage that `best` and the swarms use.

        Raises:
            InputError: If another optimizer issued `candidate`, `loss` is not a number, `stage`
                is negative, or the candidate already has a result for `stage`.
        """
        if not self._has_issued(candidate):
            raise InputError(f"candidate must be issued by this optimizer, got {candidate!r}.")
        if stage < 0:
            raise InputError(f"stage must be >= 0, got {stage}.")
        if (candidate.id, stage) in self._reported_stages:
            raise InputError(f"Candidate {candidate.id} already has a result for stage {stage}.")
        loss = to_loss(loss)
        self._reported_stages.add((candidate.id, stage))
        if stage > 0:
            self._on_later_stage_result(candidate, loss, stage)
            return
        self._losses_by_key[self.space.compute_key(candidate.point)] = loss
        if loss < self.best_loss:
            self.best = candidate
            self.best_loss = loss
        self._on_result(candidate, loss)

    def has_tried(self, point: Array) -> bool:
        """Return whether the configuration at `point` has been issued."""
        return self.space.compute_key(point) in self._losses_by_key

    @abstractmethod
    def _propose_point(self) -> Array:
        """Return the next point. `ask` clips it, then calls `_on_issue` or `_on_duplicate`."""

    def _on_issue(self, candidate: Candidate, is_proposal: bool) -> None:  # noqa: B027
        """Handle a new candidate. `is_proposal` is true if `_propose_point` returned it."""

    def _on_duplicate(self, point: Array, loss: float | None) -> None:  # noqa: B027
        """Handle a proposal that was issued before. `loss` is None if its result is pending."""

    def _on_result(self, candidate: Candidate, loss: float) -> None:  # noqa: B027
        """Handle a stage-0 result. The loss of a failure is infinite."""

    def _on_later_stage_result(  # noqa: B027
        self, candidate: Candidate, loss: float, stage: int
    ) -> None:
        """Handle a result with `stage > 0`."""

    def _issue_candidate(self, params: Params, point: Array, *, is_proposal: bool) -> Candidate:
        candidate = Candidate(len(self.candidates), params, point)
        self.candidates.append(candidate)
        self._losses_by_key.setdefault(self.space.compute_key(point), None)
        self._on_issue(candidate, is_proposal)
        return candidate

    def _has_issued(self, candidate: Candidate) -> bool:
        # Compare by value, because a candidate may be pickled separately from its optimizer.
        return (
            isinstance(candidate, Candidate)
            and candidate.id < len(self.candidates)
            and np.array_equal(candidate.point, self.candidates[candidate.id].point)
        )

    def _complete_params(self, params: Mapping[str, Any]) -> tuple[Params, Array]:
        """Draw the omitted parameters at random. Return the configuration and its point."""
        if not isinstance(params, Mapping):
            raise InputError(
                f"A starting point must map parameter names to values, got {params!r}."
            )
        point = self.space.encode(params, default_point=self.rng.random(len(self.space)))
        # Keep the caller's exact values, because decoding would round them.
        decoded = self.space.decode(point)
        return {name: params.get(name, value) for name, value in decoded.items()}, point

    def _sample_untried_point(self) -> Array:
        points: Iterator[Array] = (self.rng.random(len(self.space)) for _ in itertools.count())
        if self._configuration_count < math.inf:
            # Random sampling is slow to find the last few configurations of a finite space.
            random_points = itertools.islice(points, MAX_RANDOM_SAMPLES)
            points = itertools.chain(random_points, self.space.iterate_grid())
        return next(point for point in points if not self.has_tried(point))
