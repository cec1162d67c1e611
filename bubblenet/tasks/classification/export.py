"""The `export` command for a classification bundle."""

from pathlib import Path

from bubblenet.ensembles.bundle import Bundle
from bubblenet.ensembles.onnx_export import export_onnx
from bubblenet.errors import InputError
from bubblenet.files import to_absolute_path, translate_write_errors
from bubblenet.storage.input_keys import compute_model_key
from bubblenet.storage.locking import guard_output_files

EXPORT_SIGNATURE = b"uint8 (batch, size, size, RGB)"  # The metadata of every export contains this.


def export_model(model: str | Path, out: str | Path) -> float:
    """Write the model to the ONNX file `out`, and return the export's largest probability error."""
    bundle = Bundle(model)
    path = to_absolute_path(out)
    if path.suffix.lower() != ".onnx" or path.is_dir():
        raise InputError(f"--out must be a file name that ends in .onnx, got {path}.")
    with guard_output_files(path) as record, translate_write_errors(path):
        record.check_inputs(path, [compute_model_key(bundle.directory)])
        if path.exists() and not record.is_recorded(path):
            _check_export_signature(path)
        return export_onnx(bundle, path)


def _check_export_signature(path: Path) -> None:
    content = path.read_bytes()
    if content and EXPORT_SIGNATURE not in content:
        raise InputError(f"{path} exists, and bubblenet did not write it. Use a different --out.")
