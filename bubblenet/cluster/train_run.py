"""Start a Ray Train run asynchronously, in a placement group that the driver has reserved.

This module uses Train's internal API. Train's controller imports it too, so it imports no torch.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import ray
from ray.train.v2._internal.callbacks.datasets import DatasetsCallback
from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback
from ray.train.v2._internal.constants import get_env_vars_to_propagate
from ray.train.v2._internal.exceptions import WorkerHealthCheckFailedError
from ray.train.v2._internal.execution.callback import WorkerGroupCallback
from ray.train.v2._internal.execution.controller import TrainController
from ray.train.v2._internal.execution.failure_handling import create_failure_policy
from ray.train.v2._internal.execution.scaling_policy import FixedScalingPolicy
from ray.train.v2._internal.execution.worker_group import worker_group
from ray.train.v2._internal.util import ObjectRefWrapper
from ray.train.v2.api.config import FailureConfig, RunConfig, ScalingConfig
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer
from ray.util.placement_group import PlacementGroup

from bubblenet.cluster.nodes import create_node_selector
from bubblenet.cluster.worker import WorkerConfig, run_worker

CONTROLLER_ENVIRONMENT = {
    # The watcher would be another process, and the pool detects a lost worker without it.
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "1",
    "RAY_WARN_BLOCKING_GET_INSIDE_ASYNC": "0",
}


class TrainRun:
    """A `WorkerRun` that is a single-worker Train run. None of its actors outlives the driver."""

    def __init__(
        self,
        name: str,
        worker_config: WorkerConfig,
        placement_group: PlacementGroup,
        environment: dict[str, str],
        storage_path: str,
    ) -> None:
        self._placement_group = placement_group
        (resources,) = placement_group.bundle_specs
        scaling_config = ScalingConfig(use_gpu="GPU" in resources, resources_per_worker=resources)
        # Train must not retry: the pool starts a replacement on any node with free resources.
        failure_config = FailureConfig(controller_failure_limit=0, max_preemption_failures=0)
        trainer = DataParallelTrainer(
            _run_train_loop,
            train_loop_config={"name": name, "worker_config": worker_config},
            scaling_config=scaling_config,
            run_config=RunConfig(  # type: ignore[arg-type]
                name=name,
                storage_path=storage_path,
                failure_config=failure_config,
                worker_runtime_env={"env_vars": environment},
            ),
        )
        # The cleaner is a detached actor, which never exits on a cluster without a dashboard.
        # DatasetsCallback starts a process for Ray Data, which is not used.
        callbacks = [
            callback
            for callback in trainer._create_default_callbacks()
            if not isinstance(callback, PlacementGroupCleanerCallback | DatasetsCallback)
        ]
        self._controller: Any = ray.remote(
            num_cpus=0,
            label_selector=create_node_selector(),
            runtime_env={"env_vars": get_env_vars_to_propagate() | CONTROLLER_ENVIRONMENT},
        )(TrainController).remote(
            train_fn_ref=ObjectRefWrapper(trainer._get_train_func()),
            scaling_policy=_NoAutoscalingPolicy(scaling_config),
            failure_policy=create_failure_policy(failure_config),
            train_run_context=trainer.train_run_context,
            callbacks=[*callbacks, _PlacementGroupCallback(placement_group)],
        )
        self.completion_ref = self._controller.run.remote()  # type: ignore[attr-defined]

    def get_error(self) -> BaseException | None:
        try:
            ray.get(self.completion_ref)
            error = ray.get(self._controller.get_result.remote()).error
        except ray.exceptions.RayError as controller_error:
            return controller_error
        error = next(iter(getattr(error, "worker_failures", {}).values()), error)
        if isinstance(error, WorkerHealthCheckFailedError):
            # The worker died or is unreachable. Return what a plain actor would have raised.
            if isinstance(error.health_check_failure, ray.exceptions.RayActorError):
                return error.health_check_failure
            return ray.exceptions.RayActorError(error_msg=str(error))
        return error

    def stop(self) -> None:
        # Removing the placement group kills the worker.
        ray.util.remove_placement_group(self._placement_group)
        ray.kill(self._controller)


class _NoAutoscalingPolicy(FixedScalingPolicy):
    """Sends no autoscaler requests, which would outlast a killed run by three minutes."""

    def after_controller_start(self, train_run_context: Any) -> None:
        pass

    def _maybe_send_resource_request(self) -> None:
        pass


class _PlacementGroupCallback(WorkerGroupCallback):
    """Makes Train use an existing placement group instead of creating one."""

    def __init__(self, placement_group: PlacementGroup) -> None:
        self._placement_group = placement_group

    @contextmanager
    def on_worker_group_start(self) -> Iterator[None]:
        with patch.object(worker_group, "placement_group", return_value=self._placement_group):
            yield


def _run_train_loop(loop_config: dict[str, Any]) -> None:
    run_worker(loop_config["name"], loop_config["worker_config"])
