"""Inference from a run's checkpoints on its workers, which receive no labels."""

import time

import numpy as np
import torch
from numpy.typing import NDArray

from bubblenet.data.dataset import TrainValData
from bubblenet.ensembles.members import FineTunedMember
from bubblenet.metrics.scores import Probabilities
from bubblenet.storage.backend import Storage
from bubblenet.storage.stages import get_checkpoint_name
from bubblenet.train.trainer import HeartbeatFn
from bubblenet.train.workload import Workload

IMAGES_PER_HEARTBEAT = 512


def predict_rows(
    member: FineTunedMember,
    rows: NDArray[np.int64],
    workload: Workload[TrainValData],
    device: torch.device,
    send_heartbeat: HeartbeatFn,
) -> tuple[Probabilities, float]:
    """Return the probabilities for `rows` of the image cache, and the inference time in seconds."""
    storage = Storage(workload.checkpoint_directory)
    checkpoint = storage.read(get_checkpoint_name(member.trial, member.stage))
    network = member.load_classifier(len(workload.data.classes), checkpoint).to(device)
    images = workload.data.cache.load_images(member.size)
    network.predict_probabilities(images, rows[:1])  # Warm up the kernels before timing.
    start_time = time.perf_counter()
    batches = []
    for start in range(0, len(rows), IMAGES_PER_HEARTBEAT):
        send_heartbeat()
        batch_rows = rows[start : start + IMAGES_PER_HEARTBEAT]
        batches.append(member.predict_probabilities(network, images, batch_rows, {}))
    return np.concatenate(batches), time.perf_counter() - start_time
