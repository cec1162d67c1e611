"""One optimizer step, with mixed precision, gradient accumulation and CUDA graphs."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial

import torch
from timm.optim import param_groups_weight_decay
from torch import Tensor, nn
from torch.nn import functional

from bubblenet.config.sections.training import Train
from bubblenet.train.cuda_graph import (
    DDP_WARM_UP_STEPS,
    WARM_UP_STEPS,
    GraphCaptureError,
    GraphedStep,
    use_capture_stream,
)
from bubblenet.train.distributed import SINGLE_PROCESS, DistributedContext

LR_WARM_UP_FRACTION = 0.2  # The fraction of a one-cycle schedule in which the learning rate rises.
FUSED_OPTIMIZERS = ("adam", "adamw", "sgd")
# Ordered by the hardware generation that introduced them.
COMPUTE_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
TIMING_STEP_COUNT = 3
MIN_MICRO_BATCH_SIZE = 2  # BatchNorm needs two samples.


class TrainStep:
    """Runs the forward pass, the backward pass and the optimizer on one batch at a time.

    After an out-of-memory error, it discards the CUDA graph or else doubles `accumulation_steps`,
    and retries the batch.

    Args:
        network: The network to train, already on `device`.
        settings: The optimizer, learning rate schedule and precision.
        lr: The peak learning rate.
        device: The training device.
        class_weights: The cross-entropy weight of each class.
        transform: Maps a global batch of inputs to this rank's augmented shard.
        use_cuda_graph: Whether to replay the step as a CUDA graph. Ignored on a CPU.
        distributed: This process's rank and world size.
        loss_fn: Maps logits and targets to one loss per sample. The default is cross-entropy.
        epochs: The length of the stage, for the `step` schedule.
    """

    def __init__(
        self,
        network: nn.Module,
        settings: Train,
        lr: float,
        device: torch.device,
        class_weights: Tensor | None = None,
        transform: Callable[[Tensor], Tensor] = lambda inputs: inputs,
        use_cuda_graph: bool = False,
        distributed: DistributedContext = SINGLE_PROCESS,
        loss_fn: Callable[[Tensor, Tensor], Tensor] | None = None,
        epochs: float = 1.0,
    ):
        self._settings = settings
        self._lr = lr
        self._class_weights = None if class_weights is None else class_weights.to(device)
        self._transform = transform
        self._distributed = distributed
        self._loss_fn = loss_fn
        self._epochs = epochs
        self.accumulation_steps = 1
        use_cuda_graph = use_cuda_graph and device.type == "cuda"
        # DDP binds its gradient hooks to the stream that it is created on.
        with use_capture_stream() if use_cuda_graph else nullcontext():
            self._network = distributed.wrap_network(network, static_graph=use_cuda_graph)
        # All ranks use the dtype of the oldest GPU. Otherwise DDP would average scaled gradients
        # with unscaled ones.
        dtype_index = COMPUTE_DTYPES.index(select_compute_dtype(settings.precision, device))
        dtype = COMPUTE_DTYPES[int(distributed.all_reduce_min(dtype_index))]
        self.autocast = partial(
            torch.autocast, device.type, dtype, enabled=dtype != torch.float32, cache_enabled=False
        )
        self._scaler = torch.GradScaler(device.type, enabled=dtype == torch.float16)
        # With an unfused optimizer, the scaler copies its overflow flag to the host before each
        # update, which a graph cannot capture.
        self._graph_includes_update = use_cuda_graph and (
            settings.optimizer in FUSED_OPTIMIZERS or dtype != torch.float16
        )
        self.graph = None
        if use_cuda_graph:
            self.graph = GraphedStep(
                self._run_step if self._graph_includes_update else self._compute_gradients,
                DDP_WARM_UP_STEPS if distributed.is_distributed else WARM_UP_STEPS,
            )
        # A graph would capture a float learning rate as a constant, so it reads a device tensor.
        initial_lr = torch.tensor(lr, device=device) if self._graph_includes_update else lr
        self._optimizer = _create_optimizer(network, settings, initial_lr)

    def train_batch(self, inputs: Tensor, targets: Tensor, progress: float) -> Tensor:
        """Train on a batch at `progress` in [0, 1] of the stage, and return the loss on device."""
        self._set_lr(self._lr * compute_lr_factor(self._settings, progress, self._epochs))
        while True:
            try:
                if self.graph is None:
                    return self._run_step(inputs, targets)
                loss = self.graph(inputs, targets)
                if not self._graph_includes_update:
                    self._update_weights()
                return loss
            except (torch.OutOfMemoryError, GraphCaptureError):
                if self.graph is None and not self._can_split_batch(len(inputs)):
                    raise
            # Retry outside the handler, whose traceback keeps the activations allocated.
            if self.graph is None:
                self.accumulation_steps *= 2
            self.release_memory()

    def measure_seconds_per_sample(self, inputs: Tensor, targets: Tensor) -> float:
        """Time the fastest of a few steps. They change the weights, so discard the network."""
        durations = []
        for _ in range(TIMING_STEP_COUNT + (self.graph.warm_up_steps if self.graph else 0)):
            start_time = time.perf_counter()
            start_cpu_time = time.thread_time()
            self.train_batch(inputs, targets, 0.0).item()
            # CPU time excludes transient load from other processes. A coarse timer may return 0.
            cpu_seconds = time.thread_time() - start_cpu_time if inputs.is_cpu else 0
            durations.append(cpu_seconds or time.perf_counter() - start_time)
        self.release_memory()
        return min(durations) / len(inputs)

    def release_memory(self) -> None:
        """Free the graph and the gradients now: a reference cycle would keep them allocated."""
        if self.graph is not None:
            self.graph.release()
        self.graph = None
        self._optimizer.zero_grad()
        torch.cuda.empty_cache()  # Return the memory to the other workers on this GPU.

    def _set_lr(self, lr: float) -> None:
        for group in self._optimizer.param_groups:
            if isinstance(group["lr"], Tensor):
                group["lr"].fill_(lr)
            else:
                group["lr"] = lr

    def _can_split_batch(self, batch_size: int) -> bool:
        if self._distributed.world_size > 1:
            return False  # The other ranks are already blocked in this step's collectives.
        return batch_size >= 2 * self.accumulation_steps * MIN_MICRO_BATCH_SIZE

    def _run_step(self, inputs: Tensor, targets: Tensor) -> Tensor:
        loss = self._compute_gradients(inputs, targets)
        self._update_weights()
        return loss

    def _compute_gradients(self, inputs: Tensor, targets: Tensor) -> Tensor:
        self._optimizer.zero_grad()
        total_loss = torch.zeros((), device=inputs.device)
        distributed = self._distributed
        batch_size = len(targets)
        loss_fn = self._loss_fn or self._compute_cross_entropy
        micro_batches = zip(
            self._transform(inputs).tensor_split(self.accumulation_steps),
            targets[distributed.get_shard(batch_size)].tensor_split(self.accumulation_steps),
            strict=True,
        )
        for micro_inputs, micro_targets in micro_batches:
            with distributed.synchronize_batch(batch_size):
                with self.autocast():
                    logits = self._network(micro_inputs)
                loss = loss_fn(logits.float(), micro_targets).sum() / batch_size
            # DDP averages the ranks' gradients, and the global loss is their sum.
            self._scaler.scale(loss * distributed.world_size).backward()
            total_loss += loss.detach()
        return total_loss

    def _update_weights(self) -> None:
        self._scaler.step(self._optimizer)
        self._scaler.update()

    def _compute_cross_entropy(self, logits: Tensor, labels: Tensor) -> Tensor:
        losses = functional.cross_entropy(
            logits, labels, label_smoothing=self._settings.label_smoothing, reduction="none"
        )
        # torch's `weight` argument normalises by the batch's total weight, which would reduce the
        # effective weight of a rare class.
        return losses if self._class_weights is None else losses * self._class_weights[labels]


@contextmanager
def limit_threads(thread_count: int) -> Iterator[None]:
    """Set torch's intra-op thread count until the context exits."""
    previous_count = torch.get_num_threads()
    torch.set_num_threads(thread_count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)


