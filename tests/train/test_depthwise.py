"""Without a GPU, the Triton kernels run in Triton's interpreter."""

import pytest
import timm
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from bubblenet.train.kernels.depthwise import DepthwiseMode, load_triton_kernels

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(scope="module")
def kernels():
    pytest.importorskip("triton")
    from bubblenet.train.kernels import depthwise_kernels

    return depthwise_kernels


def create_tensor(*shape):
    return torch.randn(shape, device=DEVICE).contiguous(memory_format=torch.channels_last)


def compute_output_and_gradients(images, weight, bias, *options):
    inputs = [tensor.detach().requires_grad_() for tensor in (images, weight, bias)]
    output = functional.conv2d(*inputs, *options, len(weight))
    return output, *torch.autograd.grad(output.float().square().sum(), inputs)


def assert_near_float64(results, tensors, options, tolerance):
    expected = compute_output_and_gradients(
        *(tensor.cpu().double() for tensor in tensors), *options
    )
    for result, reference in zip(results, expected, strict=True):
        assert (result.cpu() - reference).norm() <= tolerance * reference.norm()


@settings(max_examples=10)
@given(
    channel_count=st.sampled_from([8, 40]),
    kernel_size=st.integers(1, 5),
    stride=st.integers(1, 3),
    padding=st.integers(0, 2),
    height=st.integers(5, 9),
    width=st.integers(5, 9),
)
def test_triton_kernels_match_torch(
    kernels, channel_count, kernel_size, stride, padding, height, width
):
    torch.manual_seed(0)
    images = create_tensor(2, channel_count, height, width)
    weight = create_tensor(channel_count, 1, kernel_size, kernel_size)
    tensors = (images, weight, torch.randn(channel_count, device=DEVICE))
    with DepthwiseMode(kernels):
        results = compute_output_and_gradients(*tensors, stride, padding, 1)
    assert "DepthwiseConvolution" in results[0].grad_fn.next_functions[0][0].name()
    assert_near_float64(results, tensors, (stride, padding, 1), 1e-5)


@pytest.mark.parametrize(
    ("channel_count", "kernel_shape", "options"),
    [
        (12, (3, 3), (1, 1, 1)),
        (8, (3, 1), (1, 1, 1)),
        (8, (3, 3), ((1, 2), 1, 1)),
        (8, (3, 3), (1, "same", 1)),
        (8, (3, 3), (1, 2, 2)),
    ],
)
def test_depthwise_mode_falls_back_to_torch_for_unsupported_layers(
    kernels, channel_count, kernel_shape, options
):
    torch.manual_seed(0)
    images = create_tensor(2, channel_count, 7, 6)
    weight = create_tensor(channel_count, 1, *kernel_shape)
    tensors = (images, weight, torch.randn(channel_count, device=DEVICE))
    with DepthwiseMode(kernels):
        results = compute_output_and_gradients(*tensors, *options)
    assert_near_float64(results, tensors, options, 1e-3)


@pytest.mark.parametrize("is_correct", [True, False])
def test_load_triton_kernels_accepts_only_correct_results(kernels, monkeypatch, is_correct):
    if not is_correct:
        monkeypatch.setattr(kernels, "_compute_weight_gradient", lambda *args: args[2])
    with torch.inference_mode():
        loaded_module = load_triton_kernels.__wrapped__(torch.device(DEVICE))
    assert (loaded_module is kernels) == is_correct


def test_depthwise_mode_without_triton_preserves_network_output():
    network = timm.create_model("tf_efficientnet_lite0").eval()
    network.to(DEVICE, memory_format=torch.channels_last)
    images = create_tensor(2, 3, 33, 33)
    with DepthwiseMode(None):
        output = network(images)
    torch.testing.assert_close(output, network(images), atol=1e-4, rtol=1e-2)


@pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("kernel_size", "stride"), [(3, 1), (3, 2), (5, 1), (5, 2)])
def test_triton_kernels_match_torch_under_autocast(kernels, dtype, kernel_size, stride):
    torch.manual_seed(0)
    weight = create_tensor(144, 1, kernel_size, kernel_size) / 20
    tensors = (create_tensor(8, 144, 37, 37), weight, torch.zeros(144, device=DEVICE))
    options = (stride, kernel_size // 2, 1)
    with DepthwiseMode(kernels), torch.autocast(DEVICE, dtype):
        results = compute_output_and_gradients(*tensors, *options)
    assert results[0].dtype == dtype
    assert_near_float64(results, tensors, options, 2e-2)
