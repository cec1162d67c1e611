import math
import signal

import pytest
from manual import ROOT, list_examples
from ray import tune
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search import Searcher

from bubblenet.errors import InputError
from bubblenet.search.tune import SwarmSearch

UNIT_INTERVAL = {"x": tune.uniform(0, 1)}


@pytest.fixture
def storage_path(local_ray, tmp_path, monkeypatch):
    monkeypatch.setenv("TUNE_DISABLE_AUTO_CALLBACK_LOGGERS", "1")
    return tmp_path


def create_search(param_space, searcher="random", mode="min", num_samples=50, **options):
    search = SwarmSearch(searcher, seed=0, **options)
    search.set_search_properties("score", mode, param_space, num_samples=num_samples)
    return search


def create_tuner(trainable, storage_path, param_space, search, callbacks=None, **tune_options):
    tune_options.setdefault("mode", "min")
    return tune.Tuner(
        trainable,
        param_space=param_space,
        tune_config=tune.TuneConfig(
            search_alg=search, metric="score", reuse_actors=True, **tune_options
        ),
        run_config=tune.RunConfig(
            name="run", storage_path=str(storage_path), verbose=0, callbacks=callbacks
        ),
    )


def suggest_all_configs(search):
    trial_ids = map(str, range(1000))
    return list(iter(lambda: search.suggest(next(trial_ids)), Searcher.FINISHED))


def list_reported_losses(search):
    return list(search.optimizer._losses_by_key.values())


@pytest.mark.parametrize(
    "domain",
    [
        tune.randint(-2, 3),
        tune.lograndint(1, 6),
        tune.qrandint(1, 5),
        tune.qrandint(-7, 10, 5),
        tune.qlograndint(3, 17, 4),
        tune.quniform(-0.2, 0.3, 0.1),
        tune.qloguniform(0.25, 1.5, 0.25),
        tune.choice([64, 16, 32]),
    ],
)
def test_swarm_search_suggests_same_values_as_tune_domain(domain):
    expected = sorted(set(domain.sample(size=2000, random_state=0)))
    configs = suggest_all_configs(create_search({"value": domain}))
    values = sorted(config["value"] for config in configs)
    assert values == pytest.approx(expected)
    assert type(values[0]) is type(domain.sample())


def test_swarm_search_uses_log_scale_for_loguniform():
    search = create_search({"rate": tune.loguniform(1e-6, 1)}, "sobol")
    assert sum(search.suggest(str(index))["rate"] < 1e-3 for index in range(16)) == 8


def test_swarm_search_treats_domain_inside_choice_as_conditional():
    sgd = {"name": "sgd", "nesterov": tune.choice([True, False])}
    point = {"optimizer": {"name": "sgd", "nesterov": False}}
    space = {"optimizer": tune.choice([{"name": "adam"}, sgd])}
    configs = suggest_all_configs(create_search(space, points_to_evaluate=[point]))
    assert len(configs) == 3
    assert configs[0] == point
    assert {"optimizer": {"name": "adam"}} in configs


@pytest.mark.parametrize(
    ("domain", "message"),
    [
        (tune.randn(), "randn"),
        (tune.qrandn(0, 1, 0.1), "qrandn"),
        (tune.grid_search([1, 2]), "grid_search"),
        (tune.sample_from(lambda _: 1), "sample_from"),
        (tune.randint(3, 3), "low <= high"),
    ],
)
def test_swarm_search_rejects_unsupported_domain(domain, message):
    with pytest.raises(InputError, match=f"'model/noise'.*{message}"):
        create_search({"model": {"noise": domain}})


@pytest.mark.parametrize(
    ("point", "message"),
    [
        ({"model": {"dept": 2}}, "Did you mean 'depth'"),
        ({"model/depth": 9}, "'model/depth' cannot be 9"),
        ({"kind": "c"}, "not one of the choices for 'kind'"),
        ({"epochs": 4}, "4 does not match the param_space entry 'epochs'"),
    ],
)
def test_swarm_search_rejects_invalid_starting_point(point, message):
    space = {"model": {"depth": tune.randint(1, 5)}, "kind": tune.choice("ab"), "epochs": 3}
    with pytest.raises(InputError, match=message):
        create_search(space, points_to_evaluate=[point])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"searcher": "dcwao"}, "Did you mean 'dcwoa'"),
        ({"mode": "maximise"}, "mode must be 'min' or 'max', got 'maximise'"),
        ({"metric": ["loss", "accuracy"]}, "metric must be the name of one"),
    ],
)
def test_swarm_search_rejects_invalid_argument(options, message):
    with pytest.raises(InputError, match=message):
        SwarmSearch(**options)


def test_swarm_search_requires_mode():
    with pytest.raises(InputError, match="metric and a mode"):
        create_search(UNIT_INTERVAL, mode=None)


def test_swarm_search_requires_metric():
    search = SwarmSearch(mode="min")
    search.set_search_properties(None, None, UNIT_INTERVAL)
    with pytest.raises(InputError, match="no metric to optimize"):
        search.on_trial_result("0", {"score": 1})


def test_swarm_search_requires_param_space():
    with pytest.raises(InputError, match="param_space"):
        SwarmSearch().suggest("0")


def test_swarm_search_rejects_changed_param_space():
    search = create_search(UNIT_INTERVAL)
    with pytest.raises(InputError, match="another param_space"):
        search.set_search_properties("score", "min", {"y": tune.uniform(0, 1)})


