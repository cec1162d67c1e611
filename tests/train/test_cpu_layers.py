import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from timm.models._efficientnet_blocks import SqueezeExcite
from torch import nn

from bubblenet.train.kernels.cpu_layers import (
    CachedSiLU,
    LinearSqueezeExcite,
    SmallMapConv,
    use_small_map_kernels,
)


def compute_output_and_gradients(module, images, autocast=False):
    """Return the output, and the gradients of the input and of each parameter."""
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        output = module(images.clone())
    weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
    return output, *torch.autograd.grad((output * weights).sum(), (images, *module.parameters()))


def assert_same_results(plain, expected_type, images, autocast=False, tolerance=1e-4):
    optimized = copy.deepcopy(plain)
    use_small_map_kernels(optimized)
    assert type(optimized) is expected_type
    assert optimized.state_dict().keys() == plain.state_dict().keys()
    images.requires_grad_()
    actual = compute_output_and_gradients(optimized, images, autocast)
    expected = compute_output_and_gradients(plain, images, autocast)
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize(
    ("kernel_size", "groups", "out_channels"),
    [(1, 1, 40), (3, 1, 136), (3, 128, 128), (5, 128, 128), (5, 128, 256)],
)
@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    shape=st.tuples(st.integers(1, 12), st.integers(1, 12)),
    stride=st.tuples(st.integers(1, 2), st.integers(1, 2)),
    extra_padding=st.integers(0, 1),
    layout=st.sampled_from([torch.channels_last, torch.contiguous_format]),
)
def test_small_map_conv_matches_conv2d(
    kernel_size, groups, out_channels, shape, stride, extra_padding, layout
):
    torch.manual_seed(0)
    padding = (kernel_size // 2, kernel_size // 2 + extra_padding)
    conv = nn.Conv2d(128, out_channels, kernel_size, stride, padding, groups=groups, bias=False)
    images = torch.randn(2, 128, *shape).contiguous(memory_format=layout)
    assert_same_results(conv.to(memory_format=layout), SmallMapConv, images)


@pytest.mark.parametrize("size", [6, 11])
def test_small_map_conv_matches_conv2d_without_padding(size):
    torch.manual_seed(0)
    conv = nn.Conv2d(16, 16, 5, stride=2, groups=16, bias=False)
    assert_same_results(conv, SmallMapConv, torch.randn(2, 16, size, size))


@pytest.mark.parametrize("size", [3, 8])
def test_small_map_conv_matches_conv2d_under_autocast(size):
    torch.manual_seed(0)
    conv = nn.Conv2d(16, 16, 5, padding=2, groups=16, bias=False)
    images = torch.randn(2, 16, size, size).bfloat16().float()
    assert_same_results(conv, SmallMapConv, images, autocast=True, tolerance=0.05)


@pytest.mark.parametrize("inplace", [False, True])
def test_cached_silu_matches_silu(inplace):
    images = torch.cat([torch.linspace(-20, 20, 401), torch.tensor([-1000.0, 1000.0])])
    assert_same_results(nn.SiLU(inplace), CachedSiLU, images, tolerance=1e-5)


def test_linear_squeeze_excite_matches_timm():
    torch.manual_seed(0)
    assert_same_results(SqueezeExcite(16), LinearSqueezeExcite, torch.randn(3, 16, 5, 4))


def test_use_small_map_kernels_skips_unsupported_convolutions():
    convolutions = nn.Sequential(
        nn.Conv2d(128, 128, 3, dilation=2, bias=False),
        nn.Conv2d(128, 128, 3, padding=1, padding_mode="reflect", bias=False),
        nn.Conv2d(128, 128, 3, padding="same", bias=False),
        nn.Conv2d(128, 128, 3, bias=False).requires_grad_(False),
        nn.Conv2d(128, 128, 3),
    )
    use_small_map_kernels(convolutions)
    assert {type(conv) for conv in convolutions} == {nn.Conv2d}
