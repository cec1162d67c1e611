import pytest

import bubblenet
from bubblenet import InputError
from bubblenet.data.dataset import SealedTestSet


def test_image_search_matches_run_without_opening_test_set(
    comparison_runner, phantom_table, tmp_path, monkeypatch
):
    settings = {
        "model.backbone": "support:tiny",
        "stages.sizes": [16, 24],
        "stages.epochs": 1,
        "cluster.cpus": 1,
        "trials": 3,
    }
    monkeypatch.setattr(
        SealedTestSet, "open", lambda *args: pytest.fail("The test set was opened.")
    )
    options = {"data": phantom_table, "settings": settings, "trials": None}
    result = comparison_runner(**options)
    run = bubblenet.run(
        out=tmp_path / "run",
        data=phantom_table,
        searcher="random",
        seed=1,
        settings={**settings, "cluster.ray": False, "open_test": False},
        quiet=True,
    )
    searches = {(row["searcher"], row["seed"]): row for row in result.summary["searches"]}
    assert searches["random", 1]["best_loss"] == run.summary["search"]["stages"][-1]["best_loss"]
    assert searches["random", 0]["best_loss"] != searches["random", 1]["best_loss"]
    assert (result.folder / "split.csv").read_bytes() == (run.folder / "split.csv").read_bytes()

    assert comparison_runner(**options).summary == result.summary
    with pytest.raises(InputError, match=r"train\.label_smoothing was 0\.0 and is now 0\.1"):
        comparison_runner(**{**options, "settings": {**settings, "train.label_smoothing": 0.1}})


def test_image_comparison_pins_epochs_and_cpus_under_time_limit(
    comparison_runner, phantom_table, monkeypatch
):
    settings = {"model.backbone": "support:tiny", "stages.sizes": [16], "cluster.cpus": 1}
    options = {"data": phantom_table, "settings": settings, "minutes": 5, "trials": 1, "seeds": 1}
    monkeypatch.setattr(
        "bubblenet.tasks.classification.fine_tuning_preparation.measure_cpu_throughput",
        lambda *args: 1.0,
    )
    first_result = comparison_runner(**options)
    monkeypatch.setattr(
        "bubblenet.tasks.classification.fine_tuning_preparation.measure_cpu_throughput",
        lambda *args: 1e15,
    )
    assert comparison_runner(**options).summary == first_result.summary
    monkeypatch.setattr("bubblenet.hardware.count_usable_cpus", lambda: 2)
    with pytest.raises(InputError, match=r"cluster\.cpus was 1 and is now 2"):
        comparison_runner(**{**options, "seeds": 2, "settings": {**settings, "cluster.cpus": 2}})
