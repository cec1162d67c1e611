"""A problem whose objective is a Python function."""

import hashlib
import inspect
import math
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pkgutil import resolve_name
from typing import Any

from bubblenet.benchmark.problem import EvaluateFn, Problem
from bubblenet.errors import InputError
from bubblenet.search import Space
from bubblenet.search.optimizer import to_loss
from bubblenet.search.schedulers.protocol import Job
from bubblenet.search.schedulers.simulation import JobEvaluation
from bubblenet.search.schedulers.successive_halving import SuccessiveHalvingScheduler

Objective = Callable[..., float | None]

EVALUATION_COST = 1.0  # Every call takes the same simulated time.


@dataclass(frozen=True, kw_only=True)
class FunctionProblem(Problem):
    """A single-stage problem. An exception or a non-finite loss is a failed trial."""

    function: Objective
    accepts_seed: bool

    @contextmanager
    def open_evaluator(
        self, seed: int, scheduler: SuccessiveHalvingScheduler, heartbeat: Callable[[], float]
    ) -> Iterator[EvaluateFn]:
        function = partial(self.function, seed=seed) if self.accepts_seed else self.function

        def evaluate_job(job: Job) -> JobEvaluation:
            try:
                value = function(dict(job.params))
                loss = to_loss(value)
                if loss < math.inf:
                    return JobEvaluation(loss, EVALUATION_COST)
                cause = f"the function returned {value}"
            except Exception as error:
                cause = f"{type(error).__name__}: {error}"
            return JobEvaluation(None, EVALUATION_COST, error=cause)

        yield evaluate_job


def create_function_problem(
    function: str | Objective, space: str | Space | None, optimum: float | None
) -> FunctionProblem:
    """Validate a function and its space, each given as an object or as `module:name`.

    If `space` is None, the function's module must define `SPACE`.
    """
    objective = _resolve_option("--function", function)
    name = function if isinstance(function, str) else _get_import_name(objective)
    if not callable(objective):
        raise InputError(f"--function {name} is a {type(objective).__name__}, not a function.")
    if space is None:
        space = getattr(sys.modules.get(name.partition(":")[0]), "SPACE", None)
    resolved_space = _resolve_option("--space", space)
    if not isinstance(resolved_space, Space) or not resolved_space:
        raise InputError(
            f"--function {name} needs a bubblenet.search.Space of its parameters. Define SPACE in "
            "its module, or pass --space module:name."
        )
    if optimum is not None and to_loss(optimum) == math.inf:
        raise InputError(f"--optimum must be a finite number, got {optimum}.")
    return FunctionProblem(
        name=name,
        space=resolved_space,
        identity={
            "the function": name,
            "the digest of the function's code": _compute_code_digest(objective),
            **{
                f"parameter {parameter}": _get_stable_repr(dimension)
                for parameter, dimension in resolved_space.items()
            },
            "the order of the parameters": list(resolved_space),
        },
        optimum=optimum,
        function=objective,
        accepts_seed=_has_seed_parameter(objective, name),
    )


def _resolve_option(option: str, value: Any) -> Any:
    """Import `value` if it is a `module:name` or `module.py:name` string."""
    if not isinstance(value, str):
        return value
    try:
        return resolve_name(re.sub(r"\.py(?=:)", "", value))
    except Exception as error:
        raise InputError(
            f"Cannot load {option} {value}: {type(error).__name__}: {error}. Use module:name, "
            "with a module that is installed or in the working directory."
        ) from None


def _has_seed_parameter(function: Objective, name: str) -> bool:
    """Raises InputError unless `function` accepts a dictionary and, optionally, `seed`."""
    try:
        signature = inspect.signature(function)
    except ValueError:  # A compiled function may have no signature.
        return False
    has_seed = "seed" in signature.parameters
    keywords = {"seed": 0} if has_seed else {}
    try:
        signature.bind({}, **keywords)
    except TypeError:
        raise InputError(
            f"--function {name} has the signature {signature}. It must take one dictionary of "
            "parameters, and may take a seed: def loss(params, seed)."
        ) from None
    return has_seed


def _get_definition(function: Any) -> Any:
    """Return the function or class that defines the code of a callable."""
    if isinstance(function, partial):
        return _get_definition(function.func)
    return function if inspect.isroutine(function) else type(function)


def _get_import_name(function: Any) -> str:
    definition = _get_definition(function)
    return f"{definition.__module__}:{definition.__qualname__}"


def _compute_code_digest(function: Objective) -> str:
    try:
        source = inspect.getsource(_get_definition(function))
    except (OSError, TypeError):  # It was defined interactively, or is compiled.
        source = ""
    bound_arguments = _get_stable_repr(function) if isinstance(function, partial) else ""
    return hashlib.sha256(f"{source}{bound_arguments}".encode()).hexdigest()[:12]


def _get_stable_repr(value: Any) -> str:
    """Return `repr(value)` without memory addresses, which differ between processes."""
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))
