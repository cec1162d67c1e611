"""The registry of searchers: built-in names, registered names and `module:Class` import paths."""

import re
from collections.abc import Callable, Iterable
from functools import partial
from pkgutil import resolve_name
from typing import Any, TypeVar, overload

from bubblenet.errors import InputError, format_suggestion
from bubblenet.search.optimizer import Optimizer
from bubblenet.search.space import Space
from bubblenet.search.swarms.swarm import Swarm

# Called as `factory(space, budget=..., seed=..., **options)`. Usually a subclass of Optimizer.
SearcherFactory = Callable[..., Optimizer]
FactoryT = TypeVar("FactoryT", bound=SearcherFactory)

# Import paths below `bubblenet.search`. They are imported lazily, so that creating a swarm does
# not import Optuna.
BUILTIN_SEARCHERS = {
    "adscfgwo": "swarms.adscfgwo:ADSCFGWO",
    "aso": "swarms.aso:ASO",
    "auto": "gp:GPSearcher",  # The same as `gp`, because no swarm measurably improves it.
    "bat": "swarms.bat:Bat",
    "boa": "swarms.boa:BOA",
    "cmaes": "baselines:CMAES",
    "cwoa": "swarms.cwoa:CWOA",
    "dcwoa": "swarms.dcwoa:DCWOA",
    "firefly": "swarms.firefly:Firefly",
    "ga": "swarms.ga:GA",
    "gp": "gp:GPSearcher",
    "gwo": "swarms.gwo:GWO",
    "hho": "swarms.hho:HHO",
    "mpa": "swarms.mpa:MPA",
    "optuna-gp": "baselines:OptunaGP",
    "random": "random:RandomSearcher",
    "sca": "swarms.sca:SCA",
    "sobol": "sobol:SobolSearcher",
    "tpe": "baselines:TPE",
    "woa": "swarms.woa:WOA",
}
# Appended to a swarm's name to rank its moves with a Gaussian process.
GP_SUFFIX = "+gp"
# Lower case, because `--searcher` is case-insensitive. Its syntax reserves ":", "," and "+".
NAME_PATTERN = re.compile(r"[a-z][a-z0-9_-]*")

_registered_searchers: dict[str, SearcherFactory] = {}


def create(
    name: str, space: Space, *, budget: int, seed: int | None = None, **options: Any
) -> Optimizer:
    """Create a searcher by name.

    Args:
        name: A name from `list_searchers`, such as "auto", "dcwoa", "dcwoa+gp" or "tpe", or the
            import path of an `Optimizer` subclass, as `module:Class`.
        space: The search space.
        budget: The expected number of evaluations. It sets the method's schedule, and does not
            limit `ask`.
        seed: The random seed, or None for a non-reproducible search.
        **options: `starts`, a list of configurations to issue first, and the method's settings,
            such as `population=20` for a swarm.

    Returns:
        An optimizer with no results.

    Raises:
        InputError: If `name` is unknown or cannot be imported, or an argument is invalid.

    Example:
        >>> from bubblenet.search import Float, Space, create
        >>> space = Space(lr=Float(1e-4, 1e-2, log=True))
        >>> optimizer = create("dcwoa", space, budget=100, population=20, starts=[{"lr": 1e-3}])
        >>> candidate = optimizer.ask()
        >>> optimizer.tell(candidate, 0.41)
        >>> optimizer.best.params
        {'lr': 0.001}
    """
    return call_factory(name, resolve_factory(name), space, budget, seed, options)


@overload
def register_searcher(name: str) -> Callable[[FactoryT], FactoryT]: ...


@overload
def register_searcher(name: str, factory: FactoryT) -> FactoryT: ...


def register_searcher(name: str, factory: SearcherFactory | None = None) -> Any:
    """Register a searcher in this process, for use wherever a searcher name is accepted.

    A subclass of `Swarm` also becomes available as `<name>+gp`. Registering a name again replaces
    its factory, so that a notebook cell can be rerun. The command line does not run your
    registration code: pass it `--searcher module:Class` instead.

    Args:
        name: A lower-case letter, followed by lower-case letters, digits, "-" or "_".
        factory: A subclass of `Optimizer`, or a callable that returns an `Optimizer`. It is called
            as `factory(space, budget=..., seed=..., **options)`, where `options` may include
            `starts`. Omit it to use this function as a decorator.

    Returns:
        `factory` unchanged, or a decorator if `factory` is omitted.

    Raises:
        InputError: If `name` is malformed or built in, or `factory` is not callable.

    Example:
        >>> from bubblenet.search import Float, Optimizer, Space, create, register_searcher
        >>> @register_searcher("hill-climb")
        ... class HillClimbSearcher(Optimizer):
        ...     def _propose_point(self):
        ...         if self.best is None:
        ...             return self.rng.random(len(self.space))
        ...         return self.rng.normal(self.best.point, 0.1)
        >>> optimizer = create("hill-climb", Space(x=Float(0, 1)), budget=50, seed=0)
    """
    if not isinstance(name, str) or not NAME_PATTERN.fullmatch(name):
        raise InputError(
            "name must be a lower-case letter followed by lower-case letters, digits, '-' or '_', "
            f"got {name!r}."
        )
    if name in BUILTIN_SEARCHERS:
        raise InputError(f"Cannot replace the built-in searcher '{name}'. Choose another name.")
    if factory is None:
        return partial(register_searcher, name)
    if not callable(factory):
        raise InputError(f"factory must be an Optimizer subclass or a callable, got {factory!r}.")
    _registered_searchers[name] = factory
    return factory


