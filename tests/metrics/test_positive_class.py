import numpy as np
import pytest
from sklearn import metrics

from bubblenet.metrics.assessment import assess_predictions, compute_headline_metrics
from bubblenet.metrics.labelled_predictions import LabelledPredictions
from bubblenet.metrics.paired import compute_paired_differences
from bubblenet.metrics.patient_statistics import RATE_METRICS
from bubblenet.metrics.positive_class import infer_positive_class, resolve_positive_class

POSITIVE_AND_NEGATIVE = """
cancer/normal malignant/benign glioma/healthy patient/control positive/negative yes/no 1/0 1.0/0.0
true/false tumor/no_tumor glioma/notumor Tumour/NoTumour covid/non-covid demented/NonDemented
parasitized/uninfected infected/uninfected abnormal/normal not_normal/normal unhealthy/healthy
benign/normal benign/no_tumor nodule/normal nodule/no_nodule effusion/No_Finding HER2+/HER2-
tumor_yes/tumor_no with_lesion/without_lesion class1/class0 1/-1 0_cancer/1_normal AD/CN HGG/LGG
malignant_tumor/benign_tumor cancer/cancer-free normal_pressure_hydrocephalus/control maligne/bénin
fractured/not_fractured cancer/other pos/neg grade2/grade0 stroke/none melanoma/nonmelanoma
"""


@pytest.mark.parametrize("pair", POSITIVE_AND_NEGATIVE.split())
def test_infer_positive_class_ignores_order_case_and_separators(pair):
    for text in (pair, pair.upper(), pair.title(), pair.replace("_", " ")):
        names = text.split("/")
        assert infer_positive_class(names) == infer_positive_class(names[::-1]) == names[0]


@pytest.mark.parametrize("pair", ["a/b", "left/right", "nodule/mass", "1/2", "normal/healthy"])
def test_resolve_positive_class_falls_back_to_second_class(pair):
    names = pair.split("/")
    assert infer_positive_class(names) is None
    assert resolve_positive_class(names) == names[1]


def test_resolve_positive_class_prefers_configured_class():
    assert resolve_positive_class(["cancer", "normal"], "NORMAL") == "normal"


def test_resolve_positive_class_returns_none_for_three_classes():
    assert resolve_positive_class(["cancer", "cyst", "normal"]) is None


@pytest.mark.parametrize("positive_index", [0, 1])
def test_assess_predictions_reports_positive_class_rates_at_every_level(positive_index):
    rng = np.random.default_rng(positive_index)
    groups = np.arange(120) // 3
    labels = (groups % 4 == 0).astype(int)
    sites = {"site": np.where(groups < 20, "A", "B")}
    predictions = LabelledPredictions(
        labels, groups, rng.dirichlet([1, 1], 120), np.full(120, 0.5), sites, positive_index
    )
    report = assess_predictions(predictions, has_patient_ids=True)
    site = report["by_subgroup"]["site"]["A"]
    for level in (report, report["by_patient"], site, site["by_patient"]):
        for key in (*RATE_METRICS, *(f"{name}_ci" for name in RATE_METRICS)):
            assert level[key] == pytest.approx(level["by_class"][positive_index][key]), key
    expected = metrics.f1_score(labels, predictions.predicted_labels, pos_label=positive_index)
    assert report["f1"] == compute_headline_metrics(predictions)["f1"] == pytest.approx(expected)
    perfect = predictions.with_probabilities(np.eye(2)[labels])
    assert compute_paired_differences(predictions, perfect)["f1"]["difference"] == pytest.approx(
        expected - 1
    )
