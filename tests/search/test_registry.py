import pickle
import subprocess
import sys

import optuna
import pytest
from ray import cloudpickle, tune

from bubblenet.errors import InputError
from bubblenet.search import (
    Float,
    Optimizer,
    Space,
    create,
    list_searchers,
    register_searcher,
    registry,
)
from bubblenet.search.masks import create_mask_searcher
from bubblenet.search.optuna import SwarmSampler
from bubblenet.search.random import RandomSearcher
from bubblenet.search.registry import get_registered_searchers, split_searcher_options
from bubblenet.search.swarms.gwo import GWO
from bubblenet.search.tune import SwarmSearch

SPACE = Space(x=Float(0, 1))
GWO_IMPORT_PATH = "bubblenet.search.swarms.gwo:GWO"


@pytest.fixture(autouse=True)
def empty_registry(monkeypatch):
    monkeypatch.setattr(registry, "_registered_searchers", {})


def register_interval_searcher():
    """Register a local class as "interval". It samples from [low, low + 0.01]."""

    @register_searcher("interval")
    class IntervalSearcher(Optimizer):
        def __init__(self, space, *, low=0.5, **kwargs):
            super().__init__(space, **kwargs)
            self.low = low

        def _propose_point(self):
            return self.rng.uniform(self.low, self.low + 0.01, len(self.space))

    return IntervalSearcher


def test_register_searcher_works_as_decorator():
    searcher_class = register_interval_searcher()
    optimizer = create("interval", SPACE, budget=5, seed=0, low=0.25)
    assert type(optimizer) is searcher_class
    assert 0.25 <= optimizer.ask().params["x"] <= 0.26
    assert "interval" in list_searchers()


def test_register_searcher_accepts_factory_function():
    register_searcher("small-gwo", lambda space, **kwargs: GWO(space, population=3, **kwargs))
    assert create("small-gwo", SPACE, budget=5).population == 3


def test_register_searcher_replaces_earlier_registration():
    register_searcher("custom", RandomSearcher)
    register_searcher("custom", GWO)
    assert type(create("custom", SPACE, budget=5)) is GWO


def test_register_searcher_rejects_builtin_name():
    with pytest.raises(InputError, match="built-in searcher 'random'"):
        register_searcher("random", GWO)
    assert type(create("random", SPACE, budget=5)) is RandomSearcher


@pytest.mark.parametrize("name", ["", "Custom", "dcwoa+gp", "a:b", "a,b", "a b", None, GWO])
def test_register_searcher_rejects_malformed_name(name):
    with pytest.raises(InputError, match="name must be a lower-case letter"):
        register_searcher(name, GWO)


def test_register_searcher_rejects_non_callable_factory():
    with pytest.raises(InputError, match=r"factory must be .* got 'gwo'"):
        register_searcher("custom", "gwo")


@pytest.mark.parametrize("name", ["custom", GWO_IMPORT_PATH])
def test_custom_swarm_supports_gp_suffix(name):
    register_searcher("custom", GWO)
    swarm = create(f"{name}+gp", SPACE, budget=5, population=4).swarm
    assert type(swarm) is GWO
    assert swarm.population == 4


@pytest.mark.parametrize("name", ["custom", GWO_IMPORT_PATH])
def test_mask_searcher_passes_population_to_custom_swarm(name):
    register_searcher("custom", GWO)
    assert create_mask_searcher(name, 8, 4, 10, seed=0).population == 4


def test_create_imports_searcher_from_user_module(tmp_path, monkeypatch):
    source = "from bubblenet.search.swarms.gwo import GWO\nclass UserGWO(GWO): ...\n"
    (tmp_path / "user_searchers.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    optimizer = create("user_searchers:UserGWO", SPACE, budget=5, population=3)
    assert type(optimizer).__name__ == "UserGWO"
    assert optimizer.population == 3


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("intervall", "Did you mean 'interval'"),
        ("interval+gp", r"no searcher 'interval\+gp'"),
        (None, "no searcher 'None'"),
        ("missing_module:Searcher", "Cannot import searcher 'missing_module:Searcher'"),
        ("bubblenet.search:Missing", "Cannot import searcher .* no attribute 'Missing'"),
        ("dcwoa:population=20", "Cannot import searcher .* Use module:Class"),
        ("math:pi", "must be an Optimizer subclass or a callable, got float"),
        ("bubblenet.search:Optimizer", "Cannot create searcher .* abstract"),
        ("bubblenet.search.random:RandomSearcher+gp", "requires a subclass of Swarm"),
    ],
)
def test_create_rejects_invalid_searcher_name(name, message):
    register_interval_searcher()
    with pytest.raises(InputError, match=message):
        create(name, SPACE, budget=5)


def test_create_rejects_factory_that_returns_no_optimizer():
    register_searcher("broken", lambda space, **kwargs: None)
    with pytest.raises(InputError, match=r"'broken' must create .*Optimizer, got NoneType"):
        create("broken", SPACE, budget=5)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (" DCWOA ", ("dcwoa", None)),
        ("DCWOA:population=20,chaos=p", ("dcwoa", "population=20,chaos=p")),
        ("dcwoa:population", ("dcwoa", "population")),
        ("dcwao:population=20", ("dcwao", "population=20")),
        ("dcwao:", ("dcwao", "")),
        ("my.module:Searcher", ("my.module:Searcher", None)),
        ("my.module:Searcher+gp:population=20", ("my.module:Searcher+gp", "population=20")),
    ],
)
def test_split_searcher_options_distinguishes_import_paths(text, expected):
    assert split_searcher_options(text) == expected


def test_get_registered_searchers_returns_only_requested_names():
    register_searcher("used", GWO)
    register_searcher("unused", GWO)
    assert get_registered_searchers(["used+gp", "tpe", GWO_IMPORT_PATH]) == {"used": GWO}


def test_swarm_search_accepts_import_path():
    search = SwarmSearch(GWO_IMPORT_PATH)
    search.set_search_properties("loss", "min", {"x": tune.uniform(0, 1)})
    assert type(search.optimizer) is GWO


def test_pickled_swarm_sampler_needs_no_registration():
    register_searcher("custom", GWO)
    payload = pickle.dumps(SwarmSampler("custom", seed=0))
    registry._registered_searchers.clear()
    study = optuna.create_study(sampler=pickle.loads(payload))
    study.optimize(lambda trial: trial.suggest_float("x", 0, 1), n_trials=3)
    assert type(study.sampler.optimizer) is GWO


def test_registered_searcher_runs_in_worker_process():
    register_interval_searcher()
    optimizer = create("interval", SPACE, budget=5, seed=0)
    payload = cloudpickle.dumps((optimizer, get_registered_searchers(["interval"])))
    script = """
import pickle, sys
from bubblenet.search import create, register_searcher
optimizer, factories = pickle.load(sys.stdin.buffer)
print(optimizer.ask().params["x"])
register_searcher("interval", factories["interval"])
print(create("interval", optimizer.space, budget=5, seed=0).ask().params["x"])
"""
    output = subprocess.check_output([sys.executable, "-c", script], input=payload)
    assert list(map(float, output.split())) == [optimizer.ask().params["x"]] * 2
