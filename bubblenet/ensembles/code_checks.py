"""Checks that a custom network computes the same function as it did in training."""

import hashlib
import json
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from bubblenet.config.schema import MODEL_OPTION_PREFIX
from bubblenet.config.sections.training import Model
from bubblenet.errors import InputError
from bubblenet.storage.directories import JOURNAL_FILE_NAME
from bubblenet.storage.events import NETWORK_CODE_KEY, RunStarted
from bubblenet.train.features.extractor import FeatureExtractor
from bubblenet.train.models.classifier import Classifier
from bubblenet.train.models.custom_network import compute_code_digest

PROBE_RELATIVE_TOLERANCE = 3e-4  # float32 kernels differ by about 1e-6 between machines.
PROJECTION_COUNT = 8


@torch.no_grad()
def compute_probe(network: Classifier, size: int) -> list[float]:
    """Compute random projections of the network's features for two fixed images, on the CPU."""
    # Unlike that of `default_rng`, this stream is stable across numpy versions.
    generator = np.random.RandomState(0)
    low_resolution = torch.from_numpy(generator.rand(2, 3, 6, 6)).float()
    noise = torch.from_numpy(generator.rand(2, 3, size, size)).float()
    images = 0.8 * functional.interpolate(low_resolution, size, mode="bilinear") + 0.2 * noise
    features = network.eval().compute_pooled_features(images).double().numpy()
    return (features @ generator.randn(features.shape[1], PROJECTION_COUNT)).ravel().tolist()


def are_probes_equal(actual: list[float], expected: list[float]) -> bool:
    difference = np.linalg.norm(np.subtract(actual, expected))
    return bool(difference <= PROBE_RELATIVE_TOLERANCE * np.linalg.norm(expected))


def check_extractor(
    load_extractor: Callable[[], FeatureExtractor],
    backbone: str,
    size: int,
    file_name: str,
    content: bytes,
) -> None:
    """Raise InputError unless the extractor's output matches the digest in `file_name`.

    That digest covers `backbone`, the norm of the output for a fixed image, and `content`.
    """

    @torch.no_grad()
    def compute_norm() -> float:
        image = torch.linspace(0, 1, size**2).view(1, 1, size, size)
        return float(load_extractor()(image).double().norm())

    norm = compute_norm()
    # The digest uses 4 significant digits, which another machine may round differently.
    for rounded_norm in {f"{norm * (1 + step * 1e-4):.4g}" for step in (-1, 0, 1)}:
        digest = hashlib.sha256(f"{backbone} {rounded_norm}".encode() + content).hexdigest()
        if digest[:24] in file_name:
            return
    if norm == compute_norm():  # The output of a non-deterministic network cannot be compared.
        raise create_changed_code_error(backbone)


def check_against_journal(model: Model, class_count: int, run_directory: Path) -> None:
    """Raise InputError if a member without a probe differs from its run's code digest.

    The check is skipped without the journal, and under another version of torch, whose seeded
    initial weights may differ.
    """
    settings = _read_run_settings(run_directory)
    if not settings.get(NETWORK_CODE_KEY):
        return
    option_space = {
        key.removeprefix(MODEL_OPTION_PREFIX): parameter
        for key, parameter in settings["search.space"].items()
        if MODEL_OPTION_PREFIX in key
    }
    if any(parameter["when"] for parameter in option_space.values()):
        return
    # The run computed a digest for each fixed member, or one for the first value of each option.
    if not settings.get("ensemble.fixed"):
        first_options = {
            name: parameter["values"][0] if parameter["values"] else parameter["low"]
            for name, parameter in option_space.items()
        }
        model = model.model_copy(update={"options": model.options | first_options})
    # A code digest is the digest of the layers, optionally followed by the norm of an output.
    code_digest = compute_code_digest(model, class_count, settings["stages.sizes"][0])
    layers_digest, *norms = code_digest.split()
    stored_digests = [digest.split() for digest in settings[NETWORK_CODE_KEY]]
    expected_norms = [
        fields[1] for fields in stored_digests if fields[0] == layers_digest and len(fields) > 1
    ]
    if norms and expected_norms and norms[0] not in expected_norms:
        raise create_changed_code_error(model.backbone)


def create_changed_code_error(backbone: str) -> InputError:
    return InputError(
        f"The outputs of '{backbone}' differ from those in training: a layer's arguments or the "
        "forward method changed. Restore its code, or train a new model."
    )


def _read_run_settings(run_directory: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, KeyError):
        summary = json.loads((run_directory / "summary.json").read_bytes())
        if summary["versions"]["torch"] == version("torch"):
            with (run_directory / JOURNAL_FILE_NAME).open("rb") as file:
                return RunStarted.model_validate_json(file.readline()).settings
    return {}
