"""Operator fusion on a CPU: convolution, eval-mode BatchNorm and activation in one oneDNN call.

Only `forward` is overridden, on the instances, so parameters and state dicts are unchanged.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from timm.layers import BatchNormAct2d, Conv2dSame, ConvNormAct, pad_same
from timm.models import _efficientnet_blocks as blocks
from timm.models import efficientnet, mobilenetv3, resnet
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from bubblenet.train.kernels.cpu_layers import CachedSiLU, SmallMapConv

CONVOLUTION_TYPES = (nn.Conv2d, Conv2dSame, SmallMapConv)
NORM_TYPES = (nn.BatchNorm2d, BatchNormAct2d)
MAX_PACKED_SHAPES = 2  # A full batch, and a remainder.
# For each parent type, the children that its `forward` calls once, consecutively, and without
# reading the intermediate results. Subclasses do not match, since they may override `forward`.
FUSIBLE_CHILDREN: dict[type[nn.Module], list[str]] = {
    ConvNormAct: ["conv bn"],
    blocks.ConvBnAct: ["conv bn1"],
    blocks.DepthwiseSeparableConv: ["conv_dw bn1", "conv_pw bn2"],
    blocks.EdgeResidual: ["conv_exp bn1", "conv_pwl bn2"],
    blocks.InvertedResidual: ["conv_pw bn1", "conv_dw bn2", "conv_pwl bn3"],
    efficientnet.EfficientNet: ["conv_stem bn1", "conv_head bn2"],
    mobilenetv3.MobileNetV3: ["conv_stem bn1"],
    resnet.BasicBlock: ["conv1 bn1", "conv2 bn2", "downsample.0 downsample.1"],
    resnet.Bottleneck: ["conv1 bn1", "conv2 bn2", "conv3 bn3", "downsample.0 downsample.1"],
    resnet.ResNet: ["conv1 bn1"],
}
# oneDNN's post-operation, and its scalar arguments.
POST_OPERATIONS: dict[type[nn.Module], tuple[str, list[float]]] = {
    CachedSiLU: ("swish", []),
    nn.Hardswish: ("hardswish", []),
    nn.ReLU: ("relu", []),
    nn.ReLU6: ("hardtanh", [0.0, 6.0]),
    nn.SiLU: ("swish", []),
}


def fuse_convolutions(network: nn.Module) -> list[nn.Module]:
    """Fuse each convolution and BatchNorm whose weights are constant, and return those modules.

    They are constant if they are frozen, or if gradients are disabled. They must not be modified
    while they are fused.
    """
    fused: list[nn.Module] = []
    for conv, norm in _find_fusible_pairs(network):
        parameters = [*conv.parameters(), *norm.parameters()]
        requires_grad = any(parameter.requires_grad for parameter in parameters)
        is_trained = torch.is_grad_enabled() and requires_grad
        if conv.weight.is_cpu and not is_trained and "forward" not in vars(conv):
            vars(conv)["forward"] = FusedConvolution(conv, norm)
            vars(norm)["forward"] = _return_input
            fused += [conv, norm]
    return fused


@contextmanager
def fuse_for_inference(network: nn.Module) -> Iterator[None]:
    """Disable gradients, and fuse the remaining convolutions until the context exits."""
    with torch.no_grad():
        fused = fuse_convolutions(network)
        try:
            yield
        finally:
            for module in fused:
                del module.forward


class FusedConvolution:
    """Computes `norm(conv(input))`, with the plain modules wherever oneDNN cannot be used."""

    def __init__(self, conv: nn.Conv2d, norm: nn.BatchNorm2d) -> None:
        self._conv = conv
        self._norm = norm
        self._activation = norm.act if isinstance(norm, BatchNormAct2d) else nn.Identity()
        self._packed: dict[tuple[torch.dtype, torch.Size], tuple[Tensor, Tensor]] = {}

    def __call__(self, input: Tensor) -> Tensor:
        conv = self._conv
        dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else input.dtype
        if self._norm.training or input.requires_grad or not supports_onednn(dtype):
            self._packed.clear()  # BatchNorm may update its statistics.
            return type(self._norm).forward(self._norm, type(conv).forward(conv, input))
        if isinstance(conv, Conv2dSame):
            input = pad_same(input, list(conv.kernel_size), list(conv.stride), list(conv.dilation))
        geometry = (conv.padding, conv.stride, conv.dilation, conv.groups)
        # The packed layout depends on the shape. A mismatch costs a reorder in every call.
        key = (dtype, input.shape)
        if key not in self._packed:
            if len(self._packed) == MAX_PACKED_SHAPES:
                self._packed.clear()
            weight, bias = (tensor.to(dtype) for tensor in self._fold_weights())
            weight = torch.ops.mkldnn._reorder_convolution_weight(weight, *geometry, input.shape)
            self._packed[key] = (weight, bias)
        operation, scalars = POST_OPERATIONS.get(type(self._activation), ("none", []))
        output = torch.ops.mkldnn._convolution_pointwise(
            input.to(dtype), *self._packed[key], *geometry, operation, scalars, ""
        )
        return self._activation(output) if operation == "none" else output

    def _fold_weights(self) -> tuple[Tensor, Tensor]:
        conv = self._conv
        norm = self._norm
        assert norm.running_mean is not None and norm.running_var is not None
        statistics = (norm.running_mean, norm.running_var, norm.eps)
        weight, bias = fuse_conv_bn_weights(
            conv.weight, conv.bias, *statistics, norm.weight, norm.bias
        )
        return weight.detach(), bias.detach()


def supports_onednn(dtype: torch.dtype) -> bool:
    """Return whether oneDNN is enabled and supports `dtype` on this processor."""
    if not (torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled):
        return False
    if dtype == torch.bfloat16:
        return torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return dtype == torch.float32


def _find_fusible_pairs(network: nn.Module) -> Iterator[tuple[Any, Any]]:
    for parent in network.modules():
        for names in FUSIBLE_CHILDREN.get(type(parent), []):
            try:
                conv, norm = map(parent.get_submodule, names.split())
            except AttributeError:  # The layer is optional.
                continue
            if (
                type(conv) in CONVOLUTION_TYPES
                and type(norm) in NORM_TYPES
                and norm.track_running_stats
            ):
                yield conv, norm


def _return_input(input: Tensor) -> Tensor:
    return input
