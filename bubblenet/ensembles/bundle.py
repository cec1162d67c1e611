"""A trained classification ensemble, which loads offline and without Ray or pickle."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from bubblenet.data.audit.appearance import Features, compute_appearance, list_warnings
from bubblenet.data.audit.overlap import TrainingFingerprints
from bubblenet.data.imaging.decode_settings import Decoding
from bubblenet.data.imaging.images import NotAnImageError, Pixels, Scan, UnreadableImageError
from bubblenet.data.imaging.scans import map_sources
from bubblenet.data.imaging.views import View, group_by_decoding, prepare_views
from bubblenet.data.manifest import ImageSource
from bubblenet.data.readers.directory_tree import collect_images
from bubblenet.data.readers.header_cache import HeaderCache
from bubblenet.ensembles.bundle_files import (
    BUNDLE_FORMAT,
    METADATA_FILE_NAME,
    read_bundle_json,
    read_bundle_task,
    resolve_bundle_directory,
    write_bundle_files,
)
from bubblenet.ensembles.code_checks import check_against_journal
from bubblenet.ensembles.combiner import Combiner
from bubblenet.ensembles.members import AnyMember, FineTunedMember, Member, MemberCache
from bubblenet.ensembles.predictions import Predictions
from bubblenet.errors import InputError
from bubblenet.hardware import count_usable_cpus
from bubblenet.metrics.scores import Probabilities
from bubblenet.train import checkpoints
from bubblenet.train.models.predictor import Predictor

FINGERPRINTS_FILE_NAME = "seen.json"
DECODE_CHUNK_SIZE = 256  # The number of decoded images that are in memory at a time.

ProgressCallback = Callable[[int, int], None]  # Receives the completed and total image counts.
PartialResultCallback = Callable[[Predictions], None]


class BundleMetadata(BaseModel):
    """The content of bundle.json."""

    format: int = BUNDLE_FORMAT
    classes: list[str]
    members: list[AnyMember]
    combiner: Combiner
    synthetic: bool = False  # Whether the model was trained on synthetic phantoms.


def write_bundle(
    directory: Path,
    metadata: BundleMetadata,
    files: Mapping[str, bytes],
    fingerprints: TrainingFingerprints,
) -> None:
    """Write a classification bundle. `files` maps the members' file names to their contents."""
    contents = {**files, FINGERPRINTS_FILE_NAME: fingerprints.model_dump_json().encode()}
    write_bundle_files(directory, metadata, contents)


