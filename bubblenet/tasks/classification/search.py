"""The successive-halving search whose checkpoints classify images."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bubblenet.cluster.local import call_in_process
from bubblenet.ensembles.members import FineTunedMember
from bubblenet.ensembles.worker_predictions import predict_rows
from bubblenet.experiment.multi_fidelity import MultiFidelitySearch
from bubblenet.metrics.scores import Probabilities
from bubblenet.storage.events import StageFinished
from bubblenet.tasks.classification.preparation import PreparedImages
from bubblenet.train.models.custom_network import build_custom_network, compute_layers_digest
from bubblenet.train.plan import plan_stages

MIN_SHARD_IMAGES = 128  # Each shard builds the network again.


class FineTuningSearch(MultiFidelitySearch[PreparedImages]):
    """Implements `ClassifierSearch` with fine-tuned checkpoints."""

    eligible_count: int | None = None

    def create_member(self, result: StageFinished) -> FineTunedMember:
        params = self.get_params(result.trial)
        # The bundle holds all weights, and must not reveal the path of the initial ones.
        model = self.config.with_params({**params, "model.weights": None}).model
        layers_digest = None
        if model.is_custom:
            network, _ = build_custom_network(model, len(self.prepared.data.classes))
            layers_digest = compute_layers_digest(network)
        return FineTunedMember(
            trial=result.trial,
            stage=result.stage,
            size=result.size,
            flip_tta=plan_stages(self.config.with_params(params))[result.stage].flip_tta,
            preprocess=self.config.preprocess,
            model=model,
            layers_digest=layers_digest,
        )

    def predict_members(
        self, results: Sequence[StageFinished], rows: NDArray[np.int64], use_workers: bool
    ) -> tuple[Probabilities, list[float]]:
        executor = self.context.executor
        shard_count = 1
        if use_workers and not executor.scaling_config.uses_cuda:
            worker_count = executor.scaling_config.worker_count
            shard_count = max(min(worker_count, len(rows) // MIN_SHARD_IMAGES), 1)
        functions = [
            partial(predict_rows, member, shard)
            for member in map(self.create_member, results)
            for shard in np.array_split(rows, shard_count)
        ]
        call_functions = executor.call_workers if use_workers else call_in_process
        outputs = call_functions(self.create_workload(), functions)
        probabilities, seconds = zip(*outputs, strict=True)
        milliseconds = 1000 * np.reshape(seconds, (len(results), -1)).sum(1) / len(rows)
        shape = (len(results), len(rows), -1)
        return np.concatenate(probabilities).reshape(shape), milliseconds.tolist()

    def build_summary_entries(self, test_set: object) -> dict[str, Any]:
        return {"search": self.summarize_search()}