def compute_lr_factor(settings: Train, progress: float, epochs: float) -> float:
    """Return the learning rate multiplier of `train.schedule`: constant, step or one-cycle.

    It depends on `progress` in [0, 1] and not on the step, so a truncated stage still anneals.
    """
    if settings.schedule == "constant":
        return 1.0
    if settings.schedule == "step":
        return settings.drop_factor ** (progress * epochs // settings.drop_epochs)
    if progress < LR_WARM_UP_FRACTION:
        return 0.04 + 0.96 * progress / LR_WARM_UP_FRACTION
    angle = math.pi * (progress - LR_WARM_UP_FRACTION) / (1 - LR_WARM_UP_FRACTION)
    return (1 + math.cos(angle)) / 2


def select_compute_dtype(precision: str, device: torch.device) -> torch.dtype:
    """Return the autocast dtype for `train.precision`.

    `auto` selects 16 bits only with hardware support, since emulation is many times slower.
    """
    if precision != "auto":
        return getattr(torch, precision)
    if device.type == "cuda":
        major_capability, _ = torch.cuda.get_device_capability(device)
        if major_capability > 7:
            return torch.bfloat16
        return torch.float16 if major_capability == 7 else torch.float32
    has_bfloat16 = torch.cpu.get_capabilities().get("avx512_bf16", False)
    return torch.bfloat16 if has_bfloat16 else torch.float32


def _create_optimizer(
    network: nn.Module, settings: Train, lr: float | Tensor
) -> torch.optim.Optimizer:
    # These groups omit frozen parameters, and exempt biases and norms from weight decay.
    groups = param_groups_weight_decay(network, settings.weight_decay)
    capturable = isinstance(lr, Tensor)
    # Optimizers without a fused kernel use `foreach`, which updates all tensors in one call.
    factories: dict[str, Callable[..., torch.optim.Optimizer]] = {
        "adam": partial(torch.optim.Adam, fused=True, capturable=capturable),
        "adamw": partial(torch.optim.AdamW, fused=True, capturable=capturable),
        "sgd": partial(torch.optim.SGD, momentum=settings.momentum, fused=True),
        "adamax": partial(torch.optim.Adamax, foreach=True, capturable=capturable),
        "nadam": partial(torch.optim.NAdam, foreach=True, capturable=capturable),
        "rmsprop": partial(torch.optim.RMSprop, alpha=0.9, foreach=True, capturable=capturable),
    }
    optimizer = factories[settings.optimizer](groups, lr=lr)
    if settings.optimizer == "sgd" and settings.momentum:
        # If float16 overflows at the first step, torch's fused SGD leaves these uninitialised.
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer
