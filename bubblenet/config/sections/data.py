"""The `data` and `split` sections."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, PositiveInt, model_validator

from bubblenet.config.fields import (
    CaseInsensitive,
    Section,
    Seed,
    Text,
    define_setting,
    ensure_list,
)


class Data(Section):
    """The location of the images, and how their labels and patient IDs are read."""

    path: Path | None = define_setting(
        None, "[Directory or table](../guides/data.md) of the images. `--data` sets it"
    )
    phantoms: Annotated[int, Field(ge=9, le=10_000)] | None = define_setting(
        None, "Number of synthetic patients to generate if `data.path` is not set"
    )
    cache: Path | None = define_setting(
        None,
        "Directory of [the cache](../guides/runs.md#cache). Defaults to `BUBBLENET_CACHE`, or to "
        "the user's cache directory",
    )
    patient_pattern: str | None = define_setting(
        None, "Regular expression that extracts [the patient ID](../guides/data.md) from a path"
    )
    literal_values: Annotated[list[Text], BeforeValidator(ensure_list)] = define_setting(
        [],
        "Table values such as `NA` to read as labels or IDs, not as "
        "[missing values](../guides/data.md#tables)",
    )
    same_patient_ids: bool | None = define_setting(
        None,
        "For `evaluate`: whether a patient ID in the cohort's table identifies the same person as "
        "in the training data. Defaults to true, unless the cohort is numbered from 0 or 1",
    )
    mask_labels: Annotated[Literal["auto", "brats", "decathlon"], CaseInsensitive] = define_setting(
        "auto", "Label convention of the [segmentation masks](../guides/volumes.md#mask-labels)"
    )
    slices_of: Annotated[Literal["flair", "t1", "t1ce", "t2"], CaseInsensitive] | None = (
        define_setting(
            None,
            "Read BraTS cases as "
            "[slices of this modality](../guides/volumes.md#slice-classification), "
            "with labels derived from the masks",
        )
    )
    slice_step: PositiveInt = define_setting(1, "Keep every n-th slice of each volume")


class Split(Section):
    """The division of the data into training, validation and test sets."""

    val: Annotated[float, Field(gt=0, lt=1)] = define_setting(
        0.15, "Fraction of the patients in the validation set"
    )
    test: Annotated[float, Field(gt=0, lt=1)] = define_setting(
        0.15, "Fraction of the patients in the test set"
    )
    seed: Seed = define_setting(0, "Random seed of the split")
    by: Annotated[Literal["patient", "slice"], CaseInsensitive] = define_setting(
        "patient",
        "Unit that is assigned to a split. `slice` "
        "[leaks patients into the test set](../guides/audit.md#other-splits), and the results "
        "are marked as leaky",
    )
    folds: Annotated[int, Field(ge=2, le=100)] | None = define_setting(
        None,
        "Number of [cross-validation](../guides/statistics.md#cross-validation) folds. `--folds` "
        "sets it",
    )
    fold: PositiveInt | None = define_setting(
        None, "Run only this cross-validation fold, numbered from 1"
    )
    hold_out: Annotated[list[Text], BeforeValidator(ensure_list)] = define_setting(
        [],
        "Values of `split.hold_out_column` whose images form "
        "[the test set](../guides/audit.md#other-splits)",
    )
    hold_out_column: Text = define_setting(
        "site", "Table column that contains the values of `split.hold_out`"
    )

    @property
    def is_cross_validation(self) -> bool:
        return self.folds is not None and self.fold is None

    @model_validator(mode="after")
    def _validate_fractions(self) -> Self:
        test_fraction = 1 / self.folds if self.folds else self.test
        if self.val + test_fraction >= 1:
            test_term = "1 / folds" if self.folds else "test"
            raise ValueError(
                f"val + {test_term} must be < 1 to leave a training set, "
                f"got {self.val:g} + {test_fraction:g}"
            )
        return self

    @model_validator(mode="after")
    def _validate_folds(self) -> Self:
        if (self.fold or 1) > (self.folds or 1):
            raise ValueError(f"fold={self.fold} requires split.folds >= {self.fold}")
        if self.folds and self.hold_out:
            raise ValueError("folds and hold_out both define the test set; remove one of them")
        return self
