"""The Tune trainable, which forwards a candidate's stages to the job queue. It imports no torch."""

from dataclasses import replace
from typing import Any

import ray
from ray import tune


class StageTrainable(tune.Trainable):
    """Each step queues one stage and waits for it, so Tune stops a trial only between stages."""

    def setup(self, config: dict[str, Any], job_queue: Any = None) -> None:
        self._job_queue = job_queue
        self._job = config["job"]

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self._job = new_config["job"]
        return True

    def step(self) -> dict[str, Any]:
        job_result = ray.get(self._job_queue.run_job.remote(self._job))
        self._job = replace(self._job, stage=self._job.stage + 1)
        return {"job_result": job_result}
