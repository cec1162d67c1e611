"""A class-conditional GAN that trains on few images and in few steps.

A plain GAN needs many thousands of steps, and suffers mode collapse on a class of fifty images.
This generator also reconstructs each real image from its principal components, which speeds up
convergence and preserves diversity. New images are generated from latent vectors near those of
their class.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from bubblenet.config.sections.training import Augment
from bubblenet.data.imaging.images import Pixels
from bubblenet.train.augmentation import augment_batch
from bubblenet.train.batches import generate_batch_indices, resize_images
from bubblenet.train.class_balance import oversample_indices
from bubblenet.train.device_cache import gather_batch
from bubblenet.train.models.gan_networks import LATENT_SIZE, Discriminator, Generator
from bubblenet.train.random_state import IsolatedRandomState

BATCH_SIZE = 16  # A step has this many real, reconstructed and generated images.
LEARNING_RATE = 2e-3
ADAM_BETAS = (0.5, 0.99)
RECONSTRUCTION_WEIGHT = 50.0  # The weight of the L1 pixel loss, relative to the adversarial loss.
MAX_MIXING_WEIGHT = 0.4  # For interpolating towards another latent vector of the same class.
LATENT_NOISE_STD = 0.3
EMA_DECAY = 0.95  # A moving average of the generator's weights damps adversarial oscillation.
PCA_IMAGE_SIZE = 32
CHUNK_SIZE = 256
# Applied to all discriminator inputs, so that the discriminator cannot memorise a small class.
DISCRIMINATOR_AUGMENTATION = Augment(
    rotation=0, shift=0.06, zoom=0.1, brightness=0.1, contrast=0.1, flip=False
)


class ConditionalGan:
    """Trains a generator with a hinge adversarial loss and a reconstruction loss, and samples it.

    Args:
        images: A (count, size, size, channels) array. `size` must be a power of two.
        labels: The class of each image.
        seed: Determines all results. torch's global random state is left unchanged.
        device: The training device.
    """

    def __init__(
        self, images: Pixels, labels: NDArray[np.int64], seed: int, device: torch.device
    ) -> None:
        self._images = images
        self._labels = labels
        self._device = device
        self._rng = np.random.default_rng(seed)
        self._random_state = IsolatedRandomState(seed, device)
        class_count = labels.max() + 1
        self._class_indices = [np.flatnonzero(labels == label) for label in range(class_count)]
        _, size, _, channel_count = images.shape
        with self._random_state.activate():
            self._latents = _compute_principal_components(images).to(device)
            self._generator = Generator(int(class_count), size, channel_count)
            self._discriminator = Discriminator(int(class_count), size, channel_count)
        for network in (self._generator, self._discriminator):
            network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._ema_generator = AveragedModel(
            self._generator, multi_avg_fn=get_ema_multi_avg_fn(EMA_DECAY), use_buffers=True
        )

    def run_training_steps(self) -> Iterator[None]:
        """Run one training step per iteration, indefinitely."""
        create_optimizer = partial(torch.optim.Adam, lr=LEARNING_RATE, betas=ADAM_BETAS)
        generator_optimizer = create_optimizer(self._generator.parameters())
        discriminator_optimizer = create_optimizer(self._discriminator.parameters())
        shuffle_indices = partial(oversample_indices, self._labels, self._rng)
        for indices in generate_batch_indices(shuffle_indices, BATCH_SIZE):
            with self._random_state.activate():
                self._train_batch(indices, generator_optimizer, discriminator_optimizer)
            yield

    @torch.no_grad()
    def generate_images(self, images_per_class: int) -> Pixels:
        """Return a (classes, images_per_class, size, size, channels) array of new images."""
        self._ema_generator.eval()
        source_indices = np.concatenate(
            [self._rng.choice(indices, images_per_class) for indices in self._class_indices]
        )
        chunks = []
        with self._random_state.activate():
            for indices in _split_into_chunks(source_indices):
                labels = self._to_tensor(self._labels[indices])
                chunks.append(
                    _to_pixels(self._ema_generator(self._sample_latents(indices), labels))
                )
        return np.concatenate(chunks).reshape(-1, images_per_class, *self._images.shape[1:])

    def _train_batch(
        self,
        indices: NDArray[np.int64],
        generator_optimizer: torch.optim.Optimizer,
        discriminator_optimizer: torch.optim.Optimizer,
    ) -> None:
        real = gather_batch(self._images, indices, self._device)
        labels = self._to_tensor(self._labels[indices])
        real_latents = self._latents[self._to_tensor(indices)]
        latents = torch.cat([real_latents, self._sample_latents(indices)])
        reconstructed, fake = self._generator.train()(latents, labels.repeat(2)).chunk(2)

        inputs = augment_batch(torch.cat([real, fake.detach()]), DISCRIMINATOR_AUGMENTATION)
        real_scores, fake_scores = self._discriminator(inputs, labels.repeat(2)).chunk(2)
        discriminator_optimizer.zero_grad()
        ((1 - real_scores).relu() + (1 + fake_scores).relu()).mean().backward()
        discriminator_optimizer.step()

        reconstruction_loss = RECONSTRUCTION_WEIGHT * functional.l1_loss(reconstructed, real)
        fake_scores = self._discriminator(augment_batch(fake, DISCRIMINATOR_AUGMENTATION), labels)
        generator_loss = reconstruction_loss - fake_scores.mean()
        generator_optimizer.zero_grad()
        generator_loss.backward(inputs=list(self._generator.parameters()))
        generator_optimizer.step()
        self._ema_generator.update_parameters(self._generator)

    def _sample_latents(self, indices: NDArray[np.int64]) -> Tensor:
        """Interpolate each latent vector towards a random one of its class, and add noise."""
        partner_indices = np.array(
            [self._rng.choice(self._class_indices[label]) for label in self._labels[indices]]
        )
        latents = self._latents[self._to_tensor(indices)]
        partner_latents = self._latents[self._to_tensor(partner_indices)]
        mixed = latents.lerp(partner_latents, MAX_MIXING_WEIGHT * torch.rand_like(latents[:, :1]))
        return mixed + LATENT_NOISE_STD * torch.randn_like(mixed)

    def _to_tensor(self, array: NDArray[np.int64]) -> Tensor:
        return torch.from_numpy(array).to(self._device, non_blocking=True)


def resize_rows(images: Pixels, rows: NDArray[np.int64], size: int) -> Pixels:
    """Return `images[rows]` resized to `size`. It reads in chunks, as `images` may be on disk."""
    cpu = torch.device("cpu")
    batches = (gather_batch(images, chunk, cpu) for chunk in _split_into_chunks(rows))
    return np.concatenate([_to_pixels(resize_images(batch, size)) for batch in batches])


def _split_into_chunks(indices: NDArray[np.int64]) -> list[NDArray[np.int64]]:
    return np.split(indices, range(CHUNK_SIZE, len(indices), CHUNK_SIZE))


def _to_pixels(images: Tensor) -> Pixels:
    return (255 * images).round().byte().permute(0, 2, 3, 1).contiguous().cpu().numpy()


def _compute_principal_components(images: Pixels) -> Tensor:
    """Return (count, LATENT_SIZE) PCA scores of unit variance, zero-padded for few images."""
    thumbnails = resize_rows(images, np.arange(len(images)), min(images.shape[1], PCA_IMAGE_SIZE))
    vectors = torch.from_numpy(thumbnails).flatten(1) / 255
    scores, _, _ = torch.pca_lowrank(vectors, min(LATENT_SIZE, len(vectors) - 1))
    return functional.pad(scores * len(vectors) ** 0.5, (0, LATENT_SIZE - scores.shape[1]))
