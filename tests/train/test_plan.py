from itertools import pairwise

import pytest

from bubblenet.config.validation import validate_config
from bubblenet.train.plan import plan_stages

PAPER_LR_SETTINGS = {"train.lr": 1e-3, "train.lr_rule": "paper"}


@pytest.fixture(scope="module")
def paper_plans():
    settings = {"stages.sizes": [100, 128, 244, 256, 299, 320], "train.batch_size": 64}
    return plan_stages(validate_config(PAPER_LR_SETTINGS | settings))


def test_plan_stages_follows_paper_learning_rate_rule(paper_plans):
    expected = [1e-3, 1.064443e-3, 1.261823e-3, 1.430169e-3, 1.724852e-3, 1e-3]
    assert [plan.lr for plan in paper_plans] == pytest.approx(expected, rel=1e-4)


def test_plan_stages_reduces_batch_size_for_larger_images(paper_plans):
    assert [plan.batch_size for plan in paper_plans] == [64, 50, 26, 25, 24, 24]


def test_plan_stages_increases_trainable_fraction(paper_plans):
    for earlier, later in pairwise(paper_plans):
        assert earlier.trainable_fraction < later.trainable_fraction


def test_plan_stages_clamps_paper_learning_rate():
    plans = plan_stages(validate_config(PAPER_LR_SETTINGS | {"stages.sizes": [16, 299]}))
    assert plans[1].lr == pytest.approx(1e-2)


@pytest.mark.parametrize(
    ("settings", "crop_size"),
    [({}, 72), ({"augment.window": 1}, 100), ({"model.backbone": "support:tiny"}, 100)],
)
def test_plan_stages_crops_only_timm_backbones_by_default(settings, crop_size):
    (plan,) = plan_stages(validate_config(settings | {"stages.sizes": [100]}))
    assert plan.crop_size == crop_size


def test_plan_stages_does_not_freeze_random_weights_by_default():
    plans = plan_stages(validate_config({"model.pretrained": False}))
    assert {plan.trainable_fraction for plan in plans} == {1}
