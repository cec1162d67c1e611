"""The commands that use a finished run."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from bubblenet import api
from bubblenet.cli.errors import handle_errors
from bubblenet.cli.options import (
    LabelledArgument,
    ModelArgument,
    ResultsOption,
    SetOption,
    parse_assignments,
)
from bubblenet.errors import InputError


def predict_images(
    model: ModelArgument,
    paths: Annotated[
        list[Path],
        Argument(metavar="PATH...", help="Image files, or directories to search recursively."),
    ],
    out: Annotated[
        Path,
        Option(
            metavar="FILE.csv|DIR",
            help="The output CSV file, or the output directory for segmentation masks.",
        ),
    ],
    by_patient: Annotated[
        Path | None,
        Option(
            metavar="FILE.csv", help="Also write one pooled prediction per patient to this file."
        ),
    ] = None,
    patient_pattern: Annotated[
        str | None,
        Option(
            metavar="REGEX", help="Regular expression that extracts the patient ID from a path."
        ),
    ] = None,
    overlays: Annotated[
        Path | None,
        Option(
            metavar="DIR", help="Also write a Grad-CAM overlay of each image to this directory."
        ),
    ] = None,
) -> None:
    """Classify images, or segment cases, with a run's model."""
    from bubblenet.experiment.task import PredictionRequest, locate_model

    with handle_errors():
        task, model_directory = locate_model(model)
        task.write_predictions(
            PredictionRequest(model_directory, paths, out, by_patient, patient_pattern, overlays)
        )


def evaluate_model(
    model: ModelArgument,
    path: LabelledArgument,
    out: ResultsOption,
    class_mappings: Annotated[
        list[str] | None,
        Option(
            "--map",
            metavar="FROM=TO",
            help="Map the cohort's class FROM to the model's class TO. Repeatable.",
        ),
    ] = None,
    against: Annotated[
        Path | None,
        Option(metavar="MODEL", help="A second model, to compare with by paired tests."),
    ] = None,
    assignments: SetOption = None,
) -> None:
    """Score a model on a labelled external cohort.

    Images that the model was trained on are excluded.
    """
    with handle_errors():
        classes = _parse_class_mappings(class_mappings or [])
        settings = parse_assignments(assignments)
        api.evaluate(model, path, out=out, classes=classes, against=against, settings=settings)


def refit_ensemble(
    runs: Annotated[
        list[Path],
        Argument(metavar="RUN...", help="Directories of finished runs with the same split."),
    ],
    out: ResultsOption,
    assignments: SetOption = None,
) -> None:
    """Select a new ensemble from the saved predictions of runs."""
    with handle_errors():
        api.ensemble(runs, out=out, settings=parse_assignments(assignments))


def rewrite_report_files(
    directory: Annotated[
        Path,
        Argument(metavar="DIR", help="The output directory of a finished run or another command."),
    ],
) -> None:
    """Regenerate report.html with its tables and plots."""
    from bubblenet.commands.report import rewrite_report

    with handle_errors():
        typer.echo(rewrite_report(directory))


def export_model(
    model: ModelArgument,
    out: Annotated[Path, Option(metavar="FILE.onnx", help="Path of the ONNX file to write.")],
) -> None:
    """Export a model to ONNX, and verify its outputs against PyTorch."""
    with handle_errors("Interrupted. Nothing was written."):
        difference = api.export(model, out=out)
        typer.echo(
            f"Wrote {out}. Its probabilities differ from torch's by at most {difference:.1g}."
        )


def _parse_class_mappings(mappings: list[str]) -> dict[str, str]:
    """Return the model's class name for each cohort class in the values of `--map`."""
    classes = {}
    for mapping in mappings:
        cohort_class, separator, model_class = mapping.partition("=")
        if not separator:
            raise InputError(f"--map must have the form FROM=TO, got '{mapping}'.")
        classes[cohort_class.strip()] = model_class.strip()
    return classes
