"""Convert a configuration's search settings into a `Space` and an `Optimizer`."""

from bubblenet.config.schema import Config
from bubblenet.config.sections.search import Parameter
from bubblenet.errors import InputError
from bubblenet.search import Choice, Float, Int, Optimizer, Ordinal, Space, create
from bubblenet.search.dimensions import Dimension
from bubblenet.search.fixed import FixedSearcher

# The searcher's budget under a time limit, until measured stage times give an estimate.
INITIAL_TRIAL_BUDGET = 30


def build_optimizer(config: Config) -> Optimizer:
    if config.ensemble.fixed:
        return FixedSearcher(config.ensemble.fixed)
    dimensions = {}
    for key, parameter in config.search.space.items():
        try:
            dimensions[key] = _build_dimension(config, key, parameter)
        except InputError as error:
            raise InputError(f"search.space.{key}: {error}") from None
    return create(
        config.search.searcher,
        Space(dimensions),
        budget=config.trials or INITIAL_TRIAL_BUDGET,
        seed=config.seed,
        starts=config.search.starts,
        **config.search.options,
    )


def _build_dimension(config: Config, key: str, parameter: Parameter) -> Dimension:
    if parameter.values is not None:
        if all(type(value) in (int, float) for value in parameter.values):
            return Ordinal(sorted(set(parameter.values)), when=parameter.when)
        return Choice(parameter.values, when=parameter.when)
    low = parameter.low
    high = parameter.high
    assert low is not None and high is not None
    # The setting's type decides, so that a dropout from 0 to 1 is not an integer range.
    bounds = (config.with_params({key: bound}).get_setting(key) for bound in (low, high))
    step = parameter.step or 1
    if all(isinstance(bound, int) for bound in bounds) and step % 1 == 0:
        return Int(int(low), int(high), parameter.log, int(step), when=parameter.when)
    return Float(low, high, parameter.log, parameter.step, when=parameter.when)
