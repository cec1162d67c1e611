"""A small, slow network that appends a record for each stage to the file at $STAGE_LOG_PATH."""

import json
import os
import time
from pathlib import Path

import torch
from torch import distributed, nn

STEP_DELAY_S = 0.1
HANG_DURATION_S = 3600


class RecordingModule(nn.Module):
    """An identity layer that records its stage, and hangs once if a file `hang` is by the log."""

    has_recorded = False

    def forward(self, features):
        if self.training:
            log_path = Path(os.environ["STAGE_LOG_PATH"])
            if not self.has_recorded:
                self.has_recorded = True
                append_stage_record(log_path)
            hang_marker = log_path.with_name("hang")
            if hang_marker.exists():
                hang_marker.unlink()
                time.sleep(HANG_DURATION_S)
            time.sleep(STEP_DELAY_S)
        return features


def append_stage_record(log_path):
    world_size = distributed.get_world_size() if distributed.is_initialized() else 1
    record = {"seed": torch.initial_seed(), "ranks": world_size, "source": __file__}
    with log_path.open("a") as file:
        print(json.dumps(record), file=file)


def build_network():
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, stride=2), nn.BatchNorm2d(8), nn.ReLU(), RecordingModule()
    )
