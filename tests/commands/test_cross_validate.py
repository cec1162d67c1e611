import pytest
from support import read_absolute_rows, read_csv, run_quick_search


@pytest.mark.parametrize("retrain", [False, True])
def test_cross_validation_scores_every_image_once(phantom_table, tmp_path, retrain):
    run_quick_search(tmp_path, phantom_table, trials=2, folds=2, retrain=retrain)
    # split.folds is equivalent to the folds argument, and a resumed run keeps its trial budget.
    result = run_quick_search(
        tmp_path, phantom_table, {"split.folds": 2}, trials=None, retrain=retrain
    )
    predictions = [
        row for path in tmp_path.glob("*/test_predictions.csv") for row in read_csv(path)
    ]
    labels = {row["path"]: row["label"] for row in read_absolute_rows(phantom_table)}
    assert sorted(row["path"] for row in predictions) == sorted(labels)
    correct_count = sum(labels[row["path"]] == row["label"] for row in predictions)
    assert result.summary["test"]["accuracy"] == pytest.approx(correct_count / len(labels))
    assert result.summary["test"]["groups"] == 18
    assert result.summary["test_opened"] == 1
    second_fold_trials = {row["trial"] for row in read_csv(tmp_path / "fold-2/trials.csv")}
    assert len(second_fold_trials) == (1 if retrain else 2)
    assert ("not nested" in (tmp_path / "report.html").read_text(encoding="utf-8")) == retrain