def list_searchers() -> list[str]:
    """Return the sorted names of the built-in and registered searchers, with the `+gp` variants.

    Example:
        >>> {"auto", "dcwoa", "dcwoa+gp"} <= set(list_searchers())
        True
    """
    names = [*BUILTIN_SEARCHERS, *_registered_searchers]
    return sorted([*names, *(name + GP_SUFFIX for name in names if is_swarm(name))])


def get_registered_searchers(names: Iterable[str]) -> dict[str, SearcherFactory]:
    """Return the registered factories that `names` refer to, to register them in a worker."""
    base_names = (name.removesuffix(GP_SUFFIX) for name in names)
    return {
        name: _registered_searchers[name] for name in base_names if name in _registered_searchers
    }


def is_swarm(name: str) -> bool:
    """Return whether the searcher has a swarm, and therefore accepts `population`."""
    base_name = name.removesuffix(GP_SUFFIX)
    if base_name in BUILTIN_SEARCHERS:
        return BUILTIN_SEARCHERS[base_name].startswith("swarms.")
    if base_name not in _registered_searchers and ":" not in base_name:
        return False
    factory = _load_factory(base_name)
    return isinstance(factory, type) and issubclass(factory, Swarm)


def split_searcher_options(text: str) -> tuple[str, str | None]:
    """Split `name[:options]` or `module:Class[:options]` into the name and the options' text.

    A name is converted to lower case, and an import path is not.
    """
    head, separator, tail = text.partition(":")
    name = head.strip().lower()
    if not separator:
        return name, None
    attribute, separator, options = tail.partition(":")
    if "=" in attribute or not attribute.strip() or name in list_searchers():
        return name, tail
    return f"{head.strip()}:{attribute.strip()}", options if separator else None


def resolve_factory(name: str) -> SearcherFactory:
    """Return the factory of a searcher. Raises InputError if there is none."""
    is_import_path = isinstance(name, str) and ":" in name
    if not is_import_path and name not in list_searchers():
        suggestion = format_suggestion(str(name), list_searchers())
        raise InputError(f"There is no searcher '{name}'. {suggestion}")
    base_name = name.removesuffix(GP_SUFFIX)
    factory = _load_factory(base_name)
    if base_name == name:
        return factory
    if not is_swarm(base_name):
        raise InputError(f"'{GP_SUFFIX}' requires a subclass of Swarm, got '{base_name}'.")
    return partial(_load_factory("gp"), swarm=factory)


def call_factory(
    name: str,
    factory: SearcherFactory,
    space: Space,
    budget: int,
    seed: int | None,
    options: dict[str, Any],
) -> Optimizer:
    """Create an optimizer with `factory`. `name` identifies the searcher in error messages."""
    try:
        optimizer = factory(space, budget=budget, seed=seed, **options)
    except TypeError as error:
        raise InputError(
            f"Cannot create searcher '{name}' with the options {options}: {error}."
        ) from error
    if not isinstance(optimizer, Optimizer):
        raise InputError(
            f"Searcher '{name}' must create a bubblenet.search.Optimizer, "
            f"got {type(optimizer).__name__}."
        )
    return optimizer


def _load_factory(name: str) -> SearcherFactory:
    if name in BUILTIN_SEARCHERS:
        return resolve_name(f"bubblenet.search.{BUILTIN_SEARCHERS[name]}")
    if name in _registered_searchers:
        return _registered_searchers[name]
    try:
        factory = resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(
            f"Cannot import searcher '{name}': {error}. Use module:Class, with a module that is "
            "installed or on PYTHONPATH."
        ) from error
    if not callable(factory):
        raise InputError(
            f"Searcher '{name}' must be an Optimizer subclass or a callable, "
            f"got {type(factory).__name__}."
        )
    return factory
