import shutil

import pytest
from support import invoke_cli, read_csv, run_quick_search

import bubblenet


@pytest.fixture(scope="module")
def ablation(phantom_table, tmp_path_factory):
    root = tmp_path_factory.mktemp("ablation")
    settings = {"model.squeeze_excite": True, "train.balance": "weights"}
    run = run_quick_search(root / "run", phantom_table, settings, trials=1)
    return bubblenet.ablate(run.folder, out=root / "out", quiet=True)


def test_ablate_rejects_unused_component(completed_run, tmp_path):
    run_directory = shutil.copytree(completed_run.folder, tmp_path / "run")
    result = invoke_cli(
        "ablate", run_directory, "--out", tmp_path / "out", "--without", "balancing"
    )
    assert "did not use" in result.stderr


def test_ablate_defaults_to_all_used_components(ablation):
    components = list(ablation.summary["test"]["without"])
    assert components == ["attention", "balancing", "progressive", "ensemble"]


def test_ablate_disables_class_balancing(ablation):
    assert "balance: none" in (ablation.folder / "without-balancing/config.yaml").read_text()


def test_ablate_disables_progressive_resizing(ablation):
    rows = read_csv(ablation.folder / "without-progressive/trials.csv")
    assert {row["size"] for row in rows} == {"32"}


def test_ablate_disables_attention(ablation):
    members = bubblenet.load(ablation.folder / "without-attention").metadata.members
    assert not any(member.model.squeeze_excite for member in members)


def test_ablation_table_subtracts_full_model_from_each_variant(ablation):
    scores = ablation.summary["test"]
    differences = {
        row["Without"]: float(row["Minus the whole run"])
        for row in read_csv(ablation.folder / "tables/ablation.csv")
        if row["Measure"] == "Log loss"
    }
    expected_differences = {
        component: variant["scores"]["log_loss"] - scores["log_loss"]
        for component, variant in scores["without"].items()
    }
    assert differences == pytest.approx(expected_differences)
