"""Convert the Python objects that settings accept to values that YAML can represent."""

import inspect
import re
import sys
from collections.abc import Mapping
from typing import Any, TypeGuard

from bubblenet.errors import InputError

IMPORT_NAME_PATTERN = re.compile(r"[^\W\d][\w.]*:[^\W\d][\w.]*")


def to_plain_value(value: Any) -> Any:
    """Return a copy with callables as `module:name`, and a `Space` as its ranges and lists."""
    if isinstance(value, Mapping):
        return {key: to_plain_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_plain_value(item) for item in value]
    if hasattr(value, "to_setting"):
        return to_plain_value(value.to_setting())
    if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
        return value.tolist()
    return _get_import_name(value) if callable(value) else value


def is_import_name(value: object) -> TypeGuard[str]:
    """Return whether `value` is a string of the form `module:name`."""
    return isinstance(value, str) and bool(IMPORT_NAME_PATTERN.fullmatch(value))


def _get_import_name(factory: Any) -> str:
    if not (inspect.isfunction(factory) or inspect.isclass(factory)):
        raise InputError(
            f"A setting cannot be an instance of {type(factory).__name__}, because each candidate "
            "builds a new network. Pass the class or a factory function, with its arguments in "
            "model.options."
        )
    name = factory.__qualname__
    if not hasattr(sys.modules.get(factory.__module__), name):
        raise InputError(
            f"'{name}' cannot be imported by name. Define it with def or class, at the top level "
            "of your notebook, script or module."
        )
    return f"{factory.__module__}:{name}"
