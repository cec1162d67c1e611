"""Bypass cuDNN for channels-last depthwise convolutions.

cuDNN compiles a kernel for each such layer at each input shape, in each process: 5 to 8 s for
EfficientNet-b0 on an H100.
"""

import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

logger = logging.getLogger(__name__)

MAX_ELEMENTS = 2**30  # The Triton kernels index with 32 bits.

Size2d = int | Sequence[int]


def reroute_depthwise_convolutions(device: torch.device) -> AbstractContextManager[Any]:
    """Return a context that runs depthwise convolutions in Triton or the contiguous layout."""
    if device.type != "cuda" or torch.compiler.is_compiling():
        return nullcontext()
    return DepthwiseMode(load_triton_kernels(device))


@cache
def load_triton_kernels(device: torch.device) -> ModuleType | None:
    """Import and verify the kernels.

    Returns None if Triton is missing, finds no C compiler, or fails on this GPU.
    """
    try:
        from bubblenet.train.kernels import depthwise_kernels

        _verify_kernels(depthwise_kernels, device)
    except Exception as error:
        logger.info("Depthwise convolutions use the contiguous layout; Triton failed: %s", error)
        return None
    return depthwise_kernels


@torch.inference_mode(False)
@torch.enable_grad()
def _verify_kernels(kernels: ModuleType, device: torch.device) -> None:
    """Raise unless the output and both gradients of a small layer equal torch's on the CPU."""
    generator = torch.Generator().manual_seed(0)
    channel_count = kernels.CHANNEL_BLOCK + kernels.CHANNEL_ALIGNMENT
    images = torch.randn(3, 9, 10, channel_count, generator=generator).permute(0, 3, 1, 2)
    weight = torch.randn(channel_count, 1, 3, 3, generator=generator)

    def compute_output_and_gradients(
        convolve: Callable[..., Tensor], *tensors: Tensor
    ) -> list[Tensor]:
        inputs = [tensor.detach().requires_grad_() for tensor in tensors]
        output = convolve(*inputs, stride=2, padding=1)
        gradients = torch.autograd.grad(output, inputs, output)
        return [tensor.cpu() for tensor in (output, *gradients)]

    def convolve_with_triton(*inputs: Tensor, stride: int, padding: int) -> Tensor:
        return kernels.DepthwiseConvolution.apply(*inputs, stride, padding)

    torch.testing.assert_close(
        compute_output_and_gradients(convolve_with_triton, images.to(device), weight.to(device)),
        compute_output_and_gradients(partial(torch.conv2d, groups=channel_count), images, weight),
        atol=1e-3,
        rtol=1e-3,
    )


class DepthwiseMode(TorchFunctionMode):
    """Intercepts `torch.conv2d`, which also covers timm's and custom subclasses of Conv2d."""

    def __init__(self, kernels: ModuleType | None) -> None:
        super().__init__()
        self._kernels = kernels

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.conv2d:
            return self._dispatch_convolution(*args, **kwargs)
        return func(*args, **kwargs)

    def _dispatch_convolution(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Size2d = 1,
        padding: Any = 0,
        dilation: Size2d = 1,
        groups: int = 1,
    ) -> Tensor:
        options = (bias, stride, padding, dilation, groups)
        is_depthwise = groups > 1 and weight.shape[:2] == (groups, 1)
        if not is_depthwise or not input.is_contiguous(memory_format=torch.channels_last):
            return torch.conv2d(input, weight, *options)

        kernel_size = _to_scalar_size(weight.shape[2:])
        scalar_stride = _to_scalar_size(stride)
        scalar_padding = _to_scalar_size(padding)
        if (
            self._kernels is None
            or None in (kernel_size, scalar_stride, scalar_padding)
            or _to_scalar_size(dilation) != 1
            or input.shape[1] != groups
            or groups % self._kernels.CHANNEL_ALIGNMENT
            or input.numel() > MAX_ELEMENTS
        ):
            # The strides of the weight select the layout too.
            weight = weight.flatten().view(weight.shape)
            outputs = torch.conv2d(input.contiguous(), weight, *options)
            return outputs.contiguous(memory_format=torch.channels_last)

        if torch.is_autocast_enabled(input.device.type):
            input = input.to(torch.get_autocast_dtype(input.device.type))
        outputs = self._kernels.DepthwiseConvolution.apply(
            input, weight, scalar_stride, scalar_padding
        )
        return outputs if bias is None else outputs + bias.to(outputs.dtype)[:, None, None]


def _to_scalar_size(size: Size2d | str) -> int | None:
    """Return the common value of both dimensions, or None if there is none."""
    if isinstance(size, int):
        return size
    return None if isinstance(size, str) or size[0] != size[-1] else size[0]
