"""The segmentation bundle: an ensemble of U-Nets whose probabilities are averaged."""

import csv
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import torch

from bubblenet.data.volumes.case import MODALITIES, REGIONS, Case
from bubblenet.data.volumes.discovery import DiscoveredCase, find_cases, validate_cases
from bubblenet.data.volumes.labels import uses_decathlon_labels
from bubblenet.data.volumes.nifti_io import DEFAULT_ENHANCING_LABELS, Levels
from bubblenet.ensembles.bundle_files import (
    BUNDLE_FORMAT,
    METADATA_FILE_NAME,
    create_corrupt_bundle_error,
    read_bundle_json,
)
from bubblenet.errors import InputError
from bubblenet.files import to_absolute_path, translate_write_errors, unescape_cell, write_table
from bubblenet.storage.backend import Storage
from bubblenet.storage.input_keys import compute_model_key, get_file_key
from bubblenet.storage.locking import guard_output_files
from bubblenet.storage.stages import get_checkpoint_name
from bubblenet.storage.stored_model import StoredModel, store_as
from bubblenet.tasks.segmentation.preprocess import Brain, read_brain, resample_volume
from bubblenet.tasks.segmentation.settings import Volume
from bubblenet.tasks.segmentation.unet import UNet
from bubblenet.train import checkpoints
from bubblenet.train.models.predictor import select_prediction_device
from bubblenet.train.trainer import HeartbeatFn
from bubblenet.train.workload import Workload

VOLUME_TABLE_NAME = "volumes.csv"
VOLUME_TABLE_HEADER = ["case", *(f"{region}_ml" for region in REGIONS), "flair"]


class UNetMember(StoredModel):
    """One ensemble member, as stored in the bundle's metadata."""

    trial: int
    stage: int
    size: int
    flip_tta: Annotated[bool, store_as("mirrored")]  # Test-time augmentation by left-right flips.
    volume: Volume

    @property
    def file_name(self) -> str:
        return f"member-{self.trial}-{self.stage}.safetensors"


class SegmenterMetadata(StoredModel):
    """The content of a segmentation bundle's metadata file."""

    format: int = BUNDLE_FORMAT
    task: Literal["segment"] = "segment"
    members: list[UNetMember]
    # The training cases' enhancing label, by `Case.naming_scheme`.
    enhancing_labels: Annotated[dict[str, int], store_as("enhancing")]
    # The scan digests of the training and validation cases.
    training_digests: Annotated[list[str], store_as("seen")]


@dataclass(frozen=True)
class SegmentationResult:
    """The prediction for one case."""

    case: str  # The case name.
    mask: Path  # The NIfTI mask that was written.
    millilitres: dict[str, float]  # The predicted volume of each region.


class Segmenter:
    """A trained segmentation model, as returned by `bubblenet.load`.

    The networks are loaded on first use.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.metadata = read_bundle_json(directory / METADATA_FILE_NAME, SegmenterMetadata)

    def predict(
        self,
        paths: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
        out: str | os.PathLike[str],
        on_progress: Callable[[int, int], None] = lambda completed_count, case_count: None,
    ) -> list[SegmentationResult]:
        """Segment cases, and write their masks and a table of their tumour volumes.

        Args:
            paths: One or more directories of cases, tables of cases, or files of a case.
            out: The directory that receives `CASE.nii.gz` for each case, and `volumes.csv`.
            on_progress: Called after each case with the completed and total numbers of cases.

        Returns:
            One result per case, sorted by case name.

        Raises:
            InputError: A case is incomplete or unreadable, the bundle is corrupt, or `out`
                contains an output file that is not an earlier prediction for the same scans.

        Example:
            >>> model = bubblenet.load("runs/brats/model")
            >>> for result in model.predict("new_cases", out="masks"):
            ...     print(result.case, result.millilitres["whole"])
        """
        if isinstance(paths, str | os.PathLike):
            paths = [paths]
        cases = _collect_cases([to_absolute_path(path) for path in paths])
        output_directory = to_absolute_path(out)
        table_path = output_directory / VOLUME_TABLE_NAME
        rows = _read_previous_rows(output_directory)
        _check_existing_masks(output_directory, cases, rows)
        results = []
        with self._guard_outputs(output_directory, cases):
            for case in cases:
                brain = read_brain(case)
                levels = self.segment_brain(brain)
                volumes_ml = {
                    region: round(volume_ml, 3)
                    for region, volume_ml in compute_region_volumes(levels, brain).items()
                }
                rows[case.name] = [case.name, *volumes_ml.values(), str(case.files["flair"])]
                mask_path = _get_mask_path(output_directory, case)
                enhancing_label = self._get_enhancing_label(case)
                is_decathlon = uses_decathlon_labels(case, self.metadata.enhancing_labels)
                with translate_write_errors(mask_path):
                    write_table(table_path, VOLUME_TABLE_HEADER, rows.values())
                    brain.grid.write_mask(mask_path, levels, enhancing_label, is_decathlon)
                results.append(SegmentationResult(case.name, mask_path, volumes_ml))
                on_progress(len(results), len(cases))
        return results

    def segment_brain(self, brain: Brain) -> Levels:
        """Return the ensemble's mask on the full grid of `brain`."""
        return _predict_levels(brain, zip(self.metadata.members, self._networks, strict=True))

    def _get_enhancing_label(self, case: Case) -> int:
        training_labels = self.metadata.enhancing_labels
        fallback_label = next(iter(training_labels.values()), 4)
        labels_by_scheme = DEFAULT_ENHANCING_LABELS | training_labels
        return labels_by_scheme.get(case.naming_scheme) or fallback_label

    @contextmanager
    def _guard_outputs(self, directory: Path, cases: list[Case]) -> Iterator[None]:
        mask_paths = [_get_mask_path(directory, case) for case in cases]
        model_key = compute_model_key(self.directory)
        with guard_output_files(directory / VOLUME_TABLE_NAME, *mask_paths) as record:
            for case, mask_path in zip(cases, mask_paths, strict=True):
                scan_keys = [get_file_key(case.files[modality]) for modality in MODALITIES]
                record.check_inputs(mask_path, [model_key, *scan_keys])
            yield

    @cached_property
    def _networks(self) -> list[UNet]:
        networks = [UNet(member.volume) for member in self.metadata.members]
        for member, network in zip(self.metadata.members, networks, strict=True):
            path = self.directory / member.file_name
            try:
                network.load_state_dict(checkpoints.deserialize_checkpoint(path.read_bytes()))
            except (OSError, checkpoints.CorruptCheckpointError, RuntimeError):
                raise create_corrupt_bundle_error(path) from None
        return [network.to(select_prediction_device()) for network in networks]


