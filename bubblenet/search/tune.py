"""A Ray Tune search algorithm that wraps any bubblenet searcher."""

import math
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ray import cloudpickle
from ray.tune.result import DEFAULT_METRIC, TRAINING_ITERATION
from ray.tune.search import Searcher, sample

from bubblenet.errors import InputError, format_suggestion
from bubblenet.search.adapter_utils import SearcherSpec, create_index_dimension, extrapolate_loss
from bubblenet.search.dimensions import Dimension, Float, Int, find_index
from bubblenet.search.optimizer import Candidate, Optimizer, to_loss
from bubblenet.search.space import Params, Space

__all__ = ["SwarmSearch"]

# Tune replaces functions and objects in a param_space with (tag, hash) placeholders before it
# passes the param_space to a searcher.
FUNCTION_TAG = "__fn_ph"
OBJECT_TAG = "__ref_ph"
# Enough for a median. The number is bounded because Tune pickles the searcher at every checkpoint.
MAX_REFERENCE_CURVES = 50

LearningCurve = dict[int, float]  # The loss by training iteration, in ascending order.


@dataclass
class _RunningTrial:
    candidate: Candidate
    curve: LearningCurve = field(default_factory=dict)


class SwarmSearch(Searcher):
    """A Ray Tune `search_alg` that wraps any bubblenet searcher.

    The search space is the Tuner's `param_space`. No configuration runs twice, so the run ends
    early if the space has fewer than `num_samples` configurations. The loss of a trial that Tune
    stops early is extrapolated from the longest trials, and a failed trial ranks last.

    Args:
        searcher: A name or `module:Class` import path that `bubblenet.search.create` accepts.
        metric: The reported value to optimize. Defaults to the `metric` of `TuneConfig`.
        mode: "min" or "max". Defaults to the `mode` of `TuneConfig`.
        points_to_evaluate: Configurations to run first. They may be nested or use names such as
            "model/depth", and may omit parameters.
        seed: The random seed, or None for a non-reproducible search.
        budget: The expected number of trials. Defaults to `num_samples`. With `num_samples=-1`,
            it defaults to 100, doubled whenever it is reached.
        **settings: Settings of the searcher, such as `population=20`.

    Attributes:
        optimizer: The wrapped searcher, or None until Tune has supplied the `param_space`.

    Raises:
        InputError: If `searcher` is unknown or an argument is invalid. When the run starts, if
            `param_space` uses `grid_search`, `sample_from`, `randn` or `qrandn`.

    Example:
        >>> from ray import tune
        >>> from bubblenet.search.tune import SwarmSearch
        >>> tuner = tune.Tuner(
        ...     lambda config: {"loss": config["x"] ** 2},
        ...     param_space={"x": tune.uniform(-5, 5)},
        ...     tune_config=tune.TuneConfig(
        ...         search_alg=SwarmSearch("dcwoa"), metric="loss", mode="min", num_samples=50
        ...     ),
        ... )
        >>> results = tuner.fit()
    """

    def __init__(
        self,
        searcher: str = "auto",
        *,
        metric: str | None = None,
        mode: str | None = None,
        points_to_evaluate: Iterable[Mapping[str, Any]] | None = None,
        seed: int | None = None,
        budget: int | None = None,
        **settings: Any,
    ) -> None:
        if not isinstance(metric, str | None):
            raise InputError(f"metric must be the name of one reported value, got {metric!r}.")
        if mode not in (None, "min", "max"):
            raise InputError(f"mode must be 'min' or 'max', got {mode!r}.")
        super().__init__(metric, mode)
        self.optimizer: Optimizer | None = None
        self._spec = SearcherSpec(searcher, seed, budget, settings)
        self._points_to_evaluate = list(points_to_evaluate or ())
        self._template = _ConfigTemplate({})
        self._running_trials: dict[str, _RunningTrial] = {}
        # The curves of the finished trials that reached the highest iteration.
        self._reference_curves: list[LearningCurve] = []

    def set_search_properties(
        self, metric: str | None, mode: str | None, config: dict[str, Any], **spec: Any
    ) -> bool:
        """Create the searcher for the `param_space` in `config`. Tune calls this at start-up."""
        self._metric = self._metric or metric or DEFAULT_METRIC
        self._mode = self._mode or mode
        if self._mode not in ("min", "max"):
            raise InputError(
                f"SwarmSearch requires a metric and a mode ('min' or 'max'), got mode="
                f"{self._mode!r}. Pass them to TuneConfig."
            )
        template = _ConfigTemplate(config)
        if self.optimizer is None:
            starts = [template.to_params(point) for point in self._points_to_evaluate]
            self.optimizer = self._spec.create_optimizer(template.space, self._spec.seed, starts)
        elif template.space != self.optimizer.space:
            raise InputError(
                "This SwarmSearch was used with another param_space. Create a new SwarmSearch."
            )
        self._template = template
        sample_count = spec.get("num_samples", -1)
        # Tune passes sys.maxsize for num_samples=-1.
        if self._spec.budget is None and 0 < sample_count < sys.maxsize:
            self.optimizer.budget = len(self.optimizer.candidates) + sample_count
        return True

    def suggest(self, trial_id: str) -> Any:
        """Return the next configuration, or `Searcher.FINISHED` if the space is exhausted."""
        if self.optimizer is None:
            raise InputError("SwarmSearch has no search space. Pass a param_space to the Tuner.")
        if self.optimizer.exhausted:
            return Searcher.FINISHED
        self._spec.extend_default_budget(self.optimizer)
        candidate = self.optimizer.ask()
        self._running_trials[trial_id] = _RunningTrial(candidate)
        return self._template.to_config(candidate.params)

    def on_trial_result(self, trial_id: str, result: dict[str, Any]) -> None:
        """Append an intermediate result to the trial's learning curve."""
        if self.metric == DEFAULT_METRIC and result and self.metric not in result:
            raise InputError(
                "SwarmSearch has no metric to optimize. Set metric in TuneConfig or SwarmSearch."
            )
        if trial_id not in self._running_trials or self.metric not in result:
            return
        curve = self._running_trials[trial_id].curve
        step = result.get(TRAINING_ITERATION, 1)
        while _get_last_step(curve) > step:  # The trial restarted, possibly from a checkpoint.
            curve.popitem()
        loss = to_loss(result[self.metric])
        curve[step] = -loss if self.mode == "max" and loss < math.inf else loss

    def on_trial_complete(
        self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False
    ) -> None:
        """Report the trial's final loss to the searcher, extrapolated if Tune stopped the trial."""
        if trial_id not in self._running_trials or self.optimizer is None:
            return  # `Tuner.restore` reran a failed trial. The searcher keeps the first result.
        curve = self._running_trials[trial_id].curve
        # Tune passes every result to `on_trial_result`, except the one at which it stops a trial.
        was_stopped = not result or result.get(TRAINING_ITERATION, 1) not in curve
        self.on_trial_result(trial_id, result or {})
        candidate = self._running_trials.pop(trial_id).candidate
        if error or not curve:
            self.optimizer.tell(candidate, None)
            return
        longest_curves = _select_longest_curves([*self._reference_curves, curve])
        self._reference_curves = longest_curves[-MAX_REFERENCE_CURVES:]
        loss = self._extrapolate_curve(curve) if was_stopped else curve[_get_last_step(curve)]
        self.optimizer.tell(candidate, loss)

    def save(self, checkpoint_path: str) -> None:
        """Write the state of the search to `checkpoint_path`."""
        Path(checkpoint_path).write_bytes(cloudpickle.dumps(vars(self)))

    def restore(self, checkpoint_path: str) -> None:
        """Load the state that `save` wrote to `checkpoint_path`."""
        vars(self).update(cloudpickle.loads(Path(checkpoint_path).read_bytes()))

    def _extrapolate_curve(self, curve: LearningCurve) -> float:
        step = _get_last_step(curve)
        running_curves = [trial.curve for trial in self._running_trials.values()]
        reference_losses = (
            (reference[step], reference[_get_last_step(reference)])
            for reference in _select_longest_curves(self._reference_curves + running_curves)
            if step in reference
        )
        return extrapolate_loss(curve[step], reference_losses)


