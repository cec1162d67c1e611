"""Export of a bundle as one ONNX graph, which is verified against torch before it is saved."""

import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from bubblenet.data.imaging.images import Pixels
from bubblenet.ensembles.bundle import Bundle
from bubblenet.errors import InputError, RunError
from bubblenet.files import replace_atomically

MAX_PROBABILITY_DIFFERENCE = 1e-3
INPUT_LAYOUT = "uint8 (batch, size, size, RGB), with grey repeated three times"
# The two sizes differ, to verify that the batch dimension is dynamic.
TRACING_BATCH_SIZE = 2
VERIFICATION_BATCH_SIZE = 3


class _EnsembleModule(nn.Module):
    """All members and the combiner as one module, which takes an image batch for each view."""

    def __init__(self, bundle: Bundle) -> None:
        super().__init__()
        self.networks = nn.ModuleList(bundle.networks)
        self._metadata = bundle.metadata
        self._input_indices = [bundle.views.index(member.view) for member in self._metadata.members]

    def forward(self, images: list[Tensor]) -> Tensor:
        member_probabilities = []
        for network, member, input_index in zip(
            self.networks, self._metadata.members, self._input_indices, strict=True
        ):
            batch = images[input_index].permute(0, 3, 1, 2) / 255
            logits = network.compute_logits(batch, member.flip_tta)  # type: ignore[operator]
            member_probabilities.append(logits.softmax(1))
        return self._metadata.combiner.apply(torch.stack(member_probabilities))


def export_onnx(bundle: Bundle, path: Path) -> float:
    """Write `bundle` to `path`, and return the largest probability difference from torch.

    Raises:
        InputError: The ONNX packages are not installed.
        RunError: A network cannot be exported, or ONNX Runtime's output differs from torch's.
    """
    if not all(map(find_spec, ("onnx", "onnxruntime", "onnxscript"))):
        raise InputError("Export requires the ONNX packages: pip install 'bubblenet[onnx]'.")
    import onnxruntime
    from onnxscript.ir.passes.common import ClearMetadataAndDocStringPass

    input_names = [f"images_{index}" for index in range(len(bundle.views))]
    batches = [_generate_test_images(size) for _, size in bundle.views]
    module = _EnsembleModule(bundle).cpu().eval()
    expected = bundle.compute_probabilities(
        dict(zip(bundle.views, batches, strict=True)), np.arange(VERIFICATION_BATCH_SIZE)
    )
    batch_dimension = torch.export.Dim("batch")
    try:
        with _suppress_warnings():
            program = torch.onnx.export(
                module,
                ([torch.from_numpy(batch[:TRACING_BATCH_SIZE]) for batch in batches],),
                input_names=input_names,
                output_names=["probabilities"],
                dynamic_shapes=([{0: batch_dimension}] * len(batches),),
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        raise RunError(f"Cannot export {bundle.directory} to ONNX: {cause}") from error
    assert program is not None
    # Each node has a stack trace, which would reveal the absolute paths of the source files.
    ClearMetadataAndDocStringPass()(program.model)
    program.model.metadata_props.update(_build_metadata(bundle, input_names))
    with replace_atomically(path) as temporary_path:
        temporary_path.write_bytes(program.model_proto.SerializeToString())
        session = onnxruntime.InferenceSession(temporary_path, providers=["CPUExecutionProvider"])
        (actual,) = session.run(None, dict(zip(input_names, batches, strict=True)))
        difference = float(np.abs(actual - expected).max())
        if not difference <= MAX_PROBABILITY_DIFFERENCE:  # NaN must also fail.
            raise RunError(
                f"The ONNX and torch probabilities differ by {difference:.2g} (tolerance "
                f"{MAX_PROBABILITY_DIFFERENCE:g}), so {path} was not written."
            )
    return difference


def _build_metadata(bundle: Bundle, input_names: list[str]) -> dict[str, str]:
    inputs = {
        name: {"size": size, "preprocess": preprocess.model_dump()}
        for name, (preprocess, size) in zip(input_names, bundle.views, strict=True)
    }
    metadata = {
        "classes": bundle.classes,
        "threshold": bundle.threshold,
        "inputs": inputs,
        "layout": INPUT_LAYOUT,
    }
    return {key: json.dumps(value) for key, value in metadata.items()}


def _generate_test_images(size: int) -> Pixels:
    generator = torch.Generator().manual_seed(0)
    noise = torch.rand(VERIFICATION_BATCH_SIZE, 3, 8, 8, generator=generator)
    images = nn.functional.interpolate(noise, size, mode="bilinear")
    return (255 * images).permute(0, 2, 3, 1).byte().contiguous().numpy()


@contextmanager
def _suppress_warnings() -> Iterator[None]:
    previous_level = logging.root.manager.disable
    logging.disable(max(previous_level, logging.WARNING))
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(previous_level)
