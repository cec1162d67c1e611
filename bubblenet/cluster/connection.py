"""Attach to a Ray cluster, or start a private one that makes no connection beyond loopback."""

import logging
import os
import secrets
import signal
import site
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import ray
from ray._private import ray_constants
from ray._private.node import Node
from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

from bubblenet.cluster.fork_server import ForkServer, create_socket_directory
from bubblenet.cluster.nodes import get_cluster_hardware
from bubblenet.errors import InputError
from bubblenet.hardware import Hardware

logger = logging.getLogger(__name__)
logger.addHandler(logging.NullHandler())

OBJECT_STORE_BYTES = 256 * 2**20  # Images and checkpoints are passed as files, not as Ray objects.
# A private cluster needs no autoscaler monitor, log monitor or dashboard.
UNUSED_PROCESS_STARTERS = ("start_monitor", "start_log_monitor", "start_api_server")
SYSTEM_CONFIG = {
    "enable_metrics_collection": False,
    # Prestarted workers could not host Train's actors, which have their own runtime environment.
    "enable_worker_prestart": False,
    "prestart_worker_first_driver": False,
}


@contextmanager
def attach_to_cluster(address: str | None) -> Iterator[list[Hardware] | None]:
    """Use the caller's Ray connection if it has one, and otherwise connect to `address`.

    Yields:
        The hardware of each node, or None if there is neither a connection nor an address.

    Raises:
        InputError: If the connection to `address` fails.
    """
    with ExitStack() as stack:
        if address is not None and not ray.is_initialized():
            _connect_to_address(stack, address)
        yield get_cluster_hardware() if ray.is_initialized() else None


@contextmanager
def start_private_cluster(cpus: int, fork_server: ForkServer | None = None) -> Iterator[None]:
    """Run a single-node Ray cluster with `cpus` CPUs for the duration of the block.

    Without `fork_server`, each of Ray's processes imports its modules separately.
    """
    with ExitStack() as stack:
        _start_private_node(stack, cpus, fork_server)
        yield


def _init_ray(address: str, **options: Any) -> None:
    sigterm_handler = signal.getsignal(signal.SIGTERM)
    ray.init(address, log_to_driver=False, logging_level=logging.ERROR, **options)
    if callable(sigterm_handler) and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, sigterm_handler)  # `ray.init` replaces it.


def _manage_connection(stack: ExitStack) -> None:
    """Shut Ray down when `stack` closes. Until then, log the messages that Ray would print.

    Printed messages would corrupt the progress line.
    """

    def log_message(message: dict[str, Any], ignore_prefix: bool) -> None:
        logger.warning("%s", "\n".join(message["lines"]))

    stack.enter_context(patch.object(ray._private.worker, "print_to_stdstream", log_message))
    stack.callback(ray.shutdown)


def _connect_to_address(stack: ExitStack, address: str) -> None:
    _manage_connection(stack)
    try:
        _init_ray(address)
    except (ConnectionError, ValueError, ray.exceptions.AuthenticationError) as error:
        raise InputError(
            f"Cannot attach to Ray at '{address}': {error} "
            "Check the address, or omit --address to run on this machine."
        ) from None


def _start_private_node(stack: ExitStack, cpus: int, fork_server: ForkServer | None) -> None:
    private_home = Path(stack.enter_context(create_socket_directory()))
    # Without this file in its home directory, Ray queries the cloud metadata addresses for its
    # provider, even with usage statistics disabled.
    (private_home / "ray_bootstrap_config.yaml").write_text("{}\n")
    home_environment = {
        "HOME": str(private_home),
        "USERPROFILE": str(private_home),
        # Keep the weights that a custom network has downloaded accessible.
        "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME", str(Path.home() / ".cache")),
        # Keep packages installed with `pip install --user` importable.
        "PYTHONUSERBASE": site.getuserbase(),
    }
    ray_environment = {
        ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        # At Ray's default niceness, other programs would take most of the --minutes budget.
        "RAY_worker_niceness": "0",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
    }
    token_loader = AuthenticationTokenLoader.instance()
    stack.callback(token_loader.reset_cache)
    stack.enter_context(patch.dict(os.environ, ray_environment))
    token_loader.reset_cache()
    # Ray reads ENABLE_RAY_CLUSTERS_ENV_VAR on import, which may have happened already.
    stack.enter_context(patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))
    _manage_connection(stack)
    fork_environment = fork_server.wait_for_environment() if fork_server else {}
    disabled_starters: Any = dict.fromkeys(UNUSED_PROCESS_STARTERS, lambda *args, **kwargs: None)
    with (
        patch.dict(os.environ, home_environment | fork_environment),
        patch.multiple(Node, **disabled_starters),
        # As if ray[default] were missing, the node's agent starts no job, log or metrics server.
        patch("ray._private.utils.get_dashboard_dependency_error", return_value=ImportError()),
    ):
        _init_ray(
            "local",
            num_cpus=cpus,
            object_store_memory=OBJECT_STORE_BYTES,
            include_dashboard=False,
            # Ray sets this directory's mode to 0777, so the owner-only directory is its parent.
            _temp_dir=str(private_home / "r"),
            _system_config=SYSTEM_CONFIG,
        )
