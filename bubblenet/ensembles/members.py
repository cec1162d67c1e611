"""Ensemble members: fine-tuned networks, and classifiers on the features of frozen networks."""

from abc import abstractmethod
from collections.abc import Callable, Hashable
from functools import partial
from typing import Annotated, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, field_validator

from bubblenet.config.sections.preprocess import Preprocess
from bubblenet.config.sections.training import Model
from bubblenet.data.imaging.decode_settings import Decoding
from bubblenet.data.imaging.images import Pixels
from bubblenet.data.imaging.views import View
from bubblenet.ensembles import code_checks
from bubblenet.metrics.scores import Probabilities
from bubblenet.storage.stages import StageFiles, get_checkpoint_name
from bubblenet.storage.stored_model import StoredModel, store_as
from bubblenet.train import checkpoints
from bubblenet.train.features.extractor import FeatureExtractor
from bubblenet.train.features.model import FeatureModel
from bubblenet.train.models.classifier import Classifier
from bubblenet.train.models.custom_network import check_layers
from bubblenet.train.models.predictor import Predictor, select_prediction_device

FileReader = Callable[[str], bytes]  # Returns the content of a bundle's file, given its name.
MemberCache = dict[Any, Any]  # Feature extractors and features that members have in common.


class Member(StoredModel):
    """The stored description of one model in an ensemble.

    Attributes:
        run: The index of its run, in an ensemble of several runs.
        trial: The trial that trained it.
        stage: The stage of its checkpoint.
        size: The side length of its input images, in pixels.
        flip_tta: Whether it averages its predictions for an image and its horizontal flip.
        preprocess: The preprocessing of its input images.
    """

    run: int = 0
    trial: int
    stage: int
    size: int
    flip_tta: Annotated[bool, store_as("mirrored")] = False
    preprocess: Preprocess

    @field_validator("preprocess", mode="before")
    @classmethod
    def _set_default_version(cls, value: Any) -> Any:
        """Default to version 1 for members that were stored without `preprocess.version`."""
        return {"version": 1, **value} if isinstance(value, dict) else value

    @property
    def decoding(self) -> Decoding:
        return Decoding.from_settings(self.preprocess)

    @property
    def file_name(self) -> str:
        return f"member-{self.run}-{self.trial}-{self.stage}.safetensors"

    @property
    def view(self) -> View:
        return self.preprocess, self.size

    @property
    def forward_pass_key(self) -> Hashable:
        """A key that is equal for members that use the same forward pass."""
        return self.file_name

    @property
    @abstractmethod
    def name(self) -> str:
        """The display name of the member's architecture."""

    @abstractmethod
    def load_network(
        self, class_count: int, read_file: FileReader, cache: MemberCache
    ) -> Predictor:
        """Load the network from a bundle's files onto the prediction device."""

    def predict_probabilities(
        self, network: Predictor, images: Pixels, rows: NDArray[np.int64], cache: MemberCache
    ) -> Probabilities:
        """Compute class probabilities for `rows` of `images`. `cache` is specific to both."""
        return network.predict_probabilities(images, rows, self.flip_tta)

    def with_probe(self, class_count: int, stage_files: StageFiles) -> Self:
        """Return a copy that records a custom network's output, to detect later code changes."""
        return self

    def read_files(self, stage_files: StageFiles) -> dict[str, bytes]:
        """Read the member's bundle files, by name, from the checkpoints of its run.

        Raises:
            CorruptCheckpointError: A checkpoint is missing or corrupt.
        """
        checkpoint_name = get_checkpoint_name(self.trial, self.stage)
        return {self.file_name: read_verified_checkpoint(stage_files, checkpoint_name)}


