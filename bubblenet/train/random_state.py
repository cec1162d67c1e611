"""Seed torch's global random number generators without affecting the caller's random state.

Layers such as dropout take no generator argument, so training must use the global generators.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

CPU = torch.device("cpu")


def seed_generators(seed: int, device: torch.device = CPU) -> None:
    """Seed the CPU generator, and the CUDA generators if `device` is a GPU.

    `torch.manual_seed` would also seed the accelerators that the caller does not use, whose state
    cannot be saved without initialising them.
    """
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed_all(seed)


@contextmanager
def preserve_random_state(device: torch.device = CPU) -> Iterator[None]:
    """On exit, restore the generators that `seed_generators` seeds. Also works as a decorator."""
    states = _get_states(device)
    try:
        yield
    finally:
        _set_states(states)


class IsolatedRandomState:
    """A seeded sequence of random numbers that continues from one `activate` block to the next."""

    def __init__(self, seed: int, device: torch.device) -> None:
        self._device = device
        with preserve_random_state(device):
            seed_generators(seed, device)
            self._states = _get_states(device)

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Load this state into the global generators until the context exits."""
        with preserve_random_state(self._device):
            _set_states(self._states)
            yield
            self._states = _get_states(self._device)


def _get_states(device: torch.device) -> list[Tensor]:
    cuda_states = torch.cuda.get_rng_state_all() if device.type == "cuda" else []
    return [torch.get_rng_state(), *cuda_states]


def _set_states(states: list[Tensor]) -> None:
    cpu_state, *cuda_states = states
    torch.set_rng_state(cpu_state)
    torch.cuda.set_rng_state_all(cuda_states)