def _select_longest_curves(curves: list[LearningCurve]) -> list[LearningCurve]:
    max_step = max(map(_get_last_step, curves))
    return [curve for curve in curves if _get_last_step(curve) == max_step]


def _get_last_step(curve: LearningCurve) -> int:
    return next(reversed(curve), 0)


@dataclass
class _Slot:
    """A placeholder for a parameter's value. For a choice, the value is an index into `options`."""

    name: str
    options: list[Any] | None = None


class _ConfigTemplate:
    """A `param_space`, split into a flat `Space` and a nested tree with a `_Slot` per parameter."""

    def __init__(self, param_space: Mapping[str, Any]) -> None:
        self._dimensions: dict[str, Dimension] = {}
        self._tree = self._parse_node(dict(param_space), "", {})
        self.space = Space(self._dimensions)

    def to_config(self, params: Params) -> Any:
        """Convert a candidate's flat parameters to a nested Tune configuration."""
        return _fill_slots(self._tree, params)

    def to_params(self, point: Mapping[str, Any]) -> Params:
        """Convert an entry of `points_to_evaluate` to flat parameters."""
        try:
            return _match_node(self._tree, point, "")
        except ValueError as error:
            raise InputError(f"points_to_evaluate: {error}") from None

    def _parse_node(self, node: Any, name: str, when: Mapping[str, Sequence[int]]) -> Any:
        _validate_node(node, name)
        if isinstance(node, dict):
            return {
                key: self._parse_node(child, _join_name(name, key), when)
                for key, child in node.items()
            }
        if type(node) in (list, tuple):
            return type(node)(
                self._parse_node(child, _join_name(name, index), when)
                for index, child in enumerate(node)
            )
        if not isinstance(node, sample.Domain):
            return node
        if name in self._dimensions:
            raise InputError(f"param_space has two parameters named '{name}'. Rename one of them.")
        try:
            self._dimensions[name] = replace(_to_dimension(node), when=when)
        except InputError as error:
            raise InputError(f"Cannot search '{name}': {error}") from None
        if not isinstance(node, sample.Categorical):
            return _Slot(name)
        # A domain inside an option of a choice is active only if that option is selected.
        options = [
            self._parse_node(option, f"{name}[{index}]", {name: [index]})
            for index, option in enumerate(node.categories)
        ]
        return _Slot(name, options)


