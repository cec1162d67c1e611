"""Replay a training step as one CUDA graph. Small networks are otherwise launch-bound."""

import logging
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor

logger = logging.getLogger(__name__)

WARM_UP_STEPS = 3  # Eager steps that select the kernels and create the optimizer's state.
DDP_WARM_UP_STEPS = 11  # The minimum that torch documents for DistributedDataParallel.
# The step budget times steps on the host, which therefore must not run far ahead of the device.
MAX_QUEUED_STEPS = 16
# The warning of `set_sync_debug_mode` is a plain UserWarning, which only its text identifies.
SYNC_WARNING_TEXT = "called a synchronizing"


class GraphCaptureError(Exception):
    """Graph capture failed. The weights are unchanged, and the gradients are invalid."""


@cache
def _get_capture_stream(device_index: int) -> torch.cuda.Stream:
    """Return one stream per device, since cuBLAS keeps a workspace for every stream it uses."""
    return torch.cuda.Stream(device_index)


@contextmanager
def use_capture_stream() -> Iterator[None]:
    """Run the block on the capture stream, ordered with the work on the current stream."""
    current_stream = torch.cuda.current_stream()
    capture_stream = _get_capture_stream(torch.cuda.current_device())
    capture_stream.wait_stream(current_stream)
    try:
        with torch.cuda.stream(capture_stream):
            yield
    finally:
        current_stream.wait_stream(capture_stream)


class GraphedStep:
    """Calls `step` eagerly `warm_up_steps` times, and then replays it on copies of its inputs."""

    def __init__(self, step: Callable[[Tensor, Tensor], Tensor], warm_up_steps: int) -> None:
        self.warm_up_steps = warm_up_steps
        self._step = step
        self._call_count = 0
        self._is_capturable = True
        self._graph: torch.cuda.CUDAGraph | None = None
        self._queued_events: deque[torch.Event] = deque()

    @property
    def is_captured(self) -> bool:
        return self._graph is not None

    @property
    def untimed_steps(self) -> int:
        """The number of initial steps whose duration on the host differs from the device's."""
        return self.warm_up_steps + 1 + MAX_QUEUED_STEPS

    def __call__(self, images: Tensor, labels: Tensor) -> Tensor:
        self._call_count += 1
        if self._call_count <= self.warm_up_steps:
            return self._run_warm_up_step(images, labels)
        if self._graph is None and self._is_capturable:
            self._capture_graph(images, labels)
        if self._graph is None:
            return self._step(images, labels)
        self._images.copy_(images)
        self._labels.copy_(labels)
        self._graph.replay()
        self._queued_events.append(torch.cuda.current_stream().record_event())
        if len(self._queued_events) > MAX_QUEUED_STEPS:
            self._queued_events.popleft().synchronize()  # The later steps keep the device busy.
        return self._loss.clone()

    def release(self) -> None:
        """Destroy the graph. NCCL cannot close a communicator that a graph refers to."""
        if self._graph is not None:
            torch.cuda.synchronize()
            self._graph.reset()
            self._graph = None

    def _run_warm_up_step(self, images: Tensor, labels: Tensor) -> Tensor:
        """Run an eager step, and detect host-device synchronisation, which prevents capture."""
        previous_mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True) as records, use_capture_stream():
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                loss = self._step(images, labels)
            finally:
                torch.cuda.set_sync_debug_mode(previous_mode)
        self._is_capturable = not any(
            SYNC_WARNING_TEXT in str(record.message) for record in records
        )
        return loss

    def _capture_graph(self, images: Tensor, labels: Tensor) -> None:
        self._images = images.clone()
        self._labels = labels.clone()
        graph = torch.cuda.CUDAGraph()
        stream = _get_capture_stream(torch.cuda.current_device())
        capture = torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local")
        # The outer block restores the stream even if the capture fails.
        try:
            with torch.cuda.stream(stream), capture:
                self._loss = self._step(self._images, self._labels)
        except RuntimeError as error:
            logger.warning(
                "CUDA graph capture failed, so training continues in eager mode: %s", error
            )
            raise GraphCaptureError from error
        self._graph = graph
