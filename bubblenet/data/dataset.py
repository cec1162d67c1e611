"""Types for the split data set, which hide the test labels until the final evaluation."""

from collections.abc import Callable, Sequence, Sized
from dataclasses import dataclass
from typing import Generic, NoReturn, TypeVar

import numpy as np
from numpy.typing import NDArray

from bubblenet.data.cache.image_cache import ImageCache
from bubblenet.data.manifest import Sample, SplitName


@dataclass(frozen=True)
class Subset:
    """The images of one split."""

    rows: NDArray[np.int64]  # Row indices into the image cache.
    labels: NDArray[np.int64]  # Class indices.
    groups: NDArray[np.int64]  # Patient indices, starting at 0.

    def __len__(self) -> int:
        return len(self.rows)


@dataclass(frozen=True)
class TrainValData:
    """The training and validation splits: the only data for search, training and ensembling."""

    cache: ImageCache
    classes: list[str]
    train: Subset
    val: Subset


@dataclass(frozen=True)
class TestSet:
    """The test split, with the manifest sample of each image."""

    rows: list[Sample]
    subset: Subset

    def __len__(self) -> int:
        return len(self.rows)


Content = TypeVar("Content", bound=Sized)


class SealedTestSet(Generic[Content]):
    """A test set that exposes only its length until `open` is called, which records the access."""

    def __init__(self, content: Content) -> None:
        self.__content = content

    def __len__(self) -> int:
        return len(self.__content)

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "SealedTestSet cannot be pickled: the test set stays in the driver process."
        )

    def open(self, record_access: Callable[[], None]) -> Content:
        """Call `record_access`, then return the test set."""
        record_access()
        return self.__content


def seal_test_set(
    samples: Sequence[Sample], cache: ImageCache
) -> tuple[TrainValData, SealedTestSet[TestSet]]:
    """Separate the training and validation data from a sealed test set.

    `samples` must correspond to the rows of `cache`, in order.
    """
    classes = sorted({sample.label for sample in samples if sample.split == "train"})
    class_indices = {label: index for index, label in enumerate(classes)}

    def create_subset(split: SplitName) -> Subset:
        indices = [index for index, sample in enumerate(samples) if sample.split == split]
        labels = [class_indices[samples[index].label] for index in indices]
        _, groups = np.unique([samples[index].group for index in indices], return_inverse=True)
        return Subset(np.array(indices, dtype=np.int64), np.array(labels, dtype=np.int64), groups)

    test_subset = create_subset("test")
    test_set = TestSet([samples[index] for index in test_subset.rows], test_subset)
    train_val_data = TrainValData(cache, classes, create_subset("train"), create_subset("val"))
    return train_val_data, SealedTestSet(test_set)
