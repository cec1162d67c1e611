"""The checkpoint and the validation probabilities of each finished stage."""

import io
import re
from collections.abc import Collection
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from bubblenet.errors import InputError
from bubblenet.files import PARTIAL_FILE_PATTERN
from bubblenet.storage.backend import Storage

StageKey = tuple[int, int]  # The trial and the stage.

_STAGE_FILE_PATTERN = re.compile(rf"\d+-\d+\.(safetensors|npz)|{PARTIAL_FILE_PATTERN}")


def get_checkpoint_name(trial: int, stage: int) -> str:
    return f"{trial}-{stage}.safetensors"


def _get_predictions_name(trial: int, stage: int) -> str:
    return f"{trial}-{stage}.npz"


class StageFiles:
    """A run's `checkpoints` and `predictions` directories.

    Workers write the checkpoints. All other writes and deletions are the driver's.
    """

    def __init__(self, run_storage: Storage) -> None:
        self.checkpoints = run_storage / "checkpoints"
        self._predictions = run_storage / "predictions"
        self._name_functions = {
            self.checkpoints: get_checkpoint_name,
            self._predictions: _get_predictions_name,
        }

    def delete_all_except(self, keys: Collection[StageKey]) -> None:
        """Delete the files of all other stages, and any temporary files that a crash left.

        This also creates the directories. No worker may be writing during the call.
        """
        for storage, get_name in self._name_functions.items():
            if not storage.is_remote:
                Path(storage.location).mkdir(exist_ok=True)
            for name in storage.list_files() - {get_name(*key) for key in keys}:
                if _STAGE_FILE_PATTERN.fullmatch(name):
                    storage.delete(name)

    def check_files_exist(self, keys: Collection[StageKey]) -> None:
        """Raise InputError if the checkpoint or the predictions of a stage are missing."""
        for storage, get_name in self._name_functions.items():
            missing_names = {get_name(*key) for key in keys} - storage.list_files()
            if missing_names:
                raise InputError(
                    f"The run cannot continue without {storage.get_location(min(missing_names))}. "
                    "Restore the file, or use a different --out."
                )

    def delete(self, key: StageKey) -> None:
        for storage, get_name in self._name_functions.items():
            storage.delete(get_name(*key))

    def read_checkpoint(self, key: StageKey) -> bytes | None:
        return self.checkpoints.read(get_checkpoint_name(*key))

    def save_predictions(self, key: StageKey, probabilities: NDArray[np.float64]) -> None:
        buffer = io.BytesIO()
        np.savez(buffer, probabilities=probabilities)  # Unlike .npy, .npz has a checksum.
        self._predictions.write(_get_predictions_name(*key), buffer.getvalue())

    def load_predictions(self, key: StageKey) -> NDArray[np.float64] | None:
        """Return a stage's validation probabilities, or None if the file is missing or corrupt."""
        content = self._predictions.read(_get_predictions_name(*key))
        try:
            return np.load(io.BytesIO(content or b""))["probabilities"]
        except Exception:  # The exception type depends on which part of the file is corrupt.
            return None
