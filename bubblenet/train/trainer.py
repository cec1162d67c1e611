"""The task-independent training loop of a stage: step budget, learning curves and checkpoint."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Generic

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from bubblenet.search.schedulers import Job
from bubblenet.storage.backend import Storage
from bubblenet.storage.stages import get_checkpoint_name
from bubblenet.train.checkpoints import deserialize_checkpoint, serialize_checkpoint
from bubblenet.train.distributed import DistributedContext
from bubblenet.train.job_result import Curves, JobResult
from bubblenet.train.plan import plan_stages
from bubblenet.train.random_state import seed_generators
from bubblenet.train.step_budget import StepBudget
from bubblenet.train.train_step import TrainStep
from bubblenet.train.workload import DataT, Workload

# Signals that the worker is alive. The call may add idle workers' CPUs to torch's thread pool, and
# returns their count as a multiple of the worker's CPUs.
HeartbeatFn = Callable[[], float]

LOSS_CURVE_POINT_COUNT = 20  # Per stage.
VALIDATION_INTERVAL_EPOCHS = 4  # Intermediate validations only add points to the curves.
MIN_REMAINING_FRACTION_TO_VALIDATE = 0.2
# The maximum weight of a stage's initial BatchNorm statistics in its final running statistics.
MAX_STALE_STATISTICS_WEIGHT = 0.005

# The backbone, image size and batch size of each stage that this process has run a step of.
_warmed_up_shapes: set[tuple[str, int, int]] = set()


class NonFiniteLossError(ArithmeticError):
    """The training loss or a validation output is NaN or infinite."""


class Trainer(ABC, Generic[DataT]):
    """Trains one candidate at one image size, starting from the previous stage's checkpoint.

    A task's subclass supplies the batches, the network, the loss and the validation metrics. The
    constructor seeds torch's global generators, which `run_stage` restores afterwards.
    """

    def __init__(
        self,
        workload: Workload[DataT],
        job: Job,
        device: torch.device,
        heartbeat: HeartbeatFn,
        distributed: DistributedContext,
    ) -> None:
        self._start_time = time.time()
        self.workload = workload
        self.job = job
        self.device = device
        self.send_heartbeat = heartbeat
        self.distributed = distributed
        self.config = workload.config.with_params(job.params)
        self.data = workload.data
        self.remaining_plans = plan_stages(self.config)[job.stage :]
        self.plan = self.remaining_plans[0]
        self.rng = np.random.default_rng([self.config.seed, job.trial, job.stage])
        seed_generators(int(self.rng.integers(2**63)), device)
        self.batch_size = min(self.plan.batch_size, self.count_samples())
        if self.batch_size < distributed.world_size:
            raise ValueError(
                f"the batch size must be >= the GPU count {distributed.world_size}, got "
                f"{self.batch_size}; raise train.batch_size or lower cluster.gpus"
            )
        self.planned_steps = math.ceil(self.plan.epochs * self.count_samples() / self.batch_size)
        self.frozen_modules: Sequence[nn.Module] = ()  # These stay in eval mode.
        self._pending_losses: list[Tensor] = []  # Not yet copied from the device.
        self._curves: Curves = {"train/loss": []}
        self._warmup_seconds = 0.0

    @abstractmethod
    def count_samples(self) -> int:
        """Return the number of training samples in an epoch."""

    @abstractmethod
    def build_network(self) -> nn.Module:
        """Build the network on the CPU. `run` then loads the previous stage's checkpoint."""

    @abstractmethod
    def build_train_step(self) -> TrainStep:
        """Build the training step, once the network has its weights and is on the device."""

    @abstractmethod
    def iterate_batches(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Return an infinite iterator of inputs and targets."""

    @abstractmethod
    def estimate_validation_steps(self) -> float:
        """Estimate the duration of the final validation, in training steps."""

    @abstractmethod
    def estimate_test_steps(self) -> float:
        """Estimate the duration of the ensemble's test predictions at this size, in steps."""

    @abstractmethod
    def run_validation(self, is_final: bool) -> tuple[NDArray[np.float64], dict[str, float]]:
        """Return one row of outputs per validation sample, and the metrics for the curves."""

    def run(self) -> JobResult:
        """Train, validate and write the checkpoint."""
        job = self.job
        storage = Storage(self.workload.checkpoint_directory)
        network = self.build_network()
        if job.stage > 0:
            content = storage.read(get_checkpoint_name(job.trial, job.stage - 1))
            network.load_state_dict(deserialize_checkpoint(content))
        _adjust_batchnorm_momentum(network.to(self.device), self.planned_steps)
        self.train_step = self.build_train_step()
        test_steps = self.estimate_test_steps()
        self._budget = self._create_step_budget(test_steps)
        self.batch_iterator = self.iterate_batches()
        try:
            extra_cpu_ratio = self._run_training_loop(network)
        finally:
            self.train_step.release_memory()
        validation_outputs = self._record_validation(is_final=True)
        if self.distributed.rank == 0:
            storage.write(get_checkpoint_name(job.trial, job.stage), serialize_checkpoint(network))
        return JobResult(
            self._start_time,
            time.time(),
            validation_outputs,
            self._curves,
            completed_fraction=self._budget.step_count / self.planned_steps,
            extra_cpu_ratio=extra_cpu_ratio,
            warmup_seconds=self._warmup_seconds,
            reserved_seconds=test_steps * self._budget.step_seconds,
        )

    def _create_step_budget(self, test_steps: float) -> StepBudget:
        reserved_steps = self.estimate_validation_steps()
        # For earlier stages, the scheduler reserves the time of the test predictions.
        if len(self.remaining_plans) == 1:
            reserved_steps += test_steps
        graph = self.train_step.graph
        return StepBudget(
            self.workload,
            self.remaining_plans,
            self.planned_steps,
            reserved_steps,
            untimed_steps=graph.untimed_steps if graph else 0,
            all_reduce_min=self.distributed.all_reduce_min,
        )

    def _run_training_loop(self, network: nn.Module) -> float:
        """Train until the step budget is used, and return the mean extra CPU ratio."""
        budget = self._budget
        steps_per_epoch = math.ceil(self.count_samples() / self.batch_size)
        extra_cpu_sum = 0.0
        while budget.remaining_fraction > 0:
            if budget.step_count == 0 or not network.training:
                network.train()
                for module in self.frozen_modules:
                    module.eval()
            extra_cpu_sum += self.send_heartbeat()
            inputs, targets = next(self.batch_iterator)
            loss = self.train_step.train_batch(inputs, targets, budget.start_step())
            self._pending_losses.append(loss)
            if budget.step_count == 1:
                self._record_warm_up()
            # Reading a loss synchronises with the device. On a CPU that costs nothing, and reading
            # more often detects a NaN sooner.
            is_read_due = loss.is_cpu and len(self._pending_losses) >= self._steps_per_curve_point
            is_epoch_end = budget.step_count % steps_per_epoch == 0
            if is_read_due or is_epoch_end or budget.remaining_fraction == 0:
                self._flush_losses()
            if (
                budget.step_count % (VALIDATION_INTERVAL_EPOCHS * steps_per_epoch) == 0
                and budget.remaining_fraction > MIN_REMAINING_FRACTION_TO_VALIDATE
            ):
                validation_start = time.time()
                self._record_validation(is_final=False)
                budget.record_pause(time.time() - validation_start)
        return extra_cpu_sum / budget.step_count

    def _record_warm_up(self) -> None:
        """Time the first step at a new shape, which loads libraries and selects kernels."""
        shape = (self.config.model.backbone, self.plan.size, self.batch_size)
        if shape not in _warmed_up_shapes:
            _warmed_up_shapes.add(shape)
            self._warmup_seconds = time.time() - self._start_time

    def _record_validation(self, is_final: bool) -> NDArray[np.float64]:
        outputs, metrics = self.run_validation(is_final)
        check_finite(outputs.sum())
        sample_count = self._budget.step_count * self.batch_size
        for name, value in metrics.items():
            self._curves.setdefault(f"val/{name}", []).append((sample_count, value))
        return outputs

    @property
    def _steps_per_curve_point(self) -> int:
        return math.ceil(self.planned_steps / LOSS_CURVE_POINT_COUNT)

    def _flush_losses(self) -> None:
        step = self._budget.step_count - len(self._pending_losses)
        losses = self.distributed.all_reduce_sum(torch.stack(self._pending_losses)).cpu()
        for chunk in losses.split(self._steps_per_curve_point):
            step += len(chunk)
            self._curves["train/loss"].append((step * self.batch_size, check_finite(chunk.mean())))
        self._pending_losses = []


def _adjust_batchnorm_momentum(network: nn.Module, step_count: int) -> None:
    """Raise the momentum so that even a short stage replaces its initial running statistics."""
    min_momentum = 1 - MAX_STALE_STATISTICS_WEIGHT ** (1 / step_count)
    for module in network.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm) and module.momentum is not None:
            module.momentum = max(module.momentum, min_momentum)


def check_finite(value: torch.Tensor | float) -> float:
    """Return `value` as a float, or raise NonFiniteLossError if it is NaN or infinite."""
    if not math.isfinite(value):
        raise NonFiniteLossError(
            f"the loss or the network's output is {float(value)}; train.lr may be too high"
        )
    return float(value)
