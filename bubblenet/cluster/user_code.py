"""Find and serialize the user's custom code, which workers and other nodes cannot import."""

import pickle
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from bubblenet.errors import InputError
from bubblenet.search.registry import get_registered_searchers, list_searchers, register_searcher

INSTALL_DIRECTORY_NAMES = {"site-packages", "dist-packages"}


class _ModuleLocation(NamedTuple):
    import_root: Path
    path: Path


def find_user_modules(import_names: Iterable[str]) -> dict[str, Path]:
    """Return every loaded module that shares an import root with one of `import_names`.

    Args:
        import_names: Names of the form `module:attribute`. Other strings are ignored.

    Returns:
        The modules' files, keyed by path relative to the import root. Installed packages and
        bubblenet itself are excluded.
    """
    locations = {name: location for name in list(sys.modules) if (location := _locate_module(name))}
    module_names = [name.partition(":")[0] for name in import_names if ":" in name]
    import_roots = {locations[name].import_root for name in module_names if name in locations}
    return {
        path.relative_to(import_root).as_posix(): path
        for name, (import_root, path) in locations.items()
        if import_root in import_roots and name.partition(".")[0] != "bubblenet"
    }


def serialize_user_code(import_names: Iterable[str]) -> bytes:
    """Serialize `sys.path`, the registered searchers, and those `import_names` in `__main__`.

    Raises:
        InputError: If one of those definitions cannot be pickled.
    """
    from ray import cloudpickle

    global_names = {
        name.removeprefix("__main__:").partition(".")[0]
        for name in import_names
        if name.startswith("__main__:")
    }
    try:
        definitions = cloudpickle.dumps(
            {name: getattr(sys.modules["__main__"], name) for name in global_names}
        )
    except Exception as error:
        raise InputError(
            f"{', '.join(sorted(global_names))} cannot be sent to Ray's workers: {error}. Remove "
            "its references to unpicklable objects, move it to a module, or set cluster.ray=false."
        ) from None
    searchers = {}
    for name, factory in get_registered_searchers(list_searchers()).items():
        # Most runs use no searcher on a worker, so one that cannot be sent must not fail them.
        with suppress(Exception):
            searchers[name] = cloudpickle.dumps(factory)
    import_paths = [str(Path(entry).absolute()) for entry in sys.path]
    return pickle.dumps((import_paths, definitions, searchers))


def load_user_code(user_code: bytes) -> None:
    """Apply the result of `serialize_user_code` to this process."""
    import_paths, definitions, searchers = pickle.loads(user_code)
    sys.path += [entry for entry in import_paths if entry not in sys.path]
    vars(sys.modules["__main__"]).update(pickle.loads(definitions))
    for name, factory in searchers.items():
        with suppress(ImportError):  # Only a job that uses this searcher then fails.
            register_searcher(name, pickle.loads(factory))


def _locate_module(name: str) -> _ModuleLocation | None:
    """Return the location of a loaded source module, or None if it is installed or has no file."""
    # `getattr(module, "__file__")` would trigger the import of a lazy module.
    namespace = getattr(sys.modules.get(name), "__dict__", {})
    path = Path(str(namespace.get("__file__"))).absolute()
    components = name.split(".")
    if path.stem == "__init__":
        components.append("__init__")
    if path.suffix != ".py" or list(path.with_suffix("").parts[-len(components) :]) != components:
        return None
    if INSTALL_DIRECTORY_NAMES & set(path.parts):
        return None
    return _ModuleLocation(path.parents[len(components) - 1], path)
