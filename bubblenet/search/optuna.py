"""An Optuna sampler that wraps any bubblenet searcher."""

import math
import threading
from typing import Any

import numpy as np
from optuna.distributions import BaseDistribution
from optuna.samplers import BaseSampler
from optuna.study import Study, StudyDirection
from optuna.trial import FrozenTrial, TrialState

from bubblenet.errors import InputError
from bubblenet.search.adapter_utils import SearcherSpec, extrapolate_loss
from bubblenet.search.optimizer import Candidate, Optimizer, to_loss
from bubblenet.search.study_space import StudySpace, to_dimension

__all__ = ["SwarmSampler"]


class SwarmSampler(BaseSampler):
    """An Optuna sampler that wraps any bubblenet searcher.

    The sampler infers the search space and the results from the study's trials, so a stored study
    can be reopened or shared between processes. A pruned trial's loss is extrapolated from the
    completed trials, and a failed trial ranks last.

    Args:
        searcher: A name or `module:Class` import path that `bubblenet.search.create` accepts.
        seed: The random seed, or None for a non-reproducible search.
        budget: The study's total number of trials, which Optuna does not pass to a sampler.
            Defaults to 100, doubled whenever it is reached.
        **settings: Settings of the searcher, such as `population=20`.

    Raises:
        InputError: If `searcher` is unknown or an argument is invalid. During the study, if it has
            several objectives or a custom distribution.

    Example:
        >>> import optuna
        >>> from bubblenet.search.optuna import SwarmSampler
        >>> study = optuna.create_study(sampler=SwarmSampler("dcwoa", seed=0, budget=50))
        >>> study.optimize(lambda trial: trial.suggest_float("x", -5, 5) ** 2, n_trials=50)
    """

    def __init__(
        self,
        searcher: str = "auto",
        *,
        seed: int | None = None,
        budget: int | None = None,
        **settings: Any,
    ) -> None:
        self._spec = SearcherSpec(searcher, seed, budget, settings)
        self._rng = np.random.default_rng(seed)
        self._state: _StudyState | None = None
        self._lock = threading.Lock()

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_lock"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock())

    @property
    def optimizer(self) -> Optimizer | None:
        """The searcher as of the latest suggestion, or None before the first trial."""
        return self._state.optimizer if self._state else None

    def infer_relative_search_space(
        self, study: Study, trial: FrozenTrial
    ) -> dict[str, BaseDistribution]:
        """Synchronise the searcher with the study, and return every distribution seen so far."""
        if len(study.directions) > 1:
            raise InputError(
                f"SwarmSampler supports one objective, got {len(study.directions)}. "
                "Combine them into one value."
            )
        with self._lock:
            # Read the storage, because under HyperbandPruner `study.get_trials` returns only the
            # trials of one bracket.
            trials = study._storage.get_all_trials(study._study_id, deepcopy=False)
            study_key = (study.study_name, trials[0].datetime_start)
            if self._state is None or self._state.study_key != study_key:
                self._state = _StudyState(self._spec, study_key, study.direction)
            self._state.sync_trials(trials, trial.number)
            return dict(self._state.study_space.distributions)

    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        """Return the searcher's next configuration."""
        with self._lock:
            if not search_space or self._state is None:
                return {}
            values = self._state.suggest_values(trial.number)
        return {name: value for name, value in values.items() if name in search_space}

    def sample_independent(
        self,
        study: Study,
        trial: FrozenTrial,
        param_name: str,
        param_distribution: BaseDistribution,
    ) -> Any:
        """Draw a random value for a parameter that the searcher's configuration does not cover."""
        with self._lock:
            # Include the trial number, so that processes with the same study and seed differ.
            rng = np.random.default_rng([int(self._rng.integers(2**32)), trial.number])
        value = to_dimension(param_name, param_distribution).decode(rng.random())
        return param_distribution.to_external_repr(value)