class FineTunedMember(Member):
    """A network that was trained end to end.

    Attributes:
        model: The settings of the architecture.
        layers_digest: For a custom network, a digest of its layers.
        probe: For a deterministic custom network, its output for fixed images.
    """

    kind: Literal["fine_tuned"] = "fine_tuned"
    model: Model
    layers_digest: Annotated[str | None, store_as("layers")] = None
    probe: list[float] | None = None

    @property
    def name(self) -> str:
        return self.model.backbone

    def load_network(
        self, class_count: int, read_file: FileReader, cache: MemberCache
    ) -> Predictor:
        network = self.load_classifier(class_count, read_file(self.file_name))
        return network.to(select_prediction_device())

    def load_classifier(self, class_count: int, checkpoint: bytes | None) -> Classifier:
        """Load `checkpoint` on the CPU. Raise InputError if a custom network's code has changed."""
        network = Classifier(self.model, class_count, self.size, initialize=False)
        if self.layers_digest:
            check_layers(network.backbone, self.name, self.layers_digest)
        network.load_state_dict(checkpoints.deserialize_checkpoint(checkpoint))
        if self.probe:
            probe = code_checks.compute_probe(network, self.size)
            if not code_checks.are_probes_equal(probe, self.probe):
                raise code_checks.create_changed_code_error(self.name)
        return network

    def with_probe(self, class_count: int, stage_files: StageFiles) -> Self:
        if not self.model.is_custom:
            return self
        checkpoint = self.read_files(stage_files)[self.file_name]
        probe, repeated_probe = (
            code_checks.compute_probe(self.load_classifier(class_count, checkpoint), self.size)
            for _ in range(2)
        )
        is_deterministic = code_checks.are_probes_equal(probe, repeated_probe)
        return self.model_copy(update={"probe": probe}) if is_deterministic else self


class FeatureMember(Member):
    """A classifier on the features of frozen networks.

    An extractor that several members use is stored once, and runs once for each image.

    Attributes:
        extractors: The file name of each extractor's weights, by backbone.
        classifier: The name of the classifier.
        kernel: The classifier's kernel, if it is an SVM.
    """

    kind: Literal["on_features"] = "on_features"
    extractors: dict[str, Annotated[str, Field(pattern=r"^network-\w+\.safetensors$")]]
    classifier: str
    kernel: str

    @property
    def name(self) -> str:
        return f"{self.classifier} on {' + '.join(self.extractors)}"

    @property
    def forward_pass_key(self) -> Hashable:
        return self.view, *self.extractors.values()

    def load_network(
        self, class_count: int, read_file: FileReader, cache: MemberCache
    ) -> Predictor:
        # This imports scikit-learn, which other members do not need.
        from bubblenet.train.features.heads import get_head_type

        for backbone, file_name in self.extractors.items():
            if (file_name, self.size) not in cache:
                cache[file_name, self.size] = self._load_extractor(backbone, file_name, read_file)
        state = checkpoints.deserialize_checkpoint(read_file(self.file_name))
        head = get_head_type(self.classifier, self.kernel)(state, self.kernel)
        extractors = [cache[file_name, self.size] for file_name in self.extractors.values()]
        return FeatureModel(extractors, head).to(select_prediction_device())

    def predict_probabilities(
        self, network: Predictor, images: Pixels, rows: NDArray[np.int64], cache: MemberCache
    ) -> Probabilities:
        assert isinstance(network, FeatureModel)
        for extractor in network.extractors:
            if (extractor, self.view) not in cache:
                cache[extractor, self.view] = extractor.extract_features(images, rows)  # type: ignore[operator]
        features = np.hstack([cache[extractor, self.view] for extractor in network.extractors])
        return network.head.predict_probabilities(features)

    def read_files(self, stage_files: StageFiles) -> dict[str, bytes]:
        files = super().read_files(stage_files)
        for file_name in self.extractors.values():
            files[file_name] = read_verified_checkpoint(stage_files, file_name)
        return files

    def _load_extractor(
        self, backbone: str, file_name: str, read_file: FileReader
    ) -> FeatureExtractor:
        content = read_file(file_name)
        load_extractor = partial(FeatureExtractor.from_checkpoint, backbone, self.size, content)
        extractor = load_extractor()
        if Model(backbone=backbone).is_custom:
            code_checks.check_extractor(load_extractor, backbone, self.size, file_name, content)
        return extractor


AnyMember = Annotated[FineTunedMember | FeatureMember, Field(discriminator="kind")]


def read_verified_checkpoint(stage_files: StageFiles, name: str) -> bytes:
    """Read a checkpoint. Raise CorruptCheckpointError if it is missing or cannot be parsed."""
    content = stage_files.checkpoints.read(name)
    checkpoints.deserialize_checkpoint(content)
    assert content is not None
    return content
