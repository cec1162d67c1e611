"""The stock baseline's data loaders: torchvision transforms on the image files."""

import math

from torch.utils.data import DataLoader, Dataset
from torchvision import transforms
from torchvision.datasets.folder import pil_loader

from baseline import recipe


class ImageFileDataset(Dataset):
    def __init__(self, examples: list, augmentations: list) -> None:
        self._examples = examples
        self._transform = transforms.Compose(
            [
                # Resizing first makes the augmentations cheaper.
                transforms.Resize((recipe.IMAGE_SIZE, recipe.IMAGE_SIZE)),
                *augmentations,
                transforms.ToTensor(),
                transforms.Normalize(recipe.IMAGENET_MEAN, recipe.IMAGENET_STD),
            ]
        )

    def __len__(self) -> int:
        return len(self._examples)

    def __getitem__(self, index: int) -> tuple:
        path, label = self._examples[index]
        return self._transform(pil_loader(path)), label


def create_training_loader(examples: list, strength: float) -> DataLoader:
    max_log_zoom = recipe.MAX_LOG_ZOOM * strength
    augmentations = [
        transforms.ColorJitter(
            recipe.MAX_BRIGHTNESS_CHANGE * strength, recipe.MAX_CONTRAST_CHANGE * strength
        ),
        transforms.RandomHorizontalFlip(),
        transforms.RandomAffine(
            recipe.MAX_ROTATION_DEGREES * strength,
            translate=(recipe.MAX_SHIFT * strength,) * 2,
            scale=(math.exp(-max_log_zoom), math.exp(max_log_zoom)),
            interpolation=transforms.InterpolationMode.BILINEAR,
        ),
    ]
    dataset = ImageFileDataset(examples, augmentations)
    batch_size = min(recipe.BATCH_SIZE, len(examples))
    # num_workers stays 0, because the trials already use every core.
    return DataLoader(dataset, batch_size, shuffle=True, drop_last=True)


def create_evaluation_loader(examples: list) -> DataLoader:
    return DataLoader(ImageFileDataset(examples, []), recipe.BATCH_SIZE)
