"""The cache of a frozen network's features."""

import io
from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray

from bubblenet.data.cache.access import make_cache_directory
from bubblenet.data.cache.checksums import is_intact, write_entry
from bubblenet.files import serialize_array
from bubblenet.storage.backend import Storage
from bubblenet.tasks.feature_selection.settings import get_extractor_models
from bubblenet.train.device_cache import ImageArray
from bubblenet.train.features.extractor import FeatureExtractor, FeatureMatrix
from bubblenet.train.workload import Workload, get_weights_key

ROWS_PER_CACHE_FILE = 128  # An interruption loses the features of at most this many images.


class FeatureCache:
    """The cached features of one network for all images, independent of the split.

    On a cluster, other nodes download them from the run's storage into their local caches.
    """

    def __init__(self, workload: Workload, backbone: str, device: torch.device) -> None:
        config = workload.config
        extractor_path = workload.weight_paths[
            get_weights_key(get_extractor_models(config)[backbone])
        ]
        assert extractor_path is not None
        self.extractor_path = extractor_path
        self._image_cache = workload.data.cache
        self._backbone = backbone
        self._device = device
        self._size = config.stages.sizes[0]
        self._storage = Storage(workload.checkpoint_directory) if config.cluster.address else None
        self._name = f"features-{extractor_path.stem.removeprefix('network-')}-{self._size}"

    @cached_property
    def extractor(self) -> FeatureExtractor:
        content = self.extractor_path.read_bytes()
        extractor = FeatureExtractor.from_checkpoint(self._backbone, self._size, content)
        return extractor.to(self._device)

    def load_or_extract_features(
        self, heartbeat: Callable[[], object] = lambda: None
    ) -> FeatureMatrix:
        """Return the features of all images, downloading or extracting those not in the cache."""
        images = self._image_cache.load_images(self._size)
        directory = make_cache_directory(self._image_cache.directory, self._name)
        starts = range(0, len(images), ROWS_PER_CACHE_FILE)
        paths = {start: directory / f"{start}.npy" for start in starts}
        missing_starts = [start for start, path in paths.items() if not is_intact(path)]
        features = self._download_features() if missing_starts else None
        for start in missing_starts:
            stop = min(start + ROWS_PER_CACHE_FILE, len(images))
            if features is None:
                block = self._extract_block(images, np.arange(start, stop), heartbeat)
            else:
                block = features[start:stop]
            write_entry(paths[start], serialize_array(block))
        if features is not None:
            return features
        return np.concatenate([np.load(path) for path in paths.values()])

    def upload_features(self, features: FeatureMatrix) -> None:
        """On a cluster, write `features` to the run's storage for the other nodes."""
        if self._storage:
            self._storage.write(self._name, serialize_array(features))

    def _download_features(self) -> FeatureMatrix | None:
        content = self._storage.read(self._name) if self._storage else None
        return np.load(io.BytesIO(content)) if content else None

    def _extract_block(
        self, images: ImageArray, rows: NDArray[np.int64], heartbeat: Callable[[], object]
    ) -> FeatureMatrix:
        features = self.extractor.extract_features(images, rows, heartbeat)
        if not np.isfinite(features).all():
            raise ArithmeticError(f"backbone '{self._backbone}' returned NaN or infinite features")
        return features
