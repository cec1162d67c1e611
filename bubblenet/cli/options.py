"""The arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

ConfigArgument = Annotated[
    str | None,
    Argument(metavar="[CONFIG]", help="A YAML configuration file, or a recipe name such as demo."),
]
DataOption = Annotated[
    Path | None,
    Option(
        metavar="PATH",
        help="A directory with one subdirectory per class, or a table with the columns path, "
        "label and patient.",
    ),
]
AddressOption = Annotated[
    str | None,
    Option(
        "--address", metavar="ADDRESS", help="Address of a running Ray cluster: auto or HOST:PORT."
    ),
]
SetOption = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Override a setting with a YAML value. Repeatable."),
]

OutOption = Annotated[
    str, Option(metavar="DIR", help="The run directory: a local path, or s3://BUCKET/PREFIX.")
]
MinutesOption = Annotated[
    float | None,
    Option(metavar="M", help="Time limit of the whole run. Defaults to 30 without --trials."),
]
TrialsOption = Annotated[
    int | None, Option(metavar="N", help="Number of distinct candidates to evaluate.")
]
SearcherOption = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="The search algorithm: a name such as auto, dcwoa, adscfgwo, tpe or random, or "
        "module:Class.",
    ),
]
SeedOption = Annotated[
    int | None,
    Option(metavar="S", help="Random seed of the search and of training, but not of the split."),
]
FoldsOption = Annotated[
    int | None,
    Option(metavar="K", help="Cross-validate with K folds, with a separate search in each."),
]

ModelArgument = Annotated[
    Path, Argument(metavar="MODEL", help="A run directory, or its model directory.")
]
LabelledArgument = Annotated[
    Path,
    Argument(
        metavar="PATH",
        help="A directory with one subdirectory per class, or a table of labelled images.",
    ),
]
ResultsOption = Annotated[Path, Option(metavar="DIR", help="The output directory.")]


def parse_assignments(assignments: list[str] | None) -> dict[str, Any]:
    """Return the values of `--set`, by dotted key."""
    from bubblenet.config.layers import parse_overrides  # `--help` does not need pydantic.

    return parse_overrides(assignments or [])
