"""Subclasses of layers that train faster on a CPU, with the same results up to rounding."""

from collections.abc import Callable
from typing import Any

import torch
from timm.models._efficientnet_blocks import SqueezeExcite
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional

from bubblenet.train.kernels import weight_gradients

WeightGradientFn = Callable[[Tensor, Tensor, nn.Conv2d], Tensor]

# The largest feature maps on which each weight gradient is faster than oneDNN's, in pixels.
MAX_DENSE_AREA = 7 * 7
MAX_DEPTHWISE_AREA = 28 * 28
MAX_POINTWISE_AREA = 12 * 12
MIN_DENSE_CHANNELS = 128


def use_small_map_kernels(network: nn.Module) -> None:
    """Change the class of each supported layer. Parameters and state dicts are unchanged."""
    for module in network.modules():
        if type(module) is nn.Conv2d and _is_supported_convolution(module):
            module.__class__ = SmallMapConv
        elif type(module) is nn.SiLU:
            module.__class__ = CachedSiLU
        elif type(module) is SqueezeExcite and _has_plain_convolutions(module):
            module.__class__ = LinearSqueezeExcite


def _is_supported_convolution(conv: nn.Conv2d) -> bool:
    is_plain = conv.dilation == (1, 1) and conv.padding_mode == "zeros" and conv.bias is None
    return is_plain and conv.weight.requires_grad and not isinstance(conv.padding, str)


def _has_plain_convolutions(block: SqueezeExcite) -> bool:
    return type(block.conv_reduce) is type(block.conv_expand) is nn.Conv2d


class SmallMapConv(nn.Conv2d):
    """A convolution that selects the algorithm of its weight gradient by the input's shape."""

    def forward(self, input: Tensor) -> Tensor:
        if not torch.is_grad_enabled() or input.ndim != 4:
            return super().forward(input)
        compute_gradient = self._select_weight_gradient(input)
        if compute_gradient is None:
            return super().forward(input)
        return _Convolution.apply(input, self.weight, self, compute_gradient)

    def _select_weight_gradient(self, input: Tensor) -> WeightGradientFn | None:
        area = input.shape[2] * input.shape[3]
        if self.groups == self.in_channels == self.out_channels and area <= MAX_DEPTHWISE_AREA:
            # On a 3 x 3 kernel, oneDNN is slow only if the kernel is larger than the input.
            is_oversized = self.kernel_size == (3, 3) and min(input.shape[2:]) < 3
            if is_oversized or self.kernel_size == (5, 5):
                return weight_gradients.compute_depthwise_gradient
        if self.groups > 1 or torch.is_autocast_enabled("cpu"):
            return None
        is_pointwise = self.kernel_size == self.stride == (1, 1) and self.padding == (0, 0)
        if is_pointwise and area <= MAX_POINTWISE_AREA:
            return weight_gradients.compute_pointwise_gradient
        is_dense = self.kernel_size == (3, 3) and self.in_channels >= MIN_DENSE_CHANNELS
        if is_dense and area <= MAX_DENSE_AREA * self.stride[0] * self.stride[1]:
            return weight_gradients.compute_dense_gradient
        return None


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Tensor, conv: nn.Conv2d, compute_gradient: WeightGradientFn
    ) -> Tensor:
        ctx.save_for_backward(input, weight)
        ctx.conv = conv
        ctx.compute_gradient = compute_gradient
        return functional.conv2d(input, weight, None, conv.stride, conv.padding, 1, conv.groups)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (gradient,) = gradients
        input, weight = ctx.saved_tensors
        conv = ctx.conv
        input_gradient = None
        if ctx.needs_input_grad[0]:
            # `conv2d_input` is avoided because its input placeholder is not channels-last.
            input_gradient, _, _ = torch.ops.aten.convolution_backward(
                gradient,
                input.to(gradient.dtype),
                weight.to(gradient.dtype),
                bias_sizes=None,
                stride=conv.stride,
                padding=conv.padding,
                dilation=(1, 1),
                transposed=False,
                output_padding=(0, 0),
                groups=conv.groups,
                output_mask=(True, False, False),
            )
        # Under autocast, `gradient` has 16 bits and `weight` has 32.
        weight_gradient = ctx.compute_gradient(gradient.to(weight), input.to(weight), conv)
        return input_gradient, weight_gradient, None, None


class CachedSiLU(nn.SiLU):
    """SiLU that saves its derivative, so that the backward pass evaluates no exponential."""

    def forward(self, input: Tensor) -> Tensor:
        # In 16 bits, the rounding errors of the separate operations would accumulate.
        if input.requires_grad and input.dtype == torch.float32:
            return _SiLU.apply(input, self.inplace)
        return super().forward(input)


class _SiLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, inplace: bool) -> Tensor:
        sigmoid = input.sigmoid()
        if inplace:
            ctx.mark_dirty(input)
        output = input.mul_(sigmoid) if inplace else input * sigmoid
        # The derivative is sigmoid + output * (1 - sigmoid).
        ctx.save_for_backward(sigmoid.lerp_(sigmoid.new_ones(()), output))
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        (derivative,) = ctx.saved_tensors
        return derivative * gradients[0], None


class LinearSqueezeExcite(SqueezeExcite):
    """timm's squeeze-and-excitation, with matrix products for its convolutions over one pixel."""

    def forward(self, x: Tensor) -> Tensor:
        if x.dtype == torch.float16:  # The sum could overflow.
            return super().forward(x)
        # Unlike that of `mean`, the gradient of `sum` is a view and allocates no feature map.
        pooled = x.sum((2, 3)) / (x.shape[2] * x.shape[3])
        hidden = self.act1(_apply_linear(self.conv_reduce, pooled))
        return x * self.gate(_apply_linear(self.conv_expand, hidden))[:, :, None, None]


def _apply_linear(conv: nn.Conv2d, input: Tensor) -> Tensor:
    # The permutation gives the gradient the channels-last strides that DDP expects.
    return functional.linear(input, conv.weight.permute(0, 2, 3, 1).flatten(1), conv.bias)
