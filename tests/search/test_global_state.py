"""`bubblenet.search` must not change warning filters, loggers or global random state."""

import logging
import random
import subprocess
import sys
import warnings

import numpy as np
import optuna
import pytest
import torch
from ray import tune

from bubblenet.search import Choice, Float, Space, create
from bubblenet.search.optuna import SwarmSampler
from bubblenet.search.registry import BUILTIN_SEARCHERS
from bubblenet.search.tune import SwarmSearch

SPACE = Space(x=Float(0, 1), kind=Choice(["a", "b"]))

# Dependencies are imported before the snapshot, because they install their own filters and loggers.
IMPORT_SCRIPT = """
import importlib, logging, pkgutil, random, warnings
import numpy, optuna, ray.tune, scipy.optimize, scipy.stats, threadpoolctl

loggers = [logging.getLogger(name) for name in ["", *logging.root.manager.loggerDict]]

def capture_state():
    return {
        "warnings": list(warnings.filters),
        "loggers": [(item.level, item.handlers[:], item.filters[:]) for item in loggers],
        "random": random.getstate(),
        "numpy": repr(numpy.random.get_state()),
    }

before = capture_state()
import bubblenet.search
for module in pkgutil.walk_packages(bubblenet.search.__path__, "bubblenet.search."):
    importlib.import_module(module.name)
after = capture_state()
print([name for name in before if before[name] != after[name]])
"""


def capture_global_state():
    logger_names = ["", "bubblenet", "ray", "optuna", optuna.storages.InMemoryStorage.__module__]
    return {
        "warning filters": list(warnings.filters),
        "loggers": [
            (logger.level, logger.propagate, list(logger.handlers), list(logger.filters))
            for logger in map(logging.getLogger, logger_names)
        ],
        "random": random.getstate(),
        "numpy": [np.asarray(item).tolist() for item in np.random.get_state()],
        "torch": torch.get_rng_state().tolist(),
    }


@pytest.fixture
def optuna_logger():
    logger = logging.getLogger("optuna")
    level = logger.level
    yield logger
    logger.setLevel(level)


def test_import_preserves_global_state():
    assert subprocess.check_output([sys.executable, "-c", IMPORT_SCRIPT], text=True) == "[]\n"


@pytest.mark.parametrize("name", [*BUILTIN_SEARCHERS, "dcwoa+gp"])
def test_searcher_preserves_global_state(name):
    create(name, SPACE, budget=1).ask()  # Imports the searcher's dependencies.
    expected = capture_global_state()
    optimizer = create(name, SPACE, budget=12)
    for index in range(12):
        candidate = optimizer.ask()
        optimizer.tell(candidate, None if index == 3 else candidate.params["x"])
    assert capture_global_state() == expected


def test_swarm_sampler_preserves_global_state():
    expected = capture_global_state()
    study = optuna.create_study(sampler=SwarmSampler("tpe"))
    study.optimize(lambda trial: trial.suggest_float("x", 0, 1), n_trials=5)
    assert capture_global_state() == expected


def test_swarm_search_preserves_global_state():
    expected = capture_global_state()
    search = SwarmSearch("tpe")
    search.set_search_properties("loss", "min", {"x": tune.uniform(0, 1)})
    for trial_id in "abcde":
        search.on_trial_complete(trial_id, {"loss": search.suggest(trial_id)["x"]})
    assert capture_global_state() == expected


@pytest.mark.parametrize("level", [logging.NOTSET, logging.DEBUG, logging.ERROR])
def test_baseline_preserves_optuna_verbosity(optuna_logger, level):
    optuna_logger.setLevel(level)
    create("tpe", SPACE, budget=5).ask()
    assert optuna_logger.level == level


def test_baseline_suppresses_only_its_study_creation_message(optuna_logger, caplog, monkeypatch):
    optuna_logger.setLevel(logging.INFO)
    monkeypatch.setattr(optuna_logger, "propagate", True)
    create("tpe", SPACE, budget=5)
    assert not caplog.records
    optuna.create_study(study_name="user-study")
    assert "user-study" in caplog.text
