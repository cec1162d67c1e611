"""The settings that determine a file's decoded pixels."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from bubblenet.config.sections.preprocess import Preprocess


@dataclass(frozen=True)
class Decoding:
    """The subset of `Preprocess` that the image readers use. Its `repr` is part of cache keys.

    Stored runs hold digests of decoded pixels and bundles were trained on them, so the output of
    a released version must never change.
    """

    version: int = Preprocess().version
    windows: tuple[tuple[float, float], ...] = ()  # (centre, width) pairs. Empty means automatic.

    @classmethod
    def from_settings(cls, settings: Preprocess) -> Self:
        windows = np.reshape(settings.intensity_window or (), (-1, 2)).tolist()
        return cls(settings.version, tuple(map(tuple, windows)))


DEFAULT_DECODING = Decoding()
