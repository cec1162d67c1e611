"""Build a backbone, load its initial weights, and freeze its first blocks."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path

import timm
from safetensors import safe_open
from safetensors.torch import save_model
from torch import nn

from bubblenet.config.sections.training import Model
from bubblenet.data.cache.checksums import is_intact, replace_entry
from bubblenet.errors import InputError, format_suggestion
from bubblenet.train.models.custom_network import build_custom_network
from bubblenet.train.models.torchvision_backbones import (
    TORCHVISION_PREFIX,
    build_torchvision_backbone,
)
from bubblenet.train.random_state import preserve_random_state

DEFAULT_INPUT_SIZE = 224
MAX_ERROR_SUMMARY_LENGTH = 200


def build_backbone(model: Model, class_count: int) -> tuple[nn.Module, bool]:
    """Return the backbone, without loading weights, and whether it already outputs class logits."""
    if model.is_custom:
        return build_custom_network(model, class_count)
    if model.options:
        raise InputError(
            f"model.options applies only to a custom network, but model.backbone is "
            f"'{model.backbone}'. Remove model.options."
        )
    if not _is_timm_backbone(model):
        return build_torchvision_backbone(model.backbone), False
    return _build_timm_backbone(model.backbone), False


def get_pretraining_size(model: Model) -> int | None:
    """Return the image size that the backbone was pretrained at, or None for a custom network."""
    if _is_timm_backbone(model):
        return _get_pretrained_config(model.backbone).input_size[-1]
    return None if model.is_custom else DEFAULT_INPUT_SIZE


def resolve_initial_weights(
    model: Model, cache_root: Path, example_setting: str = "model.weights=FILE"
) -> Path | None:
    """Return the file of the backbone's initial weights, or None if it starts without one.

    Args:
        model: The network's settings.
        cache_root: The cache directory, into which pretrained weights are downloaded once.
        example_setting: The `KEY=VALUE` that error messages suggest for a local weights file.

    Raises:
        InputError: If `model.weights` is not a file, or the download fails.
    """
    if model.weights is not None:
        if not model.weights.is_file():
            key = example_setting.partition("=")[0]
            raise InputError(f"{key}: {model.weights} is not a file.")
        return model.weights
    if model.is_custom or not model.pretrained:
        return None
    if _is_timm_backbone(model):
        stem = f"{model.backbone.split('.')[0]}.{_get_pretrained_config(model.backbone).tag}"
    else:
        stem = model.backbone.replace("/", "-")
    path = cache_root / "weights" / f"{stem}.safetensors"
    # A file without a checksum was written by the user, or by version 0.1.0.
    if not is_intact(path, validate=lambda file: safe_open(file, "pt")):
        backbone = _download_backbone(model, example_setting)
        path.parent.mkdir(parents=True, exist_ok=True)
        with replace_entry(path) as temporary_path:
            save_model(backbone, str(temporary_path))
    return path


def load_weights(backbone: nn.Module, path: Path) -> None:
    """Load all of the backbone's weights from `path`. Extra keys, such as a head's, are ignored."""
    try:
        state = timm.models.load_state_dict(str(path), weights_only=True)
        missing_keys = backbone.load_state_dict(state, strict=False).missing_keys
    except Exception as error:
        raise InputError(
            f"Cannot load {path} into the backbone ({summarize_error(error)}). model.weights must "
            "be a safetensors or PyTorch state dict of model.backbone."
        ) from None
    if missing_keys:
        raise InputError(
            f"{path} lacks {len(missing_keys)} of the backbone's weights, such as "
            f"'{missing_keys[0]}'. Set model.backbone to the architecture that it was saved from."
        )


def freeze_blocks(backbone: nn.Module, trainable_fraction: float) -> list[nn.Module]:
    """Freeze all but the last `trainable_fraction` of the blocks.

    Returns:
        The frozen normalisation layers with running statistics, which must stay in eval mode.
    """
    blocks = _group_parameters_by_block(backbone)
    frozen_count = len(blocks) - math.ceil(trainable_fraction * len(blocks) - 1e-9)
    for block in blocks[:frozen_count]:
        for parameter in block:
            parameter.requires_grad_(False)
    return [module for module in backbone.modules() if _is_frozen_norm(module)]


def summarize_error(error: Exception) -> str:
    """Return the message of a torch error as one truncated line."""
    return " ".join(str(error).split())[:MAX_ERROR_SUMMARY_LENGTH]


def _build_timm_backbone(name: str) -> nn.Module:
    if _get_pretrained_config(name).fixed_input_size:
        try:  # Most vision transformers can interpolate their position embedding.
            return timm.create_model(
                name, num_classes=0, dynamic_img_size=True, dynamic_img_pad=True
            )
        except TypeError:
            pass
    return timm.create_model(name, num_classes=0)


def _download_backbone(model: Model, example_setting: str) -> nn.Module:
    try:
        with preserve_random_state(), _suppress_hub_warnings():
            if _is_timm_backbone(model):
                return timm.create_model(model.backbone, pretrained=True, num_classes=0)
            return build_torchvision_backbone(model.backbone, pretrained=True)
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"Cannot download the pretrained weights of '{model.backbone}' "
            f"({str(error).strip().splitlines()[0]}). Check the connection, pass a local file with "
            f"--set {example_setting}, or start from random weights with "
            "--set model.pretrained=false."
        ) from None


@contextmanager
def _suppress_hub_warnings() -> Iterator[None]:
    """Hide huggingface_hub's warning about unauthenticated downloads until the context exits."""
    logger = logging.getLogger("huggingface_hub")
    previous_level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(previous_level)


def _group_parameters_by_block(backbone: nn.Module) -> list[list[nn.Parameter]]:
    """Group the parameters from input to output, by timm's `group_matcher` or else by layer."""
    if hasattr(backbone, "group_matcher"):
        matcher = backbone.group_matcher(coarse=False)  # type: ignore[operator]
        groups = timm.models.group_parameters(backbone, matcher, return_values=True)
        return [groups[index] for index in sorted(groups)]
    layers = (list(module.parameters(recurse=False)) for module in backbone.modules())
    return [parameters for parameters in layers if parameters]


def _is_frozen_norm(module: nn.Module) -> bool:
    parameters = list(module.parameters(recurse=False))
    if not parameters or not hasattr(module, "running_mean"):
        return False
    return not any(parameter.requires_grad for parameter in parameters)


def _is_timm_backbone(model: Model) -> bool:
    return not (model.is_custom or model.backbone.startswith(TORCHVISION_PREFIX))


def _get_pretrained_config(name: str) -> timm.models.PretrainedCfg:
    if not timm.is_model(name):
        # timm has too many models to list them in the message.
        close_names = get_close_matches(name, timm.list_models(), n=1, cutoff=0.7)
        if close_names:
            hint = format_suggestion(name, close_names)
        else:
            hint = "timm.list_models() returns the valid names."
        raise InputError(f"timm has no backbone '{name}'. {hint}")
    try:
        return timm.models.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    except RuntimeError:
        tags = timm.list_pretrained(f"{name.split('.')[0]}.*")
        raise InputError(f"timm has no weights '{name}'. {format_suggestion(name, tags)}") from None
