"""One baseline trial: fine-tune every layer, and report a checkpoint after each epoch."""

import json
import math
import tempfile
import zlib
from collections.abc import Iterable
from pathlib import Path

import timm
import torch
from ray import tune
from torch import Tensor, nn
from torch.nn import functional

from baseline import recipe
from baseline.file_loader import create_evaluation_loader, create_training_loader
from baseline.memory_loader import MemoryLoader

DIVERGED_LOSS = 1e3  # Reported in place of NaN, which ASHA would not stop.


def train_model(config: dict, directory: Path) -> None:
    task = json.loads((directory / "task.json").read_text())
    torch.set_num_threads(task["threads"])
    torch.manual_seed(zlib.crc32(repr((task["seed"], sorted(config.items()))).encode()))
    model = timm.create_model(
        task["backbone"], pretrained=True, num_classes=task["classes"], drop_rate=config["dropout"]
    )
    is_tuned = task["tuned"]
    if is_tuned:
        model.to(memory_format=torch.channels_last)
        train_loader = MemoryLoader(directory / "train.npy", task["train"], config["strength"])
        val_loader = MemoryLoader(directory / "val.npy", task["val"])
    else:
        train_loader = create_training_loader(task["train"], config["strength"])
        val_loader = create_evaluation_loader(task["val"])
    use_bfloat16 = is_tuned and _has_native_bfloat16()
    optimizer = torch.optim.AdamW(
        model.parameters(),
        config["lr"],
        weight_decay=config["weight_decay"],
        fused=is_tuned or None,
    )
    lr_scheduler = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, config["lr"], recipe.EPOCHS * len(train_loader), pct_start=recipe.WARMUP_FRACTION
    )
    for _ in range(recipe.EPOCHS):
        model.train()
        for images, labels in train_loader:
            with torch.autocast("cpu", torch.bfloat16, enabled=use_bfloat16):
                logits = model(images)
            optimizer.zero_grad()
            functional.cross_entropy(logits.float(), labels).backward()
            optimizer.step()
            lr_scheduler.step()
        loss = functional.cross_entropy(*predict_logits(model, val_loader, use_bfloat16)).item()
        metrics = {
            "loss": loss if math.isfinite(loss) else DIVERGED_LOSS,
            "precision": "bfloat16" if use_bfloat16 else "float32",
        }
        with tempfile.TemporaryDirectory(dir=directory) as checkpoint_directory:
            torch.save(model.state_dict(), Path(checkpoint_directory, "model.pt"))
            tune.report(metrics, checkpoint=tune.Checkpoint.from_directory(checkpoint_directory))


@torch.no_grad()
def predict_logits(
    model: nn.Module, batches: Iterable, use_bfloat16: bool = False
) -> tuple[Tensor, Tensor]:
    """Return the logits and label of every image."""
    model.eval()
    with torch.autocast("cpu", torch.bfloat16, enabled=use_bfloat16):
        logits, labels = zip(*((model(images), labels) for images, labels in batches), strict=True)
    return torch.cat(logits).float(), torch.cat(labels)


def _has_native_bfloat16() -> bool:
    """Check for hardware support, since emulated bfloat16 is many times slower than float32."""
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(name, False) for name in ("avx512_bf16", "amx_bf16"))
