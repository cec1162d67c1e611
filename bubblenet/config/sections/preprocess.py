"""The `preprocess` section."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    PositiveFloat,
    ValidationError,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from bubblenet.config.fields import Section, define_setting

# Tuples, because `Preprocess` is used as a dictionary key.
Window = tuple[float, PositiveFloat]  # Centre and width, as in DICOM.
ChannelWindows = Annotated[tuple[Window, ...], Field(min_length=1, max_length=3)]


class Preprocess(Section):
    """The decoding settings, then the steps in the order in which they are applied."""

    version: Literal[1, 2] = define_setting(
        2,
        "Version of [the decoding and cropping algorithms](../guides/preprocessing.md#versions). "
        "Older models use 1",
    )
    intensity_window: Window | ChannelWindows | None = define_setting(
        None,
        "[Intensity window](../guides/preprocessing.md#intensities) as `[centre, width]`, such as "
        "`[40, 80]`, or a list of up to three windows, one per channel",
    )
    crop: bool | Literal["extreme_points"] = define_setting(
        True, "Whether and how to [crop the background](../guides/preprocessing.md#cropping)"
    )
    sharpen: bool = define_setting(False, "Whether to apply a sharpening filter")
    complement: bool = define_setting(False, "Whether to invert the intensities")
    equalise: bool = define_setting(False, "Whether to apply global histogram equalisation")
    clahe: bool = define_setting(
        False, "Whether to apply contrast-limited adaptive histogram equalisation (CLAHE)"
    )
    bilateral: bool = define_setting(
        False, "Whether to apply a bilateral filter, which reduces noise and preserves edges"
    )

    @field_validator("intensity_window", mode="wrap")
    @classmethod
    def _validate_window(cls, value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(
                "expected [centre, width] with width > 0, or a list of up to three such pairs"
            ) from None

    @model_validator(mode="after")
    def _validate_window_version(self) -> Self:
        if self.version == 1 and self.intensity_window is not None:
            raise ValueError("intensity_window requires preprocess.version=2, got version=1")
        return self
