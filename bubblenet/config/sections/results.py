"""The `ensemble` and `report` sections."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt, model_validator

from bubblenet.config.fields import (
    CaseInsensitive,
    Objective,
    Section,
    Text,
    define_setting,
    ensure_list,
)


def _convert_boolean_to_text(value: Any) -> Any:
    """Restore a class name such as `True`, which YAML parses as a boolean."""
    return str(value) if isinstance(value, bool) else value


class Ensemble(Section):
    """The selection, weighting and calibration of the final model's members."""

    members: Annotated[int, Field(ge=1, le=100)] = define_setting(
        5, "Maximum number of best checkpoints to combine. Members with zero weight are dropped"
    )
    fixed: Annotated[list[dict[str, Any]], Field(max_length=100)] = define_setting(
        [],
        "Settings of [fixed members](../guides/ensembles.md#fixed-members), which all train "
        "through the last stage. They replace the search",
    )
    method: Annotated[str, CaseInsensitive] = define_setting(
        "auto", "[Method](../guides/ensembles.md) that combines the members' predictions"
    )
    objective: Objective | Literal["accuracy"] | None = define_setting(
        None,
        "Validation metric for fitting the members' weights and selecting the method. Defaults to "
        "the top-level `objective`",
    )
    max_members: PositiveInt | None = define_setting(
        None, "Maximum number of members in the saved model"
    )
    max_milliseconds: PositiveFloat | None = define_setting(
        None, "Maximum inference time per image, summed over the saved model's members"
    )
    calibrate: bool = define_setting(
        True, "Whether to calibrate the probabilities by temperature scaling"
    )
    sensitivity: Annotated[float, Field(gt=0, le=1)] | None = define_setting(
        None,
        "Validation sensitivity for `ensemble.positive` that the decision threshold must reach",
    )
    positive: Annotated[Text | None, BeforeValidator(_convert_boolean_to_text)] = define_setting(
        None,
        "[Positive class](../guides/statistics.md#positive-class) of a two-class problem, whose "
        "rates are reported. Inferred from the class names by default",
    )

    @model_validator(mode="after")
    def _validate_sensitivity(self) -> Self:
        if self.sensitivity is not None and self.positive is None:
            raise ValueError("sensitivity requires ensemble.positive, the class to detect")
        return self


class Report(Section):
    """The optional contents of report.html."""

    figures: bool = define_setting(
        True, "Whether [the report](../guides/runs.md#report) includes plots"
    )
    scans: bool = define_setting(True, "Whether the report includes example test images")
    grad_cam: Annotated[int, Field(ge=0)] = define_setting(
        100, "Maximum number of test images whose Grad-CAM map is compared with their mask"
    )
    subgroups: Annotated[list[Text], BeforeValidator(ensure_list)] = define_setting(
        [],
        "Table columns to [report subgroup metrics](../guides/statistics.md#metrics) for. "
        "Defaults to common columns such as site and sex",
    )

    @property
    def scoring_settings(self) -> dict[str, Any]:
        """The settings whose change requires the images to be scored again."""
        return self.model_dump(exclude={"figures"})
