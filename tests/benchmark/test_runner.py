import math

import numpy as np
import pytest

from bubblenet import InputError, RunError
from bubblenet.report.comparison.formatting import describe_regret, list_notes
from bubblenet.search import Choice, Float, Space, create

SPACE = Space(x=Float(0, 1), y=Float(0, 1))


def compute_quadratic(params):
    return 3 + (params["x"] - 0.3) ** 2 + (params["y"] - 0.6) ** 2


class CountingObjective:
    def __init__(self, interrupt_at=None):
        self.call_count = 0
        self.interrupt_at = interrupt_at

    def __call__(self, params):
        self.call_count += 1
        if self.call_count == self.interrupt_at:
            raise KeyboardInterrupt
        return compute_quadratic(params)


def get_column(result, key, searcher=None):
    return [row[key] for row in result.summary["searches"] if searcher in (None, row["searcher"])]


def test_search_matches_ask_tell_loop_with_same_seed_and_options(comparison_runner):
    label = "woa:population=3,synchronous=true"
    searchers = "WOA:synchronous=true, population=3,random"
    result = comparison_runner(
        function=compute_quadratic, searchers=searchers, trials=20, optimum=3
    )
    for seed, regret in enumerate(get_column(result, "regret", label)):
        optimizer = create("woa", SPACE, budget=20, seed=seed, population=3, synchronous=True)
        for _ in range(20):
            candidate = optimizer.ask()
            optimizer.tell(candidate, compute_quadratic(candidate.params))
        assert regret == optimizer.best_loss - 3
        assert get_column(result, "best_params", label)[seed] == optimizer.best.params
    swarms = {row["name"]: row["swarm"] for row in result.summary["searchers"]}
    assert swarms == {
        "random": None,
        label: {"population": 3, "synchronous": True, "guided": False},
    }
    curve = result.summary["curves"][label]["mean"]
    assert curve == sorted(curve, reverse=True)
    assert curve[-1] == pytest.approx(np.mean(get_column(result, "regret", label)))


def test_verdict_names_significantly_better_searcher(comparison_runner):
    result = comparison_runner(
        function=compute_quadratic, searchers="random,auto", seeds=7, trials=16
    )
    assert "auto is significantly better than random" in result.verdict


def test_comparison_accepts_searcher_import_path_with_options(comparison_runner):
    label = "bubblenet.search.swarms.woa:WOA:population=3"
    result = comparison_runner(function=compute_quadratic, searchers=f"{label},woa:population=3")
    assert len(get_column(result, "best_loss", label)) == 2
    assert get_column(result, "best_loss", label) == get_column(
        result, "best_loss", "woa:population=3"
    )


@pytest.mark.parametrize("optimum", [None, 10.0])
def test_regret_uses_best_observed_loss_without_valid_optimum(comparison_runner, optimum):
    result = comparison_runner(function=compute_quadratic, optimum=optimum)
    assert min(get_column(result, "regret")) == 0
    assert f"minus {min(get_column(result, 'best_loss')):.6g}" in describe_regret(result.summary)
    assert ("below the stated optimum" in " ".join(list_notes(result.summary))) == bool(optimum)


def test_comparison_resumes_and_extends_without_repeating_searches(comparison_runner, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        comparison_runner(function=CountingObjective(interrupt_at=15))
    extended_options = {"searchers": ["random", "woa", "gwo"], "seeds": 3}
    function = CountingObjective()
    resumed = comparison_runner(function=function, **extended_options)
    assert function.call_count == 6 * (9 - 2)
    fresh = comparison_runner(
        function=CountingObjective(), out=tmp_path / "fresh", **extended_options
    )
    assert get_column(resumed, "best_loss") == get_column(fresh, "best_loss")

    function = CountingObjective()
    subset = comparison_runner(function=function)
    assert function.call_count == 0
    assert "not part of this comparison: 5." in list_notes(subset.summary)[-1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"trials": 7}, "trials was 6 and is now 7"),
        ({"simulated_workers": 2}, "simulated_workers was 1 and is now 2"),
        (
            {"function": CountingObjective()},
            "the function was .*compute_quadratic' and is now .*CountingObjective",
        ),
        ({"space": Space(x=Float(0, 2), y=Float(0, 1))}, "parameter x was"),
        ({"space": Space(x=Float(0, 1))}, "the parameters was"),
    ],
)
def test_resume_rejects_changed_setup_without_modifying_files(comparison_runner, change, message):
    directory = comparison_runner(function=compute_quadratic).folder
    original_files = {path: path.read_bytes() for path in directory.rglob("*.json")}
    with pytest.raises(InputError, match=message):
        comparison_runner(**{"function": compute_quadratic, **change})
    assert {path: path.read_bytes() for path in directory.rglob("*.json")} == original_files


def test_resume_rejects_edited_function(comparison_runner):
    comparison_runner(function=lambda params: 1.0)
    with pytest.raises(InputError, match="the function's code"):
        comparison_runner(function=lambda params: 2.0)


def test_failed_trials_consume_budget_and_failed_search_ranks_last(comparison_runner):
    def compute_unstable_loss(params, seed):
        if seed == 0:
            raise ArithmeticError("diverged")
        return math.nan if params["x"] > 0.8 else params["x"]

    result = comparison_runner(function=compute_unstable_loss, optimum=0)
    assert get_column(result, "trials") == [6] * 4
    assert get_column(result, "best_loss")[:2] == [None, None]
    regrets = get_column(result, "regret")
    assert 0.8 >= regrets[0] == regrets[1] > max(regrets[2:])
    notes_text = " ".join(list_notes(result.summary))
    assert "ArithmeticError: diverged" in notes_text
    assert "random (1 of 2)" in notes_text


@pytest.mark.parametrize(
    ("function", "cause"),
    [(lambda params: params["z"], "KeyError: 'z'"), (lambda params: (1, 2), "one number")],
)
def test_comparison_aborts_without_output_if_function_always_fails(
    comparison_runner, tmp_path, function, cause
):
    with pytest.raises(RunError, match=f"first 3 searches.*{cause}"):
        comparison_runner(function=function, seeds=11)
    assert not (tmp_path / "out").exists()


def test_searchers_tie_on_space_smaller_than_budget(comparison_runner):
    space = Space(kind=Choice([min, max, sum]))
    result = comparison_runner(function=lambda params: params["kind"]([1, 2]), space=space)
    assert result.verdict.startswith("All searchers tied")
    assert result.summary["curve_points"] == [1, 2, 3]
    assert get_column(result, "best_params")[0] == {"kind": "<built-in function min>"}
