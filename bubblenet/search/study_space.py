"""Inference of a `Space` from an Optuna study's trials, because a study declares no space."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.trial import FrozenTrial, TrialState

from bubblenet.errors import InputError
from bubblenet.search.adapter_utils import create_index_dimension
from bubblenet.search.dimensions import Dimension, Float, Int
from bubblenet.search.space import Params, Space

# A parameter with more values would appear to explain another parameter's absence by chance.
MAX_PARENT_VALUES = 32
# A range that changes more often is assumed to depend on another parameter, not to be edited by
# the user. The union of its ranges is then searched.
MAX_RANGE_REVISIONS = 4


def to_dimension(name: str, distribution: BaseDistribution) -> Dimension:
    """Convert an Optuna distribution. A categorical one becomes a dimension over indices."""
    if isinstance(distribution, CategoricalDistribution):
        return create_index_dimension(distribution.choices)
    if isinstance(distribution, IntDistribution):
        return Int(distribution.low, distribution.high, distribution.log, distribution.step)
    if isinstance(distribution, FloatDistribution):
        return Float(distribution.low, distribution.high, distribution.log, distribution.step)
    raise InputError(
        f"Cannot search '{name}': {type(distribution).__name__} is not supported. "
        "Use suggest_float, suggest_int or suggest_categorical."
    )


class StudySpace:
    """Tracks every parameter seen in a study, with its latest range and its inferred condition."""

    def __init__(self) -> None:
        self.space = Space()
        self.distributions: dict[str, BaseDistribution] = {}
        self._dimensions: dict[str, Dimension] = {}  # Without conditions.
        self._revision_counts: Counter[str] = Counter()
        self._latest_trial_numbers: dict[str, int] = {}  # The trial that defined each range.
        self._trials: dict[int, FrozenTrial] = {}
        # Parameters that some trials lack, and whose absence no other parameter explains.
        self._optional_names: set[str] = set()

    def add_trials(self, trials: Iterable[FrozenTrial]) -> None:
        """Record new or changed trials, and replace `space` if they contradict it."""
        is_stale = False
        for trial in trials:
            self._trials[trial.number] = trial
            for name, distribution in list(trial.distributions.items()):
                if trial.number >= self._latest_trial_numbers.get(name, 0):
                    self._latest_trial_numbers[name] = trial.number
                    is_stale |= self._update_dimension(name, distribution)
            is_stale = is_stale or self._violates_conditions(trial)
        if is_stale:
            self._infer_space()

    def extract_params(self, trial: FrozenTrial) -> Params:
        """Convert a trial's values to the space's, omitting those outside the current ranges."""
        params = {}
        for name, value in list(trial.params.items()):
            distribution = self.distributions.get(name)
            dimension = self._dimensions.get(name)
            if isinstance(distribution, CategoricalDistribution):
                params[name] = int(distribution.to_internal_repr(value))
            elif isinstance(dimension, Float) and dimension.low <= value <= dimension.high:
                params[name] = int(value) if isinstance(dimension, Int) else value
        return params

    def to_trial_values(self, params: Params) -> dict[str, Any]:
        """Convert a candidate's values to those that the objective receives."""
        return {
            name: self.distributions[name].to_external_repr(value) for name, value in params.items()
        }

    def _update_dimension(self, name: str, distribution: BaseDistribution) -> bool:
        """Record a parameter's latest distribution. Return whether its dimension changed."""
        if distribution == self.distributions.get(name):
            return False
        self.distributions[name] = distribution
        self._revision_counts[name] += 1
        previous = self._dimensions.get(name)
        current = to_dimension(name, distribution)
        is_dynamic = self._revision_counts[name] > MAX_RANGE_REVISIONS
        if is_dynamic and isinstance(previous, Float) and isinstance(current, Float):
            current = replace(
                current, low=min(previous.low, current.low), high=max(previous.high, current.high)
            )
        self._dimensions[name] = current
        return current != previous

    def _violates_conditions(self, trial: FrozenTrial) -> bool:
        """Return whether the trial has an inactive parameter, or lacks an active one."""
        params = self.extract_params(trial)
        is_complete = trial.state == TrialState.COMPLETE
        for name, dimension in self.space.items():
            is_active = all(
                params.get(parent) in values for parent, values in dimension.when.items()
            )
            if name in trial.params:
                if not is_active:
                    return True
            elif is_complete and is_active and name not in self._optional_names:
                return True
        return False

    def _infer_space(self) -> None:
        trials = [(trial, self.extract_params(trial)) for trial in self._trials.values()]
        dimensions: dict[str, Dimension] = {}
        self._optional_names = set()
        for name, dimension in self._dimensions.items():
            present = [params for trial, params in trials if name in trial.params]
            # An incomplete trial may have ended before it requested this parameter.
            absent = [
                params
                for trial, params in trials
                if name not in trial.params and trial.state == TrialState.COMPLETE
            ]
            when = _infer_condition(dimensions, present, absent) if absent else {}
            if absent and not when:
                self._optional_names.add(name)
            dimensions[name] = replace(dimension, when=when)
        if dimensions != dict(self.space):
            self.space = Space(dimensions)


def _infer_condition(
    parents: dict[str, Dimension], present: list[Params], absent: list[Params]
) -> dict[str, list[Any]]:
    """Return a `when` condition that separates the `present` trials from the `absent` ones.

    Among the `parents` that separate them, the one with the fewest observed values is selected.
    The condition is empty if there is none.
    """
    best_condition: dict[str, list[Any]] = {}
    best_value_count = math.inf
    for name, parent in reversed(parents.items()):
        if not 1 < (parent.value_count or 0) <= MAX_PARENT_VALUES:
            continue
        enabling = {params.get(name) for params in present}
        disabling = {params.get(name) for params in absent}
        if None in enabling or enabling & disabling or (None in disabling and not parent.when):
            continue
        # Treat an unobserved value as enabling, so that a proposal exists if it is requested.
        parent_values = map(parent.decode, parent.compute_grid())
        values = [value for value in parent_values if value not in disabling]
        value_count = len(enabling | disabling)
        if values and value_count < best_value_count:
            best_condition = {name: values}
            best_value_count = value_count
    return best_condition
