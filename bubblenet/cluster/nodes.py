"""List a cluster's nodes, and place work on or off particular nodes."""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import ray
from ruamel.yaml import YAML

from bubblenet.hardware import Hardware, ScalingConfig

NodeInfo = dict[str, Any]  # An entry of `ray.nodes()`.

NODE_ID_LABEL = "ray.io/node-id"
MAX_NODES_PER_TYPE = 1000  # Caps an autoscaler's `max_workers`.


def get_current_node_id() -> str:
    return ray.get_runtime_context().get_node_id()


def create_node_selector(node_id: str | None = None) -> dict[str, str]:
    """Return a label selector for one node, by default the caller's."""
    return {NODE_ID_LABEL: node_id or get_current_node_id()}


def create_exclusion_selector(node_ids: Collection[str]) -> dict[str, str]:
    """Return a label selector for every node except `node_ids`."""
    return {NODE_ID_LABEL: f"!in({','.join(node_ids)})"} if node_ids else {}


def run_on_node(node_id: str, function: Callable[..., Any], *arguments: Any) -> ray.ObjectRef:
    """Submit `function(*arguments)` to a node, as a task that needs no free CPU."""
    task = ray.remote(num_cpus=0, label_selector=create_node_selector(node_id))(function)
    return task.remote(*arguments)


def get_live_nodes() -> dict[str, NodeInfo]:
    """Return the live nodes by ID."""
    return {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}


def get_eligible_nodes(scaling_config: ScalingConfig) -> dict[str, NodeInfo]:
    """Return the live nodes that have the resources for one worker, by ID."""

    def can_host_worker(node: NodeInfo) -> bool:
        hardware = _parse_resources(node["Resources"])
        return (
            hardware.cpus >= scaling_config.cpus_per_worker
            and hardware.gpus >= scaling_config.gpus_per_worker
        )

    return {node_id: node for node_id, node in get_live_nodes().items() if can_host_worker(node)}


def get_cluster_hardware() -> list[Hardware]:
    """Return the live nodes, or the nodes that an autoscaler may start if their total is larger."""
    live_hardware = [_parse_resources(node["Resources"]) for node in get_live_nodes().values()]
    # `ray up` writes this file on the head. Ray has no API for an autoscaler's limits.
    autoscaler_hardware = read_autoscaler_hardware(Path.home() / "ray_bootstrap_config.yaml")
    return max(live_hardware, autoscaler_hardware, key=_count_gpus_and_cpus)


def read_autoscaler_hardware(config_path: Path) -> list[Hardware]:
    """Return the nodes of a cluster launcher's config at full scale, or [] if it does not exist."""
    if not config_path.exists():
        return []
    config = YAML(typ="safe").load(config_path) or {}
    nodes: list[Hardware] = []
    for name, node_type in config.get("available_node_types", {}).items():
        max_workers = min(config["max_workers"], MAX_NODES_PER_TYPE)
        if name == config["head_node_type"]:
            node_count = 1 + min(node_type.get("max_workers", 0), max_workers)
        else:
            node_count = min(node_type.get("max_workers", max_workers), max_workers)
        nodes += [_parse_resources(node_type.get("resources", {}))] * node_count
    return nodes


def format_node_name(node: NodeInfo) -> str:
    return f"{node['NodeManagerHostname']} ({node['NodeManagerAddress']})"


def _count_gpus_and_cpus(nodes: list[Hardware]) -> tuple[int, int]:
    return sum(node.gpus for node in nodes), sum(node.cpus for node in nodes)


def _parse_resources(resources: dict[str, float]) -> Hardware:
    return Hardware(
        cpus=int(resources.get("CPU", 0)),
        gpus=int(resources.get("GPU", 0)),
        memory_bytes=int(resources.get("memory", 0)),
    )
