"""Triton kernels for depthwise convolution of channels-last CUDA tensors.

All sizes, the stride and the padding are run-time arguments, so the two kernels are compiled once
for each dtype. Triton stores the result on disk, where other processes reuse it.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

CHANNEL_ALIGNMENT = 8  # The channel count must be a multiple of this, for 16-byte loads.
PIXEL_BLOCK = 64
CHANNEL_BLOCK = 32
WEIGHT_GRADIENT_PROGRAMS = 2048  # The pixels are split until the grid has about this many.

_SHAPE_ARGUMENTS = [
    "batch_size",
    "channel_groups",
    "input_height",
    "input_width",
    "output_height",
    "output_width",
    "kernel_size",
    "stride",
    "padding",
]


@triton.jit(do_not_specialize=[*_SHAPE_ARGUMENTS, "upsampling", "direction"])
def _compute_convolution(
    inputs: tl.tensor,
    taps: tl.tensor,
    outputs: tl.tensor,
    batch_size: int,
    channel_groups: int,
    input_height: int,
    input_width: int,
    output_height: int,
    output_width: int,
    kernel_size: int,
    stride: int,
    padding: int,
    upsampling: int,
    direction: int,
    ALIGNMENT: tl.constexpr,
    PIXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """Compute a convolution (`direction` 1) or its transpose (`direction` -1).

    For the transpose, `upsampling` is the stride of the convolution. Grid axis 2 is the phase of
    an output pixel modulo `upsampling`, which selects its taps.
    """
    channel_count = channel_groups * ALIGNMENT
    channel = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    has_channel = channel < channel_count
    phase_y = tl.program_id(2) // upsampling
    phase_x = tl.program_id(2) % upsampling
    row_count = tl.cdiv(output_height, upsampling)
    column_count = tl.cdiv(output_width, upsampling)
    pixel = tl.program_id(0) * PIXELS + tl.arange(0, PIXELS)
    column = pixel % column_count
    row = pixel // column_count % row_count
    image = pixel // column_count // row_count

    total = tl.zeros((PIXELS, CHANNELS), tl.float32)
    y = row * stride - direction * ((phase_y + padding) // upsampling)
    for tap_y in range((phase_y + padding) % upsampling, kernel_size, upsampling):
        has_row = (image < batch_size) & (y >= 0) & (y < input_height)
        x = column * stride - direction * ((phase_x + padding) // upsampling)
        for tap_x in range((phase_x + padding) % upsampling, kernel_size, upsampling):
            offset = ((image * input_height + y) * input_width + x) * channel_count
            mask = (has_row & (x >= 0) & (x < input_width))[:, None] & has_channel[None, :]
            values = tl.load(inputs + offset[:, None] + channel[None, :], mask, 0.0)
            tap = taps + (tap_y * kernel_size + tap_x) * channel_count + channel
            total += values.to(tl.float32) * tl.load(tap, has_channel, 0.0)[None, :]
            x += direction
        y += direction

    y = row * upsampling + phase_y
    x = column * upsampling + phase_x
    offset = ((image * output_height + y) * output_width + x) * channel_count
    has_pixel = (image < batch_size) & (y < output_height) & (x < output_width)
    mask = has_pixel[:, None] & has_channel[None, :]
    tl.store(outputs + offset[:, None] + channel[None, :], total, mask)


@triton.jit(do_not_specialize=_SHAPE_ARGUMENTS)
def _accumulate_weight_gradient(
    inputs: tl.tensor,
    output_gradient: tl.tensor,
    partial_sums: tl.tensor,
    batch_size: int,
    channel_groups: int,
    input_height: int,
    input_width: int,
    output_height: int,
    output_width: int,
    kernel_size: int,
    stride: int,
    padding: int,
    ALIGNMENT: tl.constexpr,
    PIXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """Write `partial_sums[split, channel, tap]`. The grid axes are tap, channel block and split."""
    channel_count = channel_groups * ALIGNMENT
    tap = tl.program_id(0)
    channel = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    has_channel = channel < channel_count
    split = tl.program_id(2)
    pixel_count = batch_size * output_height * output_width

    total = tl.zeros((PIXELS, CHANNELS), tl.float32)
    for start in range(split * PIXELS, pixel_count, tl.num_programs(2) * PIXELS):
        pixel = start + tl.arange(0, PIXELS)
        batch_row = pixel // output_width
        image = batch_row // output_height
        x = (pixel - batch_row * output_width) * stride + tap % kernel_size - padding
        y = (batch_row - image * output_height) * stride + tap // kernel_size - padding
        is_inside = (y >= 0) & (y < input_height) & (x >= 0) & (x < input_width)
        mask = (is_inside & (pixel < pixel_count))[:, None] & has_channel[None, :]
        offset = ((image * input_height + y) * input_width + x) * channel_count
        values = tl.load(inputs + offset[:, None] + channel[None, :], mask, 0.0)
        gradient = output_gradient + (pixel * channel_count)[:, None] + channel[None, :]
        total += values.to(tl.float32) * tl.load(gradient, mask, 0.0).to(tl.float32)

    index = (split * channel_count + channel) * kernel_size * kernel_size + tap
    tl.store(partial_sums + index, tl.sum(total, 0), has_channel)


class DepthwiseConvolution(torch.autograd.Function):
    """A depthwise convolution of channels-last images with a square kernel.

    Call it as `apply(images, weight, stride, padding)`.
    """

    @staticmethod
    def forward(ctx: Any, images: Tensor, weight: Tensor, stride: int, padding: int) -> Tensor:
        kernel_size = weight.shape[-1]
        taps = weight.flatten(1).T.float().contiguous()
        ctx.save_for_backward(images, weight, taps)
        ctx.stride = stride
        ctx.padding = padding
        output_size = [
            (size + 2 * padding - kernel_size) // stride + 1 for size in images.shape[2:]
        ]
        return _launch_convolution(images, taps, output_size, kernel_size, stride, padding, 1, 1)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        images, weight, taps = ctx.saved_tensors
        gradient = gradient.contiguous(memory_format=torch.channels_last)
        image_gradient = None
        weight_gradient = None
        if ctx.needs_input_grad[0]:
            image_gradient = _launch_convolution(
                gradient, taps, images.shape[2:], weight.shape[-1], 1, ctx.padding, ctx.stride, -1
            )
        if ctx.needs_input_grad[1]:
            weight_gradient = _compute_weight_gradient(
                images, gradient, weight, ctx.stride, ctx.padding
            )
        return image_gradient, weight_gradient, None, None


def _launch_convolution(
    inputs: Tensor,
    taps: Tensor,
    output_size: list[int],
    kernel_size: int,
    stride: int,
    padding: int,
    upsampling: int,
    direction: int,
) -> Tensor:
    batch_size, channel_count = inputs.shape[:2]
    outputs = inputs.new_empty(batch_size, *output_size, channel_count).permute(0, 3, 1, 2)
    row_count, column_count = (triton.cdiv(size, upsampling) for size in output_size)
    grid = (
        triton.cdiv(batch_size * row_count * column_count, PIXEL_BLOCK),
        triton.cdiv(channel_count, CHANNEL_BLOCK),
        upsampling**2,
    )
    _compute_convolution[grid](
        inputs,
        taps,
        outputs,
        *_get_shape_arguments(inputs, outputs),
        kernel_size,
        stride,
        padding,
        upsampling,
        direction,
        CHANNEL_ALIGNMENT,
        PIXEL_BLOCK,
        CHANNEL_BLOCK,
    )
    return outputs


def _compute_weight_gradient(
    images: Tensor, gradient: Tensor, weight: Tensor, stride: int, padding: int
) -> Tensor:
    channel_count, _, kernel_size, _ = weight.shape
    tap_count = kernel_size**2
    block_count = triton.cdiv(channel_count, CHANNEL_BLOCK)
    split_count = min(
        triton.cdiv(WEIGHT_GRADIENT_PROGRAMS, tap_count * block_count),
        triton.cdiv(gradient.numel() // channel_count, PIXEL_BLOCK),
    )
    partial_sums = weight.new_empty(split_count, channel_count, tap_count, dtype=torch.float32)
    _accumulate_weight_gradient[tap_count, block_count, split_count](
        images,
        gradient,
        partial_sums,
        *_get_shape_arguments(images, gradient),
        kernel_size,
        stride,
        padding,
        CHANNEL_ALIGNMENT,
        PIXEL_BLOCK,
        CHANNEL_BLOCK,
    )
    # Fused optimizers and DDP compare the strides of a gradient with those of its parameter.
    weight_gradient = torch.empty_like(weight)
    torch.sum(partial_sums, 0, dtype=weight.dtype, out=weight_gradient.view(channel_count, -1))
    return weight_gradient


def _get_shape_arguments(inputs: Tensor, outputs: Tensor) -> tuple[int, ...]:
    batch_size, channel_count, *input_size = inputs.shape
    return batch_size, channel_count // CHANNEL_ALIGNMENT, *input_size, *outputs.shape[2:]
