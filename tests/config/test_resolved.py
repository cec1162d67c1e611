"""`ResolvedConfig`, which separates explicit settings from fitted defaults."""

import pytest

from bubblenet import InputError
from bubblenet.config.resolved import load_config
from bubblenet.config.schema import DEFAULT_MINUTES


@pytest.fixture(scope="module")
def resolved():
    return load_config({"stages": {"epochs": 2}}, {"seed": 0})


def test_is_set_includes_explicit_value_that_equals_default(resolved):
    assert resolved.is_set("stages.epochs")
    assert resolved.is_set("seed")
    assert not resolved.is_set("stages.sizes")


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [({}, False), ({"minutes": None}, False), ({"minutes": 30}, True), ({"trials": 3}, True)],
)
def test_has_explicit_budget_requires_minutes_or_trials(overrides, expected):
    assert load_config(None, overrides).has_explicit_budget is expected


def test_load_config_applies_default_time_limit(resolved):
    assert resolved.config.minutes == DEFAULT_MINUTES


def test_with_defaults_changes_only_unset_keys(resolved):
    fitted = resolved.with_defaults({"stages.epochs": 9, "stages.sizes": [32, 48]})
    assert fitted.config.stages.epochs == 2
    assert fitted.config.stages.sizes == [32, 48]
    assert not fitted.is_set("stages.sizes")


def test_with_defaults_merges_earlier_defaults(resolved):
    first = resolved.with_defaults({"stages.sizes": [32], "augment.flip": False})
    second = first.with_defaults({"stages.sizes": [48]})
    assert second.config.stages.sizes == [48]
    assert second.config.augment.flip is False


def test_with_defaults_returns_same_instance_for_unchanged_defaults(resolved):
    fitted = resolved.with_defaults({"stages.sizes": [32]})
    assert fitted.with_defaults({"stages.sizes": [32]}) is fitted


def test_with_overrides_takes_precedence_and_keeps_other_defaults(resolved):
    fitted = resolved.with_defaults({"stages.sizes": [32], "augment.flip": False})
    overridden = fitted.with_overrides({"stages.sizes": [48]})
    assert overridden.config.stages.sizes == [48]
    assert overridden.is_set("stages.sizes")
    assert overridden.config.augment.flip is False


def test_with_overrides_does_not_modify_original(resolved):
    resolved.with_overrides({"stages.epochs": 5})
    assert resolved.settings["stages.epochs"] == resolved.config.stages.epochs == 2


def test_with_overrides_rejects_invalid_value(resolved):
    with pytest.raises(InputError, match="trials cannot be 0"):
        resolved.with_overrides({"trials": 0})
