"""Serialize a network's weights in the safetensors format, with a CRC-32 checksum."""

import json
import zlib
from collections.abc import Mapping

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor, nn

HEADER_LENGTH_BYTES = 8  # A safetensors file starts with the length of its JSON header.


class CorruptCheckpointError(Exception):
    """A checkpoint is missing, cannot be parsed, or fails its checksum."""


def serialize_checkpoint(network: nn.Module) -> bytes:
    """Return the state dict of `network` as the content of a safetensors file."""
    # The tensors are copied, since safetensors rejects channels-last and tied tensors.
    state = {
        name: tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, tensor in network.state_dict().items()
    }
    return safetensors.torch.save(state, {"crc32": _compute_checksum(state)})


def deserialize_checkpoint(content: bytes | None) -> dict[str, Tensor]:
    """Return the state dict in `content`, which is None for a missing file.

    Raises:
        CorruptCheckpointError: If `content` is None or invalid.
    """
    if content is None:
        raise CorruptCheckpointError("the checkpoint file is missing")
    try:
        state = safetensors.torch.load(content)
    except SafetensorError as error:
        raise CorruptCheckpointError(str(error)) from None
    header_length = int.from_bytes(content[:HEADER_LENGTH_BYTES], "little")
    header = json.loads(content[HEADER_LENGTH_BYTES : HEADER_LENGTH_BYTES + header_length])
    if header.get("__metadata__", {}).get("crc32") != _compute_checksum(state):
        raise CorruptCheckpointError("the checkpoint's CRC-32 checksum does not match its tensors")
    return state


def _compute_checksum(state: Mapping[str, Tensor]) -> str:
    checksum = 0
    for name in sorted(state):
        checksum = zlib.crc32(name.encode(), checksum)
        checksum = zlib.crc32(state[name].reshape(-1).view(torch.uint8).numpy().data, checksum)
    return f"{checksum:08x}"