class _StudyState:
    """An optimizer that mirrors a study's trials, including those that it did not propose."""

    def __init__(self, spec: SearcherSpec, study_key: object, direction: StudyDirection) -> None:
        self.study_key = study_key
        self.study_space = StudySpace()
        self.optimizer = spec.create_optimizer(self.study_space.space, spec.seed)
        self._spec = spec
        self._sign = -1 if direction == StudyDirection.MAXIMIZE else 1
        self._synced_trial_count = 0
        self._unfinished_trial_numbers: list[int] = []
        self._pending_candidates: dict[int, Candidate] = {}  # By trial number.
        self._losses: dict[int, float] = {}  # By trial number.
        self._completed_trials: list[FrozenTrial] = []

    def suggest_values(self, trial_number: int) -> dict[str, Any]:
        self._spec.extend_default_budget(self.optimizer)
        candidate = self.optimizer.ask()
        self._pending_candidates[trial_number] = candidate
        return self.study_space.to_trial_values(candidate.params)

    def sync_trials(self, trials: list[FrozenTrial], current_trial_number: int) -> None:
        """Process the trials that are new, or that were unfinished at the previous call."""
        updated_trials = [trials[number] for number in self._unfinished_trial_numbers]
        updated_trials += trials[self._synced_trial_count :]
        self._synced_trial_count = len(trials)
        self._unfinished_trial_numbers = [
            trial.number for trial in updated_trials if not trial.state.is_finished()
        ]
        self.study_space.add_trials(updated_trials)
        self._completed_trials += [
            trial for trial in updated_trials if trial.state == TrialState.COMPLETE
        ]
        for trial in updated_trials:
            if trial.state.is_finished():
                self._losses[trial.number] = self._compute_loss(trial)
        has_new_space = self.study_space.space is not self.optimizer.space
        if has_new_space or any(map(self._has_overridden_params, updated_trials)):
            # An optimizer cannot change its space or withdraw a candidate, so replay the study.
            self._reset_optimizer(current_trial_number)
            updated_trials = trials
        for trial in updated_trials:
            if trial.number != current_trial_number:
                self._record_trial(trial)

    def _reset_optimizer(self, trial_number: int) -> None:
        seed = self._spec.seed
        if seed is not None:
            # Derive a new seed. The same seed would repeat the initial points.
            seed = int(np.random.default_rng([seed, trial_number]).integers(2**32))
        self.optimizer = self._spec.create_optimizer(self.study_space.space, seed)
        self._pending_candidates = {}

    def _has_overridden_params(self, trial: FrozenTrial) -> bool:
        """Return whether a trial's values differ from its candidate's, as enqueued values do."""
        if trial.number not in self._pending_candidates or not trial.state.is_finished():
            return False
        actual = self.study_space.extract_params(trial)
        proposed = self._pending_candidates[trial.number].params
        return len(actual) < len(trial.params) or not actual.items() <= proposed.items()

    def _record_trial(self, trial: FrozenTrial) -> None:
        is_finished = trial.number in self._losses
        if trial.number not in self._pending_candidates:
            params = self.study_space.extract_params(trial)
            space = self.optimizer.space
            if not params or len(params) < len(trial.params):
                return  # The trial has no parameters, or is outside the current ranges.
            if not is_finished and space.decode(space.encode(params)).keys() - params.keys():
                return  # The trial has not requested all its parameters yet.
            self._pending_candidates[trial.number] = self.optimizer.adopt(params)
        if is_finished:
            candidate = self._pending_candidates.pop(trial.number)
            self.optimizer.tell(candidate, self._losses[trial.number])

    def _compute_loss(self, trial: FrozenTrial) -> float:
        if trial.state == TrialState.COMPLETE:
            return self._to_loss(trial.value)
        step = trial.last_step
        if trial.state == TrialState.FAIL or step is None:
            return math.inf
        reference_losses = (
            (self._to_loss(reference.intermediate_values[step]), self._to_loss(reference.value))
            for reference in self._completed_trials
            if step in reference.intermediate_values
        )
        return extrapolate_loss(self._to_loss(trial.intermediate_values[step]), reference_losses)

    def _to_loss(self, value: float | None) -> float:
        return to_loss(None if value is None else self._sign * value)
