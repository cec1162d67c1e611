"""The `predict` command for a classification bundle."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from bubblenet.data.manifest import format_items
from bubblenet.data.readers.directory_tree import partition_images
from bubblenet.ensembles.bundle import Bundle
from bubblenet.ensembles.grad_cam_maps import compute_grad_cam_maps
from bubblenet.ensembles.predictions import Predictions, identify_patients
from bubblenet.errors import InputError
from bubblenet.experiment.task import PredictionRequest
from bubblenet.files import check_writable, to_absolute_path, translate_write_errors, write_bytes
from bubblenet.metrics.labelled_predictions import predict_labels
from bubblenet.report.formatting import format_count
from bubblenet.report.overlays import render_overlay_png
from bubblenet.report.terminal import Terminal
from bubblenet.storage.input_keys import compute_model_key, get_file_key
from bubblenet.storage.locking import guard_output_files
from bubblenet.tasks.classification.partial_predictions import (
    get_partial_path,
    save_partial_predictions,
)
from bubblenet.train.grad_cam import find_last_feature_layer

MAX_OVERLAY_STEM_LENGTH = 50


def write_predictions(request: PredictionRequest) -> None:
    """Write the predictions by image and, if requested, by patient, and the Grad-CAM overlays."""
    bundle = Bundle(request.model_directory)
    patient_pattern = request.patient_pattern
    table_path = to_absolute_path(request.out)
    patient_table_path = request.by_patient and to_absolute_path(request.by_patient)
    overlay_directory = request.overlays and to_absolute_path(request.overlays)
    _check_table_options(table_path, patient_table_path, patient_pattern)
    image_paths, mask_paths = partition_images(request.paths)
    input_keys = [compute_model_key(bundle.directory), *map(get_file_key, image_paths)]
    terminal = Terminal()
    with ExitStack() as stack:
        stack.enter_context(_guard_table(table_path, "path", input_keys))
        if patient_table_path:
            patient_input_keys = [*input_keys, patient_pattern]
            stack.enter_context(_guard_table(patient_table_path, "patient", patient_input_keys))
            identify_patients(image_paths, patient_pattern)  # Raise any error before inference.
        if overlay_directory:
            _check_overlay_request(overlay_directory, bundle)
        if mask_paths:
            terminal.print_warning(
                f"Skipped {format_count(len(mask_paths), 'mask')}, such as {mask_paths[0]}."
            )
        stack.enter_context(terminal.show_live_status())
        predictions = _predict_to_table(bundle, request.paths, table_path, terminal)
        if patient_table_path:
            _write_patient_table(predictions, patient_pattern, patient_table_path, terminal)
        if overlay_directory:
            _write_overlays(bundle, predictions, overlay_directory, terminal)


def _predict_to_table(
    bundle: Bundle, paths: Sequence[Path], table_path: Path, terminal: Terminal
) -> Predictions:
    partial_path = get_partial_path(table_path)
    with save_partial_predictions(partial_path, terminal.print_message) as on_partial:
        predictions = bundle.predict(paths, terminal.set_prediction_progress, on_partial=on_partial)
        read_errors = [f"{path} ({error})" for path, error in predictions.unreadable.items()]
        if not predictions.sources:
            raise InputError(f"No image could be read: {format_items(read_errors)}.")
        with translate_write_errors(table_path):
            predictions.to_csv(table_path)
    for read_error in read_errors:
        terminal.print_warning(f"Skipped: {read_error}")
    if warning_count := sum(map(bool, predictions.warnings)):
        terminal.print_warning(
            f"The column 'warning' flags {format_count(warning_count, 'image')}."
        )
    if bundle.metadata.synthetic:
        terminal.print_warning(
            "This model was trained only on synthetic phantoms, not on real scans."
        )
    terminal.print_message(
        f"Wrote predictions for {format_count(len(predictions.sources), 'image')} to {table_path}"
    )
    return predictions


def _write_patient_table(
    predictions: Predictions, patient_pattern: str | None, path: Path, terminal: Terminal
) -> None:
    patient_predictions = predictions.by_patient(patient_pattern)
    with translate_write_errors(path):
        patient_predictions.to_csv(path)
    patient_count = len(patient_predictions.patients)
    terminal.print_message(f"Wrote {format_count(patient_count, 'patient')} to {path}")


def _write_overlays(
    bundle: Bundle, predictions: Predictions, directory: Path, terminal: Terminal
) -> None:
    # This marker stops readers from treating the overlays as scans. It is outside `directory`, so
    # that `directory` contains only images.
    with suppress(OSError):
        directory.parent.mkdir(parents=True, exist_ok=True)
        (directory.parent / f".{directory.name}.bubblenet-overlays").touch()
    sources = predictions.sources
    digit_count = len(str(len(sources)))
    predicted_labels = predict_labels(predictions.probabilities, predictions.threshold)
    for index, cam in compute_grad_cam_maps(bundle, sources, predicted_labels):
        terminal.set_status(f"Rendering {len(sources):,} overlays", index / len(sources))
        stem = sources[index].path.stem[:MAX_OVERLAY_STEM_LENGTH]
        path = directory / f"{index + 1:0{digit_count}}-{stem}.png"
        with translate_write_errors(path):
            write_bytes(path, render_overlay_png(cam.scan.pixels, cam.resize_to_scan()))
    terminal.print_message(f"Wrote the overlays to {directory}")


def _check_table_options(
    table_path: Path, patient_table_path: Path | None, patient_pattern: str | None
) -> None:
    _check_not_directory("--out", table_path)
    if patient_table_path:
        _check_not_directory("--by-patient", patient_table_path)
    if patient_table_path in (table_path, get_partial_path(table_path)):
        raise InputError(
            f"--out and --by-patient both write to {patient_table_path}. Use different files."
        )
    if patient_pattern and not patient_table_path:
        raise InputError("--patient-pattern requires --by-patient, the path of the patient table.")


def _check_not_directory(option: str, path: Path) -> None:
    if os.path.isdir(path):  # noqa: PTH112 (`Path.is_dir` raises for some invalid paths.)
        raise InputError(
            f"{path} is a directory. Set {option} to a file, such as {path}/predictions.csv."
        )


@contextmanager
def _guard_table(path: Path, first_column: str, input_keys: Sequence[object]) -> Iterator[None]:
    """Accept a new file, or unmodified predictions of this model for some of the same images."""
    partial_path = get_partial_path(path)
    with guard_output_files(path, partial_path) as record:
        record.check_inputs(path, input_keys)
        if path.exists() and not record.is_recorded(path):
            _check_table_header(path, first_column)
        # The partial file is saved repeatedly, so its inputs are recorded as a single key.
        if partial_path.exists() and not record.has_inputs(partial_path, [input_keys]):
            record.untrack_file(partial_path)
        record.check_inputs(partial_path, [input_keys])
        yield


def _check_table_header(path: Path, first_column: str) -> None:
    """Reject any table but unrecorded predictions, such as version 0.1.0's, which get a backup."""
    with path.open("rb") as file:
        header = file.readline().decode(errors="replace")
    pattern = rf'{first_column},label(,(p_[^,]*|"p_.*"))+(,(slice|images|first_path|warning))*\n'
    if header and not re.fullmatch(pattern, header):
        raise InputError(
            f"{path} exists and is not a table of predictions by {first_column}. "
            "Use a different file."
        )


def _check_overlay_request(directory: Path, bundle: Bundle) -> None:
    if directory.exists() and (directory.is_file() or any(directory.iterdir())):
        raise InputError(f"{directory} is not empty. Set --overlays to a new or empty directory.")
    check_writable(directory / "overlay.png")
    member, network = bundle.top_member
    if find_last_feature_layer(network, member.size) is None:
        raise InputError(
            f"Grad-CAM requires gradients of a feature map, and {member.name} has none. "
            "Remove --overlays."
        )