def segment_from_checkpoints(
    members: list[UNetMember],
    brain: Brain,
    workload: Workload,
    device: torch.device,
    send_heartbeat: HeartbeatFn,
) -> Levels:
    """Compute `Segmenter.segment_brain` on a worker, from the run's checkpoints.

    `brain` contains no mask, so the worker never receives test labels.
    """

    def load_network(member: UNetMember) -> UNet:
        send_heartbeat()
        network = UNet(member.volume)
        name = get_checkpoint_name(member.trial, member.stage)
        content = Storage(workload.checkpoint_directory).read(name)
        network.load_state_dict(checkpoints.deserialize_checkpoint(content))
        return network.to(device)

    return _predict_levels(brain, ((member, load_network(member)) for member in members))


def compute_region_volumes(levels: Levels, brain: Brain) -> dict[str, float]:
    """Return the volume of each region of a mask, in millilitres."""
    voxel_volume_ml = brain.grid.voxel_volume_ml
    return {
        region: voxel_volume_ml * int(np.count_nonzero(levels > index))
        for index, region in enumerate(REGIONS)
    }


def _predict_levels(brain: Brain, networks: Iterable[tuple[UNetMember, UNet]]) -> Levels:
    total = np.zeros((len(REGIONS), *brain.voxels.shape[1:]), np.float32)
    member_count = 0
    for member, network in networks:
        voxels = brain.resample_voxels(member.size)
        probabilities = network.predict_probabilities(voxels, member.flip_tta)
        total += resample_volume(probabilities, total.shape[1:])
        member_count += 1
    total /= member_count
    return brain.to_grid_levels(total)


def _collect_cases(sources: list[Path]) -> list[Case]:
    """Return the distinct, validated cases of all `sources`."""
    entries: dict[str, DiscoveredCase] = {}
    for source in sources:
        for entry in validate_cases(find_cases(source), source, require_masks=False):
            entries[str(entry.files)] = entry
    # Validate again, because different sources may repeat a case name.
    valid_entries = validate_cases(list(entries.values()), sources[0], require_masks=False)
    return [Case(entry.name, entry.files) for entry in valid_entries]


def _get_mask_path(directory: Path, case: Case) -> Path:
    return directory / f"{case.name}.nii.gz"


def _read_previous_rows(directory: Path) -> dict[str, list]:
    """Return the rows of an existing volume table in `directory`, by case name."""
    if directory.is_file() or directory.suffix.lower() == ".csv":
        raise InputError(
            f"--out must be a directory, because this model writes one mask per case; got "
            f"{directory}."
        )
    table_path = directory / VOLUME_TABLE_NAME
    if not table_path.exists():
        return {}
    with table_path.open(newline="", encoding="utf-8", errors="surrogateescape") as file:
        rows = list(filter(None, csv.reader(file)))
    if rows[:1] != [VOLUME_TABLE_HEADER]:
        raise _create_overwrite_error(table_path)
    return {unescape_cell(row[0]): [unescape_cell(row[0]), *row[1:]] for row in rows[1:]}


def _check_existing_masks(directory: Path, cases: list[Case], rows: dict[str, list]) -> None:
    """Allow an existing mask to be replaced only if `rows` lists it with the same FLAIR file."""
    for case in cases:
        is_previous_output = case.name in rows and rows[case.name][-1] == str(case.files["flair"])
        mask_path = _get_mask_path(directory, case)
        if not is_previous_output and mask_path.exists():
            raise _create_overwrite_error(mask_path)


def _create_overwrite_error(path: Path) -> InputError:
    return InputError(
        f"{path} exists and is not an earlier prediction for these scans. Pass a different --out."
    )