class Bundle:
    """A trained, calibrated classification ensemble, as `bubblenet.load` returns it.

    The weights are loaded at the first prediction, onto a GPU if one is available.

    Args:
        directory: A run's `model` directory, or the run directory that contains it.

    Attributes:
        directory: The absolute path of the bundle.
        classes: The class names, in the order of the probability columns.
        threshold: For two classes, the decision threshold on the second class's probability.
        views: The distinct (preprocessing, image size) pairs that the members take as input.
        metadata: The content of bundle.json.

    Raises:
        InputError: `directory` contains no classification bundle, or the bundle is corrupt or
            has a newer format version.

    Example:
        >>> model = bubblenet.load("runs/first/model")
        >>> predictions = model.predict("new_scans/")
        >>> predictions.to_csv("predictions.csv")
    """

    def __init__(self, directory: str | Path) -> None:
        self.directory = resolve_bundle_directory(directory)
        task = read_bundle_task(self.directory)
        if task != "classify":
            raise InputError(
                f"A classification model is required, but {self.directory} has task '{task}'."
            )
        self.metadata = read_bundle_json(self.directory / METADATA_FILE_NAME, BundleMetadata)
        self.classes = self.metadata.classes
        self.threshold = self.metadata.combiner.threshold
        self.views = list(dict.fromkeys(member.view for member in self.metadata.members))

    @property
    def decodings(self) -> list[Decoding]:
        """The members' distinct decode settings. Only an ensemble of runs can have several."""
        return list(group_by_decoding(self.views))

    @property
    def top_member(self) -> tuple[Member, Predictor]:
        """The member with the largest weight, and its network."""
        index = int(self.metadata.combiner.member_weights.argmax())
        return self.metadata.members[index], self.networks[index]

    @cached_property
    def networks(self) -> list[Predictor]:
        """The members' networks, which are loaded on first access."""
        networks = []
        cache = MemberCache()
        current_path = self.directory

        def read_file(name: str) -> bytes:
            nonlocal current_path
            current_path = self.directory / name
            return current_path.read_bytes()

        for member in self.metadata.members:
            try:
                networks.append(member.load_network(len(self.classes), read_file, cache))
            except (OSError, checkpoints.CorruptCheckpointError, RuntimeError) as error:
                cause = " ".join(str(error).split())[:200]
                raise InputError(
                    f"{current_path} is missing, corrupt, or incompatible with '{member.name}' "
                    f"({cause}). Copy the complete model directory again."
                ) from None
            if isinstance(member, FineTunedMember) and member.layers_digest and not member.probe:
                check_against_journal(member.model, len(self.classes), self.directory.parent)
        return networks

    def predict(
        self,
        paths: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
        on_progress: ProgressCallback = lambda completed_count, total_count: None,
        on_partial: PartialResultCallback | None = None,
    ) -> Predictions:
        """Classify image files, and the images in directories.

        Args:
            paths: One or more files or directories. Directories are searched recursively.
            on_progress: Called with the completed and total image counts after each chunk.
            on_partial: Called with all completed rows after each chunk.

        Returns:
            A row for each image, and for each non-blank slice of a volume. Files that cannot be
            decoded have no row and are listed in `Predictions.unreadable`.

        Raises:
            InputError: A path does not exist, a weights file is missing or corrupt, or the code
                of a custom network has changed since training.

        Example:
            >>> predictions = bubblenet.load("runs/first/model").predict(["scan.png", "scans/"])
            >>> print(predictions.paths, predictions.labels)
        """
        files = collect_images([paths] if isinstance(paths, str | os.PathLike) else paths)
        headers = HeaderCache()
        sources = [
            ImageSource(file, slice_index)
            for file in files
            for slice_index in headers.get_slice_indices(file)
        ]
        return self.predict_sources(sources, on_progress, on_partial)

    def predict_sources(
        self,
        sources: Sequence[ImageSource],
        on_progress: ProgressCallback,
        on_partial: PartialResultCallback | None = None,
    ) -> Predictions:
        """Decode and classify `sources`. The callbacks and the result are those of `predict`."""
        skip_reasons: dict[ImageSource, str] = {}
        appearances: list[Features] = []
        warnings: list[str] = []
        appearance_profile = None
        if (self.directory / FINGERPRINTS_FILE_NAME).exists():
            appearance_profile = self.load_training_fingerprints().appearance

        def build_predictions(probabilities: Probabilities) -> Predictions:
            usable_sources = (source for source in sources if source not in skip_reasons)
            completed_sources = list(islice(usable_sources, len(probabilities)))
            completed_paths = {source.path for source in completed_sources}
            unreadable = {
                source.path: reason
                for source, reason in skip_reasons.items()
                if source.path not in completed_paths
            }
            if new_appearances := appearances[len(warnings) : len(completed_sources)]:
                warnings.extend(list_warnings(np.array(new_appearances), appearance_profile))
            return Predictions(
                classes=self.classes,
                probabilities=probabilities,
                threshold=self.threshold,
                sources=completed_sources,
                unreadable=unreadable,
                warnings=warnings.copy(),
            )

        probabilities = self.predict_prepared(
            self._decode_sources(sources, skip_reasons, appearances),
            lambda completed_count: on_progress(completed_count + len(skip_reasons), len(sources)),
            (lambda rows: on_partial(build_predictions(rows))) if on_partial else None,
        )
        return build_predictions(probabilities)

    def predict_prepared(
        self,
        images: Iterator[Mapping[View, Pixels]],
        on_progress: Callable[[int], None],
        on_chunk: Callable[[Probabilities], None] | None = None,
    ) -> Probabilities:
        """Compute class probabilities for images in the form that `prepare` returns.

        After each chunk, `on_chunk` receives all probabilities so far, and `on_progress` receives
        the number of completed images.
        """
        chunk_probabilities = [np.empty((0, len(self.classes)))]
        while chunk := list(islice(images, DECODE_CHUNK_SIZE)):
            batches = {
                view: np.stack(np.broadcast_arrays(*(image[view] for image in chunk)))
                for view in self.views
            }
            chunk_probabilities.append(self.compute_probabilities(batches, np.arange(len(chunk))))
            if on_chunk:
                on_chunk(np.concatenate(chunk_probabilities))
            on_progress(sum(map(len, chunk_probabilities)))
        return np.concatenate(chunk_probabilities)

    def prepare(self, pixels: Pixels) -> dict[View, Pixels]:
        """Preprocess one decoded image for each of `views`, such as for an exported ONNX model.

        Args:
            pixels: A uint8 array of shape (height, width) or (height, width, 3).

        Returns:
            A uint8 array of shape (size, size, channels) for each view. A greyscale image has one
            channel, which must be repeated three times for the ONNX model.

        Example:
            >>> model = bubblenet.load("runs/first/model")
            >>> images = model.prepare(np.asarray(Image.open("scan.png")))
            >>> first_input = images[model.views[0]]
        """
        return prepare_views(pixels, self.views)

    def compute_probabilities(
        self, images: Mapping[View, Pixels], rows: NDArray[np.int64]
    ) -> Probabilities:
        """Compute the ensemble's probabilities for `rows` of each view's preprocessed images."""
        cache: MemberCache = {}
        member_probabilities = [
            member.predict_probabilities(network, images[member.view], rows, cache)
            for member, network in zip(self.metadata.members, self.networks, strict=True)
        ]
        return self.metadata.combiner.predict(np.array(member_probabilities))

    def load_training_fingerprints(self) -> TrainingFingerprints:
        """Load the fingerprints that detect overlap with, and drift from, the training data."""
        return read_bundle_json(self.directory / FINGERPRINTS_FILE_NAME, TrainingFingerprints)

    def _decode_sources(
        self,
        sources: Sequence[ImageSource],
        skip_reasons: dict[ImageSource, str],
        appearances: list[Features],
    ) -> Iterator[dict[View, Pixels]]:
        """Yield each usable image and append to `appearances`. Add the rest to `skip_reasons`."""
        views_by_decoding = group_by_decoding(self.views)
        first_decoding = self.decodings[0]

        def prepare_scan(
            source: ImageSource, scan: Scan
        ) -> tuple[dict[View, Pixels], list[Features]]:
            if scan.non_scan_reason:
                raise NotAnImageError(scan.non_scan_reason)
            if source.slice is not None and scan.is_blank:
                raise NotAnImageError("its slices are blank")
            features = [compute_appearance(scan.pixels)] if scan.decoding == first_decoding else []
            return prepare_views(scan.pixels, views_by_decoding[scan.decoding]), features

        streams = [
            map_sources(prepare_scan, sources, count_usable_cpus(), decoding)
            for decoding in views_by_decoding
        ]
        for source, *results in zip(sources, *streams, strict=True):
            if errors := [result for result in results if isinstance(result, UnreadableImageError)]:
                skip_reasons[source] = str(errors[0])
                continue
            images: dict[View, Pixels] = {}
            for prepared_images, features in results:
                images |= prepared_images
                appearances += features
            yield images
