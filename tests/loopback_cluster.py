"""A multi-node Ray cluster of `ray start` processes on loopback addresses, with logical GPUs."""

import json
import os
import secrets
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from network_isolation import is_isolated

TESTS_DIRECTORY = Path(__file__).parent
HEAD_ADDRESS = "127.0.0.2:6379"
LIST_RESOURCES_SCRIPT = f"""
import json, ray
ray.init("{HEAD_ADDRESS}", logging_level="error")
actors = ray._private.state.actors().values()
groups = ray.util.placement_group_table().values()
print(json.dumps(
    [actor["ActorClassName"] for actor in actors if actor["State"] != "DEAD"]
    + [group["bundles"] for group in groups if group["state"] != "REMOVED"]
))
"""


def wait_until(condition, timeout_s=180):
    """Poll `condition` until it returns a true value, and return that value."""
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"Timed out after {timeout_s} s waiting for {condition}"
        time.sleep(0.25)
    return result


def assert_isolated():
    assert is_isolated(), "Run this through tests/network_isolation.py, which `ray start` needs."


def list_process_tree(process):
    with suppress(psutil.Error):
        root = psutil.Process(process.pid)
        return [root, *root.children(recursive=True)]
    return []


def kill_processes(processes):
    for process in processes:
        with suppress(psutil.Error):
            process.kill()


class DriverProcess(subprocess.Popen):
    """A bubblenet command that runs in the background."""

    def __init__(self, arguments, environment, log_path):
        self._log_path = log_path
        with log_path.open("w") as log_file:
            super().__init__(
                [sys.executable, "-m", "bubblenet", *map(str, arguments)],
                cwd=TESTS_DIRECTORY,
                env=environment,
                stdout=log_file,
                stderr=subprocess.STDOUT,
            )

    def read_output(self):
        return self._log_path.read_text()


class LoopbackCluster:
    """A head node without CPUs, and worker nodes that each have one CPU, one GPU and a cache."""

    def __init__(self, directory, include_dashboard=False):
        assert_isolated()
        self.directory = directory
        self.nodes = []
        self._include_dashboard = include_dashboard
        self._head = None
        self._started_count = 0
        self._stage_log_path = directory / "stages.jsonl"
        self._stage_log_path.touch()
        (directory / "ray_bootstrap_config.yaml").write_text("{}\n")
        inherited_environment = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("RAY_", "TUNE_"))
        }
        self.environment = inherited_environment | {
            "HOME": str(directory),
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "GLOO_SOCKET_IFNAME": "lo",
            "RAY_USAGE_STATS_ENABLED": "0",
            # At Ray's default niceness, other tests starve the workers and node checks time out.
            "RAY_worker_niceness": "0",
            "BUBBLENET_CACHE": str(directory / "cache-head"),
            "STAGE_LOG_PATH": str(self._stage_log_path),
        }
        self._ray_directory = tempfile.TemporaryDirectory(prefix="bn", dir="/tmp")

    def start(self, node_count):
        """Start the head node, and then `node_count` worker nodes."""
        options = ["--head", "--num-cpus=0", "--num-gpus=0"]
        options += [f"--include-dashboard={self._include_dashboard}"]
        options += [f"--temp-dir={self._ray_directory.name}"]
        self._head = self._start_ray_process(options, {})
        for _ in range(node_count):
            self.add_node()

    def add_node(self, **environment):
        cache = {"BUBBLENET_CACHE": str(self.directory / f"cache-{self._started_count}")}
        options = [f"--address={HEAD_ADDRESS}", "--num-cpus=1", "--num-gpus=1"]
        options += ["--dashboard-agent-listen-port=0"]
        node = self._start_ray_process(options, cache | environment)
        self.nodes.append(node)
        return node

    def kill_node(self, node):
        kill_processes(list_process_tree(node))
        node.wait()
        self.nodes.remove(node)

    def close(self):
        for node in list(self.nodes):
            self.kill_node(node)
        if self._head:
            kill_processes(list_process_tree(self._head))
            self._head.wait()
        self._ray_directory.cleanup()

    def list_train_workers(self):
        workers = []
        for node in self.nodes:
            for process in list_process_tree(node):
                with suppress(psutil.Error, IndexError):
                    if "RayTrainWorker" in process.cmdline()[0]:
                        workers.append(process)
        return workers

    def list_live_resources(self):
        """Return the class names of live actors, and the bundles of live placement groups."""
        command = [sys.executable, "-c", LIST_RESOURCES_SCRIPT]
        process = subprocess.run(command, env=self.environment, capture_output=True, check=True)
        return json.loads(process.stdout.splitlines()[-1])

    def read_stage_log(self):
        """Return the entry that `recording_network` wrote for each stage that began training."""
        return [json.loads(line) for line in self._stage_log_path.read_text().splitlines()]

    def start_driver(self, *arguments):
        log_path = self.directory / f"driver-{secrets.token_hex(4)}.txt"
        return DriverProcess(arguments, self.environment, log_path)

    def _start_ray_process(self, options, environment):
        command = [Path(sys.executable).with_name("ray"), "start", "--block", *options]
        command += [f"--node-ip-address=127.0.0.{2 + self._started_count}"]
        command += ["--object-store-memory=100000000", "--min-worker-port=0", "--max-worker-port=0"]
        self._started_count += 1
        log_path = self.directory / f"ray-{self._started_count}.txt"
        with log_path.open("w") as log_file:
            process = subprocess.Popen(
                command,
                env=self.environment | environment,
                stdout=log_file,
                stderr=subprocess.STDOUT,
            )
        wait_until(
            lambda: "Ray runtime started" in log_path.read_text() or process.poll() is not None
        )
        assert process.poll() is None, log_path.read_text()
        return process
