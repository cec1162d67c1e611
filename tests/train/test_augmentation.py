import pytest
import torch

from bubblenet import InputError
from bubblenet.config.layers import load_settings
from bubblenet.config.sections.training import Augment
from bubblenet.config.validation import validate_config
from bubblenet.train.augmentation import augment_batch

IDENTITY = {"rotation": 0, "shift": 0, "zoom": 0, "brightness": 0, "contrast": 0, "flip": False}


def sample_augmentations(image, **settings):
    """Return 300 augmentations of one greyscale image, with only `settings` enabled."""
    torch.manual_seed(0)
    return augment_batch(image.expand(300, 1, -1, -1), Augment(**IDENTITY | settings))[:, 0]


def create_square_image(square_size):
    padding = [(40 - square_size) // 2] * 4
    return torch.nn.functional.pad(torch.ones(square_size, square_size), padding)


def test_augment_batch_samples_parameters_per_image():
    images = sample_augmentations(create_square_image(8), rotation=15)
    assert len(images[:8].flatten(1).unique(dim=0)) == 8


def test_augment_batch_is_identity_at_zero_strength():
    images = torch.rand(4, 3, 16, 16)
    outputs = augment_batch(images, Augment(strength=0, flip=False, brightness=[0.2, 0.5]))
    torch.testing.assert_close(outputs, images, atol=1e-5, rtol=0)


def test_augment_batch_crops_at_random_position_without_scaling():
    torch.manual_seed(0)
    coordinates = torch.arange(40.0).expand(40, 40)
    images = torch.stack([coordinates, coordinates.T]).expand(500, -1, -1, -1) / 40
    crops = 40 * augment_batch(images, Augment(**IDENTITY), crop_size=32)
    origins = crops[:, :, :1, :1]
    torch.testing.assert_close(crops - origins, 40 * images[:, :, :32, :32], atol=1e-3, rtol=0)
    for offsets in origins.flatten(1).T:
        assert [offsets.min(), offsets.median(), offsets.max()] == pytest.approx([0, 4, 8], abs=0.5)


def test_augment_batch_applies_separate_shift_per_axis():
    images = sample_augmentations(create_square_image(2), shift=[0.35, 0.1])
    coordinates = torch.arange(40) - 19.5
    x_shifts = images.sum(1) @ coordinates / 4
    y_shifts = images.sum(2) @ coordinates / 4
    assert [x_shifts.abs().max(), y_shifts.abs().max()] == pytest.approx([14, 4], rel=0.03)


def test_augment_batch_samples_brightness_uniformly_in_range():
    means = sample_augmentations(torch.ones(4, 4) / 2, brightness=[0.2, 1.0]).mean((1, 2))
    assert [means.min(), means.median(), means.max()] == pytest.approx([0.1, 0.3, 0.5], abs=0.03)


def test_augment_batch_samples_zoom_in_range():
    sizes = sample_augmentations(create_square_image(20), zoom=[0.8, 1.25]).sum((1, 2)).sqrt()
    assert [sizes.min(), sizes.max()] == pytest.approx([16, 25], abs=0.5)


@pytest.mark.parametrize(
    ("flip", "flip_vertical", "corner_count"), [(True, False, 2), (False, True, 2), (True, True, 4)]
)
def test_augment_batch_samples_flips_independently(flip, flip_vertical, corner_count):
    image = torch.tensor([[1.0, 0], [0, 0]])
    images = sample_augmentations(image, flip=flip, flip_vertical=flip_vertical)
    corners = images.flatten(1).argmax(1).unique().tolist()
    assert len(corners) == corner_count
    assert (1 in corners, 2 in corners) == (flip, flip_vertical)


def test_augment_batch_pads_according_to_fill_mode():
    image = torch.nn.functional.pad(torch.ones(10, 10), [1] * 4, value=0.5)
    black = sample_augmentations(image, shift=0.4, fill="black")
    nearest = sample_augmentations(image, shift=0.4, fill="nearest")
    reflect = sample_augmentations(image, shift=0.4, fill="reflect")
    assert black.min() == 0
    assert nearest.min() == pytest.approx(0.5)
    assert reflect.mean() > nearest.mean() + 0.05


def test_bicubic_interpolation_is_sharper_and_clamped():
    bilinear = sample_augmentations(create_square_image(4), shift=0.1, interpolation="bilinear")
    bicubic = sample_augmentations(create_square_image(4), shift=0.1, interpolation="bicubic")
    assert bicubic.square().sum() > bilinear.square().sum()
    assert (bicubic.min(), bicubic.max()) == (0, 1)


def test_augment_batch_shears_vertical_line():
    image = torch.zeros(40, 40)
    image[:, 19:21] = 1
    row_centres = sample_augmentations(image, shear=20) @ torch.arange(40.0) / 2
    slopes = (row_centres[:, 30] - row_centres[:, 10]) / 20
    assert [slopes.min(), slopes.max()] == pytest.approx([-0.364, 0.364], abs=0.02)


def test_augment_batch_scales_contrast_around_mean():
    image = torch.tensor([[0.3, 0.7], [0.3, 0.7]])
    images = sample_augmentations(image, contrast=[0.75, 1.25]).flatten(1)
    torch.testing.assert_close(images.mean(1), torch.full([300], 0.5))
    factors = (images.amax(1) - images.amin(1)) / 0.4
    assert [factors.min(), factors.max()] == pytest.approx([0.75, 1.25], abs=0.02)


@pytest.mark.parametrize("recipe", ["dcwoa-xception", "weighted-ensemble", "bcm-cnn"])
def test_augment_batch_needs_no_host_sync_with_recipe_settings(recipe):
    images = torch.empty(4, 3, 16, 16, device="meta")  # Reading a meta tensor's value raises.
    settings = validate_config(load_settings(recipe, {})).augment
    assert augment_batch(images, settings).shape == images.shape


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("zoom", [1.2, 0.8], r"write \[0.8, 1.2\]"),
        ("brightness", [0, 1], "greater than 0"),
        ("shift", [0.1, 0.1, 0.1], "at most 2 items"),
        ("shift", 20, "less than or equal to 1"),
    ],
)
def test_validate_config_rejects_invalid_augmentation(key, value, message):
    with pytest.raises(InputError, match=f"augment.{key} .*{message}"):
        validate_config({f"augment.{key}": value})
