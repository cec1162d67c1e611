"""Hyperparameter search, staged training and ensembles on Ray, for medical images.

Importing this package loads no heavy library, and changes no warning filter, logger or seed.
"""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from bubblenet.api import (
    ablate,
    audit,
    compare,
    ensemble,
    estimate,
    evaluate,
    export,
    fetch,
    load,
    run,
)
from bubblenet.errors import InputError, RunError

if TYPE_CHECKING:
    from bubblenet.benchmark.runner import Comparison
    from bubblenet.commands.audit import AuditResult
    from bubblenet.commands.estimate import Estimate
    from bubblenet.ensembles.bundle import Bundle
    from bubblenet.ensembles.predictions import Predictions
    from bubblenet.storage.directories import Result

__version__ = "0.2.0.dev0"

__all__ = [
    "AuditResult",
    "Bundle",
    "Comparison",
    "Estimate",
    "InputError",
    "Predictions",
    "Result",
    "RunError",
    "ablate",
    "audit",
    "compare",
    "ensemble",
    "estimate",
    "evaluate",
    "export",
    "fetch",
    "load",
    "run",
]

# The modules of the result types, which are imported on first access.
_LAZY_TYPES = {
    "AuditResult": "bubblenet.commands.audit",
    "Bundle": "bubblenet.ensembles.bundle",
    "Comparison": "bubblenet.benchmark.runner",
    "Estimate": "bubblenet.commands.estimate",
    "Predictions": "bubblenet.ensembles.predictions",
    "Result": "bubblenet.storage.directories",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_TYPES:
        raise AttributeError(f"module 'bubblenet' has no attribute {name!r}")
    return resolve_name(f"{_LAZY_TYPES[name]}:{name}")
