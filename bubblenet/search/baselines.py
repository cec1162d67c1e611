"""Optuna's TPE, GP and CMA-ES samplers, wrapped in the ask-and-tell interface."""

import logging
import warnings
from abc import abstractmethod
from typing import Any

import numpy as np
import optuna
from optuna.samplers import BaseSampler, CmaEsSampler, GPSampler, TPESampler
from optuna.storages import InMemoryStorage
from optuna.trial import TrialState

from bubblenet.search.dimensions import Array, Choice, Dimension, Float, Int
from bubblenet.search.optimizer import Candidate, Optimizer
from bubblenet.search.space import INACTIVE_COORDINATE, Space


class _MutableTrialStorage(InMemoryStorage):
    def check_trial_is_updatable(self, trial_id: int, trial_state: TrialState) -> None:
        """Allow updates to finished trials, because later-stage results arrive after stage 0's."""


class _OptunaBaseline(Optimizer):
    """Drives an Optuna study in the same way as a define-by-run objective.

    A duplicate suggestion receives the cached loss, and costs no evaluation.
    """

    def __init__(self, space: Space, **kwargs: Any) -> None:
        super().__init__(space, **kwargs)
        self._storage = _MutableTrialStorage()
        sampler = self._create_sampler(int(self.rng.integers(2**32)))
        self.study = _create_study_silently(self._storage, sampler)
        # Indexed by candidate ID. In a storage with one study, a trial's ID equals its number.
        self._trial_numbers: list[int] = []
        self._last_trial_number = -1

    @abstractmethod
    def _create_sampler(self, seed: int) -> BaseSampler: ...

    def _propose_point(self) -> Array:
        trial = self.study.ask()
        self._last_trial_number = trial.number
        point = np.full(len(self.space), INACTIVE_COORDINATE)
        with warnings.catch_warnings():
            # GPSampler warns at every suggestion after a failure. The clipping is intended.
            warnings.filterwarnings("ignore", "Clip non-finite values")
            for column, (name, dimension) in enumerate(self.space.items()):
                if not dimension.when or self._is_active(point, column):
                    point[column] = _suggest_coordinate(trial, name, dimension)
        return point

    def _is_active(self, point: Array, column: int) -> bool:
        return self.space.compute_active_mask(self.space.snap_points(point))[column]

    def _on_issue(self, candidate: Candidate, is_proposal: bool) -> None:
        if not is_proposal:
            snapped_point = self.space.snap_points(candidate.point)
            coordinates = dict(zip(self.space, snapped_point.tolist(), strict=True))
            self.study.enqueue_trial(
                {
                    name: _to_optuna_value(self.space[name], coordinates[name])
                    for name in candidate.params
                }
            )
            self._propose_point()
        self._trial_numbers.append(self._last_trial_number)

    def _on_duplicate(self, point: Array, loss: float | None) -> None:
        if loss is None:
            self.study.tell(self._last_trial_number, state=TrialState.FAIL)
        else:
            self._finish_trial(self._last_trial_number, loss)

    def _on_result(self, candidate: Candidate, loss: float) -> None:
        self._finish_trial(self._trial_numbers[candidate.id], loss)

    def _finish_trial(self, trial_number: int, loss: float) -> None:
        # Report a failure as an infinite loss. Optuna ignores trials in the FAIL state, and would
        # suggest their region again.
        self.study.tell(trial_number, loss)


class TPE(_OptunaBaseline):
    """Optuna's tree-structured Parzen estimator, which uses later stages as it does in pruning."""

    def _create_sampler(self, seed: int) -> BaseSampler:
        return TPESampler(seed=seed)

    def _finish_trial(self, trial_number: int, loss: float) -> None:
        # TPE ranks pruned trials by their last step, then by their loss at that step.
        self._storage.set_trial_intermediate_value(trial_number, 0, loss)
        self.study.tell(trial_number, state=TrialState.PRUNED)

    def _on_later_stage_result(self, candidate: Candidate, loss: float, stage: int) -> None:
        self._storage.set_trial_intermediate_value(self._trial_numbers[candidate.id], stage, loss)


class OptunaGP(_OptunaBaseline):
    """Optuna's GPSampler. TPE replaces its random sampling of conditional parameters."""

    def _create_sampler(self, seed: int) -> BaseSampler:
        return GPSampler(seed=seed, **_create_tpe_fallback_options(seed))


class CMAES(_OptunaBaseline):
    """Optuna's CmaEsSampler. TPE samples the categorical and conditional parameters."""

    def _create_sampler(self, seed: int) -> BaseSampler:
        return CmaEsSampler(seed=seed, **_create_tpe_fallback_options(seed))


def _create_study_silently(storage: InMemoryStorage, sampler: BaseSampler) -> optuna.Study:
    """Create a study without Optuna's log message for it, and without changing the verbosity."""

    def is_warning_or_error(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.WARNING

    logger = logging.getLogger(InMemoryStorage.__module__)
    logger.addFilter(is_warning_or_error)
    try:
        return optuna.create_study(storage=storage, sampler=sampler)
    finally:
        logger.removeFilter(is_warning_or_error)


def _create_tpe_fallback_options(seed: int) -> dict[str, Any]:
    return {"independent_sampler": TPESampler(seed=seed), "warn_independent_sampling": False}


def _is_indexed(dimension: Dimension) -> bool:
    """Return whether Optuna samples the index of a value: true for lists and linear grids."""
    is_logarithmic = isinstance(dimension, Float) and dimension.log
    return dimension.value_count is not None and not is_logarithmic


def _suggest_coordinate(trial: optuna.Trial, name: str, dimension: Dimension) -> float:
    if _is_indexed(dimension):
        assert dimension.value_count is not None
        if isinstance(dimension, Choice):
            index = trial.suggest_categorical(name, range(dimension.value_count))
        else:
            index = trial.suggest_int(name, 0, dimension.value_count - 1)
        return (index + 0.5) / dimension.value_count
    assert isinstance(dimension, Float)
    if isinstance(dimension, Int) and dimension.step == 1:
        return dimension.encode(trial.suggest_int(name, dimension.low, dimension.high, log=True))
    value = trial.suggest_float(name, dimension.low, dimension.high, log=dimension.log)
    return dimension.encode(min(max(value, dimension.low), dimension.high))


def _to_optuna_value(dimension: Dimension, coordinate: float) -> float:
    """Return the Optuna value that `_suggest_coordinate` maps to a snapped coordinate."""
    if _is_indexed(dimension):
        return int(coordinate * (dimension.value_count or 0))
    return dimension.decode(coordinate)
