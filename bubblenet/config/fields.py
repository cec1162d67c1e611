"""The value types and the base class that the configuration sections share."""

from typing import Annotated, Any, Literal, TypeAlias, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

T = TypeVar("T")
PerStage: TypeAlias = T | list[T]
CaseInsensitive = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
# A searcher's name is case-insensitive, except in the form `module:Class`.
SearcherName = Annotated[str, AfterValidator(lambda name: name if ":" in name else name.lower())]
UnitInterval = Annotated[float, Field(ge=0, le=1)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
Text = Annotated[str, Field(coerce_numbers_to_str=True)]
Objective = Literal["log_loss", "balanced_accuracy", "macro_f1", "auc"]
PairLength = Field(min_length=2, max_length=2)

# The settings that take one value or a list with a value for each stage.
PER_STAGE_KEYS = ("stages.epochs", "stages.unfreeze", "train.batch_size", "cluster.gpus")


def ensure_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _validate_bound_order(bounds: list[float]) -> list[float]:
    if bounds[0] > bounds[1]:
        raise ValueError(f"expected [low, high] with low <= high; write {sorted(bounds)}")
    return bounds


# The range of a random factor: a number x for e^-x to e^x, or the pair [low, high].
FactorRange = (
    UnitInterval
    | Annotated[
        list[Annotated[float, Field(gt=0, le=10)]],
        PairLength,
        AfterValidator(_validate_bound_order),
    ]
)


def define_setting(default: Any, description: str) -> Any:
    """Return the pydantic field of a setting.

    `description` appears in the JSON schema and in a table cell of docs/reference/settings.md. It
    is Markdown without a final full stop, and its links are relative to that page.
    """
    return Field(default, description=description)


class Section(BaseModel):
    """An immutable group of settings that rejects unknown keys and non-finite numbers."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)
