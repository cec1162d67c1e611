"""Build a user-defined network, and compute digests that detect changes to its code."""

import hashlib
import inspect
import json
from pkgutil import resolve_name
from typing import Any

import torch
from torch import nn

from bubblenet.config.python_values import is_import_name
from bubblenet.config.sections.training import Model
from bubblenet.errors import InputError
from bubblenet.train.random_state import preserve_random_state, seed_generators

# Constructor arguments of torch's layers that change the output but no parameter's shape. The list
# and its order are fixed, so that a torch release that adds an attribute does not change a digest.
LAYER_ARGUMENTS = (
    "kernel_size",
    "stride",
    "padding",
    "padding_mode",
    "output_padding",
    "dilation",
    "groups",
    "ceil_mode",
    "count_include_pad",
    "output_size",
    "scale_factor",
    "mode",
    "align_corners",
    "eps",
    "num_groups",
    "num_heads",
    "batch_first",
    "norm_first",
    "dim",
    "negative_slope",
    "alpha",
    "beta",
    "threshold",
    "min_val",
    "max_val",
    "approximate",
)


def build_custom_network(model: Model, class_count: int) -> tuple[nn.Module, bool]:
    """Call the `module:function` in `model.backbone` with `model.options`.

    Returns:
        The network, and whether it outputs class logits: true if the function has `num_classes`.

    Raises:
        InputError: If the function cannot be imported, raises, or returns no `nn.Module`.
    """
    name = model.backbone
    factory = _import_object(name)
    options = {
        key: _import_object(value) if is_import_name(value) else value
        for key, value in model.options.items()
    }
    try:
        outputs_logits = "num_classes" in inspect.signature(factory).parameters
        class_options = {"num_classes": class_count} if outputs_logits else {}
        network = factory(**options, **class_options)
    except Exception as error:
        remedy = "Its keyword arguments are set in model.options."
        raise _create_build_error(name, error, remedy) from None
    if not isinstance(network, nn.Module):
        raise InputError(f"'{name}' must return a torch.nn.Module, got {type(network).__name__}.")
    return network, outputs_logits


def compute_layers_digest(network: nn.Module) -> str:
    """Return the two digests `STRUCTURE:ARGUMENTS`. Format 1 bundles store only the first."""
    arguments = [
        [vars(layer).get(name) for name in LAYER_ARGUMENTS]
        for layer in network.modules()
        if type(layer).__module__.startswith("torch.nn.")
    ]
    arguments_json = json.dumps(arguments, default=lambda value: type(value).__name__)
    return f"{_compute_structure_digest(network)}:{_hash_text(arguments_json)}"


def check_layers(network: nn.Module, name: str, expected_digest: str) -> None:
    """Raise an InputError unless `compute_layers_digest(network)` matches `expected_digest`."""
    structure, _, arguments = compute_layers_digest(network).partition(":")
    expected_structure, _, expected_arguments = expected_digest.partition(":")
    if structure != expected_structure:
        raise InputError(
            f"The layers of '{name}' have changed since it was trained. Restore its code."
        )
    if expected_arguments and arguments != expected_arguments:
        raise InputError(
            f"A layer argument of '{name}', such as a stride or padding, has changed since it was "
            "trained. Restore its code, or train a new model."
        )


def compute_code_digest(model: Model, class_count: int, size: int) -> str:
    """Return the structure digest, followed by the output norm for seeded weights and inputs.

    The norm is omitted if two evaluations differ, which means that the network is nondeterministic.
    """
    output_norms = set()
    for _ in range(2):
        with preserve_random_state(), torch.no_grad():
            seed_generators(0)
            network, _ = build_custom_network(model, class_count)
            output = network.eval()(torch.randn(2, 3, size, size))
            output_norms.add(f"{output.double().norm():.3g}")
    structure = _compute_structure_digest(network)
    return f"{structure} {output_norms.pop()}" if len(output_norms) == 1 else structure


def _compute_structure_digest(network: nn.Module) -> str:
    """Hash the layer types and parameter shapes, which are independent of the torch version."""
    leaf_layers = [module for module in network.modules() if not list(module.children())]
    type_names = [type(layer).__name__ for layer in leaf_layers]
    shapes = [tuple(parameter.shape) for parameter in network.parameters()]
    return _hash_text(repr((type_names, shapes)))


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def _import_object(name: str) -> Any:
    try:
        return resolve_name(name)
    except Exception as error:
        if name.startswith("__main__:"):
            remedy = (
                "It was defined in the notebook or script that trained it. Define it again before "
                "calling bubblenet.load, or call bubblenet.export in that notebook or script."
            )
        else:
            remedy = (
                "The name must have the form module:function, and the module must be installed or "
                "in the working directory."
            )
        raise _create_build_error(name, error, remedy) from None


def _create_build_error(name: str, cause: Exception, remedy: str) -> InputError:
    return InputError(
        f"Cannot build the network '{name}': {type(cause).__name__}: {cause}. {remedy}"
    )
