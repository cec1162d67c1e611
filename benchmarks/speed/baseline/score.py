"""Compute test probabilities for each point of a finished search's curve. This is not timed."""

import json
from pathlib import Path

import numpy as np
import timm
import torch

from baseline.file_loader import create_evaluation_loader
from baseline.trainer import predict_logits


def main() -> None:
    task = json.loads(Path("task.json").read_text())
    curve = json.loads(Path("search.json").read_text())["curve"]
    test_examples = json.loads(Path("test.json").read_text())
    model = timm.create_model(task["backbone"], num_classes=task["classes"])
    batches = list(create_evaluation_loader(test_examples))
    checkpoints = [point["checkpoint"] for point in curve]
    probabilities = {}
    for checkpoint in set(checkpoints):
        model.load_state_dict(torch.load(checkpoint))
        logits, _ = predict_logits(model, batches)
        probabilities[checkpoint] = logits.softmax(1).numpy()
    np.save("test.npy", np.stack([probabilities[checkpoint] for checkpoint in checkpoints]))


if __name__ == "__main__":
    main()
