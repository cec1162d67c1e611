"""Shared test helpers, and small networks that settings refer to as `support:NAME`."""

import csv
import ctypes
from pathlib import Path

import cv2
import numpy as np
import torch
from torch import nn
from typer.testing import CliRunner

import bubblenet
from bubblenet.cli import app

QUICK_SETTINGS = {
    "model.backbone": "support:tiny",
    "stages.sizes": [16, 24, 32],
    "stages.epochs": 2,
    "cluster.ray": False,
    "cluster.cpus": 1,
    "search.searcher": "random",
    "report.figures": False,
}


def run_quick_search(out, data, settings=(), **arguments):
    arguments = {"trials": 4, "quiet": True, **arguments}
    return bubblenet.run(
        out=out, data=data, settings={**QUICK_SETTINGS, **dict(settings)}, **arguments
    )


def read_csv(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def read_absolute_rows(table):
    """Return the rows of an image table, with absolute paths."""
    return [{**row, "path": str(table.parent / row["path"])} for row in read_csv(table)]


def invoke_cli(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def write_csv(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


def read_untimed_trials(run_directory):
    """Return the rows of trials.csv without the time columns."""
    rows = read_csv(run_directory / "trials.csv")
    for row in rows:
        del row["started"]
        del row["finished"]
    return rows


def train_distributed(workload, job, address, attempt_id, distributed):
    """Run `job` as one rank of a process group on the CPU."""
    from bubblenet.cluster.rendezvous import join_process_group
    from bubblenet.train.stage import try_run_stage

    torch.set_num_threads(1)
    with join_process_group(address, attempt_id, distributed, torch.device("cpu"), 60):
        return try_run_stage(workload, job, torch.device("cpu"), distributed=distributed)


def tiny():
    """Return a two-layer backbone. The stored runs in fixtures/ refer to it by this name."""
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, stride=2),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.Conv2d(8, 16, 3),
        nn.BatchNorm2d(16),
        nn.ReLU(),
    )


def create_wide_network():
    return nn.Sequential(nn.Conv2d(3, 24, 5, stride=2), nn.ReLU(), nn.Conv2d(24, 40, 3), nn.ReLU())


class TrainingHook(nn.Module):
    """Applies `hook` only in training mode, so that the driver's preflight check passes."""

    def __init__(self, hook):
        super().__init__()
        self.hook = hook

    def forward(self, features):
        return self.hook(features) if self.training else features


def _raise_error(features):
    raise RuntimeError("this network is broken")


def create_raising_network():
    return tiny().append(TrainingHook(_raise_error))


def create_batch_sensitive_network():
    """Return a network that fails on a batch of 8 images."""
    hook = TrainingHook(lambda features: _raise_error(features) if len(features) == 8 else features)
    return tiny().append(hook)


def create_diverging_network():
    return tiny().append(TrainingHook(lambda features: features * torch.nan))


def create_crashing_network():
    """Return a network that causes a segmentation fault in training."""
    return tiny().append(TrainingHook(lambda features: ctypes.string_at(0)))


class CompleteClassifier(nn.Module):
    """A classifier with its own head. Its `view` call fails on channels-last tensors."""

    def __init__(self, num_classes):
        super().__init__()
        self.body = tiny().append(nn.AdaptiveAvgPool2d(2))
        self.out = nn.Linear(64, num_classes)

    def forward(self, images):
        return self.out(self.body(images).view(len(images), -1))


def return_non_network():
    return 3


def create_textured_head(seed):
    """Return a synthetic head slice with a fixed outline, and a texture that depends on `seed`."""
    rng = np.random.default_rng(seed)
    y, x = np.mgrid[-1:1:256j, -1:1:256j]
    layers = [cv2.GaussianBlur(rng.normal(size=x.shape), (0, 0), sigma) for sigma in (2, 5)]
    tissue = 90 + sum(15 * layer / layer.std() for layer in layers)
    radius = np.hypot(x / 0.75, y / 0.9)
    return np.clip(np.where(radius < 0.9, tissue, 190 * (radius < 1)), 0, 255).astype(np.uint8)
