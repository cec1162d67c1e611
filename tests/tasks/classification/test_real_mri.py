"""Tests on real scans. Set BUBBLENET_FIGSHARE to a table of the Figshare brain tumour slices."""

import os
from collections import defaultdict
from pathlib import Path

import pytest
from support import read_absolute_rows, read_csv

import bubblenet

FIGSHARE_TABLE = os.environ.get("BUBBLENET_FIGSHARE")
SETTINGS = {
    "stages.sizes": [96],
    "stages.epochs": 1,
    "cluster.ray": False,
    "cluster.cpus": 1,
    "report.figures": False,
    "report.grad_cam": 8,
}

pytestmark = pytest.mark.skipif(FIGSHARE_TABLE is None, reason="BUBBLENET_FIGSHARE is not set")


@pytest.fixture(scope="module")
def figshare_run(tmp_path_factory):
    out = tmp_path_factory.mktemp("figshare")
    return bubblenet.run(data=FIGSHARE_TABLE, out=out, trials=1, settings=SETTINGS, quiet=True)


def test_run_classifies_real_tumours_with_pretrained_network(figshare_run):
    assert figshare_run.summary["test"]["accuracy"] > 0.7  # The majority class scores 0.47.


def test_run_assigns_each_real_patient_to_one_split(figshare_run):
    rows = read_absolute_rows(Path(FIGSHARE_TABLE))
    patient_by_path = {Path(row["path"]).resolve(): row["patient"] for row in rows}
    splits_by_patient = defaultdict(set)
    for row in read_csv(figshare_run.folder / "split.csv"):
        splits_by_patient[patient_by_path[Path(row["path"]).resolve()]].add(row["split"])
    assert {len(splits) for splits in splits_by_patient.values()} == {1}
