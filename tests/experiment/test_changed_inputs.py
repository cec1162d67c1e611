"""A rerun must not return scores that were computed from inputs that have since changed."""

import pytest
import torch
from safetensors.torch import save_model
from support import read_csv, run_quick_search, tiny, write_csv

import bubblenet

ONE_STAGE_SETTINGS = {"stages.sizes": [16], "stages.epochs": 1}


def test_run_rescores_after_sites_or_patients_are_corrected(completed_run, tmp_path):
    rows = [
        {"path": row["path"], "label": row["label"], "patient": row["group"], "split": row["split"]}
        | {"site": "north" if index % 2 else "south"}
        for index, row in enumerate(read_csv(completed_run.folder / "split.csv"))
    ]

    def rerun_search():
        table = write_csv(tmp_path / "labels.csv", rows)
        return run_quick_search(tmp_path / "run", table, ONE_STAGE_SETTINGS, trials=1).summary

    initial_summary = rerun_search()
    for row in rows:
        row["patient"] = "renamed-" + row["patient"][::-1]
    assert rerun_search() == initial_summary
    for row in rows:
        row["site"] = row["site"].replace("north", "east")
    summary = rerun_search()
    assert "east" in str(summary["test"]) and "north" not in str(summary["test"])
    for row in rows:
        row["patient"] = "merged" if row["split"] == "test" else row["patient"]
    summary = rerun_search()
    assert summary["data"]["test"]["groups"] == 1
    assert summary["test_opened"] == 3


def test_run_rejects_extension_after_its_weights_file_is_replaced(phantom_table, tmp_path):
    weights = tmp_path / "weights.safetensors"
    settings = ONE_STAGE_SETTINGS | {"model.weights": weights}
    torch.manual_seed(0)
    save_model(tiny(), weights)
    run_quick_search(tmp_path / "run", phantom_table, settings, trials=1)
    save_model(tiny(), weights)
    with pytest.raises(bubblenet.InputError, match=r"model\.weights"):
        run_quick_search(tmp_path / "run", phantom_table, settings, trials=2)
