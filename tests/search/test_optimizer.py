import subprocess
import sys

import pytest

from bubblenet.errors import InputError
from bubblenet.search import Choice, Float, Int, Space, create

SPACE = Space(x=Float(0, 1))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"budget": 0}, "budget must be .* >= 1, got 0"),
        ({"budget": "ten"}, "budget must be .* got 'ten'"),
        ({"seed": -1}, "seed must be an integer >= 0, got -1"),
        ({"space": {"x": Float(0, 1)}}, "space must be a Space"),
        ({"starts": {"x": 0.5}}, "starting point"),
        ({"starts": [{"x": 2}]}, "'x' cannot be 2"),
    ],
)
def test_create_rejects_invalid_argument(arguments, message):
    with pytest.raises(InputError, match=message):
        create("random", **{"space": SPACE, "budget": 5} | arguments)


def test_tell_rejects_invalid_result_without_changing_state():
    optimizer = create("dcwoa", SPACE, budget=5, seed=0)
    other_optimizer = create("dcwoa", SPACE, budget=5, seed=1)
    candidate = optimizer.ask()
    with pytest.raises(InputError, match="must be issued by this optimizer"):
        optimizer.tell(other_optimizer.ask(), 0)
    with pytest.raises(InputError, match="one number"):
        optimizer.tell(candidate, [1, 2])
    with pytest.raises(InputError, match="stage must be >= 0, got -1"):
        optimizer.tell(candidate, 0, stage=-1)
    optimizer.tell(candidate, 3)
    with pytest.raises(InputError, match="already has a result"):
        optimizer.tell(candidate, 0)
    assert optimizer.best_loss == 3


def test_ask_skips_duplicate_start():
    optimizer = create("random", SPACE, budget=5, seed=0, starts=[{"x": 0.25}] * 2)
    assert optimizer.ask().params["x"] == 0.25
    assert optimizer.ask().params["x"] != 0.25


def test_ask_enumerates_low_probability_configurations():
    optimizer = create("random", Space(n=Int(1, 150, log=True)), budget=150, seed=0)
    assert sorted(optimizer.ask().params["n"] for _ in range(150)) == list(range(1, 151))


def test_ask_samples_rarely_active_continuous_parameter():
    space = Space(kind=Choice(range(300)), x=Float(0, 1, when={"kind": [0]}))
    starts = [{"kind": kind} for kind in range(300)]
    optimizer = create("random", space, budget=5, seed=0, starts=starts)
    candidates = [optimizer.ask() for _ in range(304)]
    assert len({candidate.params["x"] for candidate in candidates[300:]}) == 4


def test_sobol_stratifies_every_dimension():
    optimizer = create("sobol", Space(x=Float(0, 16), y=Float(0, 16)), budget=16, seed=0)
    configurations = [optimizer.ask().params for _ in range(16)]
    for name in "xy":
        assert {int(params[name]) for params in configurations} == set(range(16))


@pytest.mark.parametrize("name", ["random", "sobol"])
def test_replayed_searcher_continues_same_sequence(name):
    original = create(name, SPACE, budget=50, seed=0)
    replayed = create(name, SPACE, budget=50, seed=0)
    for _ in range(30):
        replayed.adopt(original.ask().params)
    assert replayed.ask() == original.ask()


def test_swarm_does_not_import_torch_ray_or_optuna():
    script = (
        "import sys; from bubblenet.search import Space, create;"
        "create('dcwoa', Space(), budget=1).ask();"
        "print({'torch', 'ray', 'optuna'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
