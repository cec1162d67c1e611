"""Run a worker as a plain Ray actor, which starts faster than a Ray Train run."""

from typing import Any

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from bubblenet.cluster.worker import WorkerConfig, run_worker


class ActorRun:
    """A `WorkerRun` for a worker that needs nothing from Ray Train."""

    def __init__(
        self,
        name: str,
        worker_config: WorkerConfig,
        placement_group: PlacementGroup,
        environment: dict[str, str],
    ) -> None:
        self._placement_group = placement_group
        (resources,) = placement_group.bundle_specs
        actor_class: Any = ray.remote(
            num_cpus=resources["CPU"],
            num_gpus=resources.get("GPU", 0),
            scheduling_strategy=PlacementGroupSchedulingStrategy(placement_group),
            runtime_env={"env_vars": environment},
        )(_WorkerActor)
        self._actor: Any = actor_class.remote()
        self.completion_ref = self._actor.run_jobs.remote(name, worker_config)

    def get_error(self) -> BaseException | None:
        try:
            ray.get(self.completion_ref)
        except ray.exceptions.RayTaskError as error:
            return error.cause
        except ray.exceptions.RayError as error:
            return error
        return None

    def stop(self) -> None:
        ray.kill(self._actor)
        ray.util.remove_placement_group(self._placement_group)


class _WorkerActor:
    def run_jobs(self, name: str, worker_config: WorkerConfig) -> None:
        run_worker(name, worker_config)
