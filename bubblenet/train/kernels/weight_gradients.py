"""Weight gradients of convolutions on a CPU, for the shapes at which oneDNN is slow.

Each function takes the gradient of the convolution's output, its input and the module. Tensors
have the shape (batch, channels, height, width), and are fastest in the channels-last layout.
"""

from functools import lru_cache

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.grad import conv2d_weight

MAX_STRIP_WIDTH = 3  # oneDNN's fast depthwise weight gradient takes no wider kernel.


def compute_pointwise_gradient(gradient: Tensor, input: Tensor, conv: nn.Conv2d) -> Tensor:
    """Compute one matrix product over the batch. oneDNN processes one image at a time."""
    outputs = gradient.permute(0, 2, 3, 1).flatten(0, 2)
    inputs = input.permute(0, 2, 3, 1).flatten(0, 2)
    return _view_as_weight(outputs.T @ inputs, conv)


def compute_dense_gradient(gradient: Tensor, input: Tensor, conv: nn.Conv2d) -> Tensor:
    """Compute one matrix product with the unfolded input (im2col)."""
    kernel_size = conv.kernel_size[0]
    pad_y, pad_x = map(int, conv.padding)
    padded = functional.pad(input.permute(0, 2, 3, 1), (0, 0, pad_x, pad_x, pad_y, pad_y))
    windows = padded.unfold(1, kernel_size, conv.stride[0]).unfold(2, kernel_size, conv.stride[1])
    windows = windows.movedim(3, -1)
    outputs = gradient.permute(0, 2, 3, 1).flatten(0, 2)
    return _view_as_weight(outputs.T @ windows.reshape(len(outputs), -1), conv)


def compute_depthwise_gradient(gradient: Tensor, input: Tensor, conv: nn.Conv2d) -> Tensor:
    """Compute the gradient from Gram matrices for a small input, and otherwise in strips."""
    # oneDNN's fast implementation also needs an input at least as large as the kernel.
    if max(input.shape[2:]) < conv.kernel_size[0]:
        return _reduce_gram_matrices(gradient, input, conv)
    return _concatenate_strips(gradient, input, conv)


def _reduce_gram_matrices(gradient: Tensor, input: Tensor, conv: nn.Conv2d) -> Tensor:
    """Correlate every output position with every input position, and sum the pairs of each tap."""
    outputs = gradient.contiguous().flatten(2).permute(1, 2, 0)
    inputs = input.contiguous().flatten(2).transpose(0, 1)
    taps = _build_tap_matrix(*input.shape[2:], conv.kernel_size, conv.padding, conv.stride)
    return _view_as_weight(torch.bmm(outputs, inputs).flatten(1) @ taps.to(input), conv)


@lru_cache
def _build_tap_matrix(
    height: int,
    width: int,
    kernel_size: tuple[int, int],
    padding: tuple[int, int],
    stride: tuple[int, int],
) -> Tensor:
    """Return a row per (output, input) position pair, with a 1 at the tap that connects them."""
    impulses = torch.eye(height * width).view(-1, 1, height, width)
    windows = functional.unfold(impulses, kernel_size, padding=padding, stride=stride)
    return windows.permute(2, 0, 1).flatten(0, 1)


def _concatenate_strips(gradient: Tensor, input: Tensor, conv: nn.Conv2d) -> Tensor:
    """Compute up to `MAX_STRIP_WIDTH` columns of the kernel at a time, from a shifted input."""
    height, width = conv.kernel_size
    pad_y, pad_x = map(int, conv.padding)
    strips = []
    for start in range(0, width, MAX_STRIP_WIDTH):
        end = min(start + MAX_STRIP_WIDTH, width)
        shifted = functional.pad(input, (pad_x - start, pad_x - (width - end)))
        shape = (conv.groups, 1, height, end - start)
        strips.append(
            conv2d_weight(shifted, shape, gradient, conv.stride, (pad_y, 0), 1, conv.groups)
        )
    return _view_as_weight(torch.cat(strips, dim=3).flatten(1), conv)


def _view_as_weight(gradient: Tensor, conv: nn.Conv2d) -> Tensor:
    """Reshape to the strides of a channels-last weight, which DDP compares even for sizes of 1."""
    return gradient.reshape(conv.out_channels, *conv.kernel_size, -1).permute(0, 3, 1, 2)
