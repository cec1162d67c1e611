"""Check that every node has the driver's version of bubblenet and can use the run's storage."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import ray

from bubblenet.cluster.nodes import create_node_selector, format_node_name, get_eligible_nodes
from bubblenet.errors import InputError
from bubblenet.gpus import detect_gpus
from bubblenet.hardware import ScalingConfig
from bubblenet.storage.backend import Storage, StorageError

MARKER_NAME = ".driver"
NODE_CHECK_TIMEOUT_S = 60  # A slower node is checked when a worker starts on it.


@dataclass(frozen=True)
class NodeCheck:
    """What a node must have in common with the driver."""

    driver_version: str
    storage_location: str | None = None  # None if the workers use no shared storage.
    token: bytes = b""  # The content of the marker file that the driver has written there.

    def verify_current_node(self) -> None:
        """Raise InputError if this node has another version, or cannot read the marker file."""
        node_version = version("bubblenet")
        if node_version != self.driver_version:
            raise InputError(
                f"it has bubblenet {node_version}, but the driver has {self.driver_version}"
            )
        if self.storage_location is None:
            return
        storage = Storage(self.storage_location)
        if storage.read(MARKER_NAME) != self.token:
            raise InputError(f"it cannot read the driver's files in {self.storage_location}")
        write_test_name = f"{MARKER_NAME}-{secrets.token_hex(4)}"
        storage.write(write_test_name, b"")
        storage.delete(write_test_name)


@contextmanager
def prepare_node_check(storage: Storage | None) -> Iterator[NodeCheck]:
    """Keep a marker file in `storage` for `check_nodes`, and for nodes that join later."""
    if storage is None:
        yield NodeCheck(version("bubblenet"))
        return
    token = secrets.token_hex(8).encode()
    storage.write(MARKER_NAME, token)
    try:
        yield NodeCheck(version("bubblenet"), storage.location, token)
    finally:
        with suppress(StorageError):
            if storage.read(MARKER_NAME) == token:  # Otherwise another driver owns the run now.
                storage.delete(MARKER_NAME)


def find_gpu_problem() -> str | None:
    """Return why torch cannot use the GPU that Ray lists for this node, or None if it can."""
    gpus = detect_gpus()
    return gpus.problem or (None if gpus.count else "Ray lists a GPU that torch does not find.")


def check_nodes(node_check: NodeCheck, scaling_config: ScalingConfig) -> dict[str, str]:
    """Check each node that could host a worker.

    Returns:
        The reason for each node whose GPUs are unusable, by node ID.

    Raises:
        InputError: If a node has another version of bubblenet, or cannot use the storage.
    """
    nodes = get_eligible_nodes(scaling_config)
    needs_gpu = scaling_config.gpus_per_worker > 0
    # The process exits afterwards, because CUDA's device list is fixed once it has been read.
    task = ray.remote(num_cpus=0, max_calls=1)(_check_current_node)
    node_ids: dict[Any, str] = {}  # By the reference to the task's result.
    for node_id in nodes:
        node_task = task.options(label_selector=create_node_selector(node_id))
        node_ids[node_task.remote(node_check, needs_gpu)] = node_id
    finished_refs, timed_out_refs = ray.wait(
        list(node_ids), num_returns=len(node_ids) or 1, timeout=NODE_CHECK_TIMEOUT_S
    )
    for result_ref in timed_out_refs:
        ray.cancel(result_ref, force=True)
    gpu_problems = {}
    for result_ref in finished_refs:
        node_id = node_ids[result_ref]
        try:
            if problem := ray.get(result_ref):
                gpu_problems[node_id] = problem
        except ray.exceptions.RayTaskError as error:
            cause = str(error.cause).strip().splitlines()[-1].rstrip(".")
            remedy = "Install the driver's version of bubblenet on every node."
            if node_check.storage_location is not None:
                remedy += (
                    " --out must be a directory that all nodes share, or an s3:// location for "
                    "which all nodes have credentials."
                )
            raise InputError(
                f"Node {format_node_name(nodes[node_id])} failed its check: {cause}. {remedy}"
            ) from None
        except ray.exceptions.RayError:
            continue  # The node has just left the cluster.
    return gpu_problems


def _check_current_node(node_check: NodeCheck, needs_gpu: bool) -> str | None:
    node_check.verify_current_node()
    return find_gpu_problem() if needs_gpu else None