@pytest.mark.parametrize(
    ("num_samples", "budget", "expected"), [(40, None, 40), (40, 25, 25), (2**63 - 1, None, 100)]
)
def test_swarm_search_budget_defaults_to_num_samples(num_samples, budget, expected):
    search = create_search(UNIT_INTERVAL, num_samples=num_samples, budget=budget)
    assert search.optimizer.budget == expected


def test_swarm_search_extrapolates_only_stopped_trials():
    search = create_search(UNIT_INTERVAL)
    trials = [("full", [5, 3, 1], False), ("stopped", [6, 4], True), ("short", [6, 4], False)]
    for trial_id, scores, is_stopped in trials:
        search.suggest(trial_id)
        results = [
            {"score": score, "training_iteration": step}
            for step, score in enumerate(scores, start=1)
        ]
        for result in results[:-1] if is_stopped else results:
            search.on_trial_result(trial_id, result)
        search.on_trial_complete(trial_id, results[-1])
    assert list_reported_losses(search) == [1, 2, 4]


def test_tuner_maximizes_nested_space_despite_errors_and_nan(storage_path):
    def evaluate_config(config):
        assert config["epochs"] == 3
        assert config["directory"] == storage_path
        assert config["sizes"][0] == 8
        assert config["model"]["round"] in (math.floor, math.ceil)
        if config["sizes"][1] == 0:
            raise MemoryError
        return {"score": math.nan if config["sizes"][1] == 1 else config["model"]["x"]}

    space = {
        "model": {"x": tune.uniform(0, 1), "round": tune.choice([math.floor, math.ceil])},
        "sizes": [8, tune.randint(0, 1000)],
        "epochs": 3,
        "directory": storage_path,
    }
    points = [{"model": {"x": 0.25}, "sizes": [8, 5]}, {"sizes": [8, 1]}, {"sizes": [8, 0]}]
    search = SwarmSearch(seed=0, points_to_evaluate=points)
    tuner = create_tuner(evaluate_config, storage_path, space, search, mode="max", num_samples=12)
    results = tuner.fit()
    assert len(results) == search.optimizer.budget == 12
    assert list_reported_losses(search)[:3] == [-0.25, math.inf, math.inf]
    assert search.optimizer.best_loss == -results.get_best_result().metrics["score"]


def test_documented_tune_example_runs_without_errors(storage_path, monkeypatch):
    monkeypatch.setattr("ray.train.constants.DEFAULT_STORAGE_PATH", str(storage_path))
    examples = list_examples(ROOT / "docs/guides/searchers.md", "python")
    (source,) = (text for _, text in examples if "tune.Tuner" in text)
    namespace = {}
    exec(source, namespace)
    assert len(namespace["results"]) == 20
    assert not namespace["results"].errors


def test_swarm_search_extrapolates_trials_stopped_by_asha(storage_path):
    def report_scores(config):
        for step in range(1, 5):
            tune.report({"score": config["x"] + 10 * step})

    search = SwarmSearch("dcwoa", seed=0)
    scheduler = ASHAScheduler(max_t=4, reduction_factor=2)
    options = {"scheduler": scheduler, "num_samples": 12, "max_concurrent_trials": 1}
    results = create_tuner(report_scores, storage_path, UNIT_INTERVAL, search, **options).fit()
    assert {1, 4} <= {result.metrics["training_iteration"] for result in results}
    expected_losses = [result.config["x"] + 40 for result in results]
    assert list_reported_losses(search) == pytest.approx(expected_losses)


def test_tuner_stops_when_space_is_exhausted(storage_path):
    search = SwarmSearch("adscfgwo")
    space = {"n": tune.randint(0, 3)}
    results = create_tuner(
        lambda config: {"score": config["n"]}, storage_path, space, search, num_samples=10
    ).fit()
    assert sorted(result.config["n"] for result in results) == [0, 1, 2]


def test_swarm_search_rejects_sample_from_placeholder(storage_path):
    space = {"derived": tune.sample_from(lambda _: 1)}
    with pytest.raises(InputError, match=r"'derived'.*sample_from"):
        create_tuner(lambda _: {"score": 0}, storage_path, space, SwarmSearch()).fit()


def test_restored_tuner_continues_same_search(storage_path):
    marker_path = storage_path / "interrupted"

    class InterruptCallback(tune.Callback):
        def on_step_begin(self, iteration, trials, **info):
            if sum(trial.is_finished() for trial in trials) == 6 and not marker_path.exists():
                marker_path.touch()
                signal.raise_signal(signal.SIGUSR1)  # Tune saves its state and returns.

    def evaluate_config(config):
        return {"score": config["x"]}

    search = SwarmSearch("woa", seed=0, population=4)
    options = {"num_samples": 12, "max_concurrent_trials": 1, "callbacks": [InterruptCallback()]}
    tuner = create_tuner(evaluate_config, storage_path, UNIT_INTERVAL, search, **options)
    assert len(tuner.fit()) < 12
    results = tune.Tuner.restore(str(storage_path / "run"), evaluate_config).fit()

    uninterrupted_search = create_search(UNIT_INTERVAL, "woa", num_samples=12, population=4)
    expected = []
    for trial_id in map(str, range(12)):
        expected.append(uninterrupted_search.suggest(trial_id)["x"])
        uninterrupted_search.on_trial_complete(trial_id, {"score": expected[-1]})
    assert sorted(result.config["x"] for result in results) == sorted(expected)