def _validate_node(node: Any, name: str) -> None:
    keys = list(node) if isinstance(node, dict) else None
    if keys == ["grid_search"] or (isinstance(node, sample.Domain) and node.is_grid()):
        raise InputError(
            f"Cannot search '{name}': tune.grid_search is not supported. Use tune.choice."
        )
    if keys == ["eval"] or isinstance(node, sample.Function) or _has_tag(node, FUNCTION_TAG):
        raise InputError(
            f"Cannot search '{name}': tune.sample_from is not supported. Use a range or "
            "tune.choice, and compute derived values in the trainable."
        )


def _to_dimension(domain: sample.Domain) -> Dimension:
    if isinstance(domain, sample.Categorical):
        return create_index_dimension(domain.categories)
    sampler = domain.get_sampler()
    step = None
    if isinstance(sampler, sample.Quantized):
        step = sampler.q
        sampler = sampler.get_sampler()
    if isinstance(sampler, sample.Normal):
        raise InputError("tune.randn and tune.qrandn have no bounds. Use tune.uniform.")
    is_log = isinstance(sampler, sample.LogUniform)
    if is_log or isinstance(sampler, sample.Uniform):
        if isinstance(domain, sample.Float):
            return Float(domain.lower, domain.upper, log=is_log, step=step)
        if isinstance(domain, sample.Integer):
            # Tune draws multiples of q, and includes the upper bound only if q > 1.
            q = int(step or 1)
            upper = domain.upper - 1 if q == 1 else domain.upper
            return Int(math.ceil(domain.lower / q) * q, upper // q * q, log=is_log, step=q)
    raise InputError(
        f"A {type(domain).__name__} with a {type(sampler).__name__} sampler is not supported. "
        "Use one of Tune's ranges, or tune.choice."
    )


def _fill_slots(node: Any, params: Params) -> Any:
    if isinstance(node, _Slot):
        value = params[node.name]
        return value if node.options is None else _fill_slots(node.options[value], params)
    if isinstance(node, dict):
        return {key: _fill_slots(child, params) for key, child in node.items()}
    if type(node) in (list, tuple):
        return type(node)(_fill_slots(child, params) for child in node)
    return node


def _match_node(node: Any, value: Any, name: str) -> Params:
    """Return the parameters that `value` assigns in `node`. Raises ValueError on a mismatch."""
    if isinstance(node, _Slot):
        return {node.name: value} if node.options is None else _match_option(node, value, name)
    if isinstance(node, dict) and isinstance(value, Mapping):
        return _match_mapping(node, value, name)
    if _has_tag(node, OBJECT_TAG):
        return {}
    if isinstance(node, list | tuple) and isinstance(value, list | tuple):
        if len(node) == len(value):
            return _match_mapping(dict(enumerate(node)), dict(enumerate(value)), name)
    elif node == value:
        return {}
    raise ValueError(f"{value!r} does not match the param_space entry '{name}'.")


def _match_mapping(node: dict[Any, Any], values: Mapping[Any, Any], name: str) -> Params:
    params: Params = {}
    for key, value in values.items():
        if key not in node and "/" in str(key):  # A flattened name, such as "model/depth".
            key, _, nested_key = key.partition("/")
            value = {nested_key: value}
        if key not in node:
            suggestion = format_suggestion(str(key), map(str, node))
            raise ValueError(f"'{_join_name(name, key)}' is not in the param_space. {suggestion}")
        params |= _match_node(node[key], value, _join_name(name, key))
    return params


def _match_option(slot: _Slot, value: Any, name: str) -> Params:
    options = slot.options or []
    if value in options:
        return {slot.name: find_index(options, value)}
    if OBJECT_TAG in repr(options):
        raise ValueError(
            f"'{name}' is a choice of objects, which Tune replaces with placeholders. Omit it, or "
            "use a choice of strings or Python numbers."
        )
    for index, option in enumerate(options):
        try:
            return {slot.name: index} | _match_node(option, value, name)
        except ValueError:
            continue
    raise ValueError(f"{value!r} is not one of the choices for '{name}'.")


def _has_tag(node: Any, tag: str) -> bool:
    return type(node) is tuple and len(node) == 2 and isinstance(node[0], str) and node[0] == tag


def _join_name(prefix: str, key: Any) -> str:
    return f"{prefix}/{key}" if prefix else str(key)
