"""Test the server and its hook with a stub at the path of Ray's worker script."""

import json
import os
import subprocess
import sys

import psutil
import pytest
from loopback_cluster import wait_until

from bubblenet.cluster.fork_server import start_fork_server

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks only on Linux")

SCRIPT = """
import json, os, sys
is_forked = "ray" in sys.modules
import numpy
print(json.dumps({
    "is_forked": is_forked, "pid": os.getpid(), "arguments": sys.argv[1:], "cwd": os.getcwd(),
    "marker": os.environ.get("MARKER"), "random": numpy.random.random(),
}), flush=True)
sys.stdin.read()
"""


@pytest.fixture(scope="module")
def fork_environment():
    with start_fork_server(["numpy.random", "ray"]) as server:
        yield server.wait_for_environment()


@pytest.fixture
def script_launcher(tmp_path, fork_environment):
    """A function that starts the stub, and returns its process and the state that it prints."""
    processes = []

    def start_script(name="ray/_private/workers/default_worker.py", **environment):
        script = tmp_path / name
        script.parent.mkdir(parents=True, exist_ok=True)
        script.write_text(SCRIPT)
        process = subprocess.Popen(
            [sys.executable, script, "--option", "a b"],
            env=os.environ | fork_environment | environment,
            cwd=tmp_path,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        processes.append(process)
        return process, json.loads(process.stdout.readline())

    yield start_script
    for process in processes:
        process.communicate(timeout=30)


def test_forked_process_inherits_state_of_proxy(script_launcher, tmp_path):
    proxy, state = script_launcher(MARKER="é")
    assert state["is_forked"]
    assert state["pid"] != proxy.pid
    assert state["arguments"] == ["--option", "a b"]
    assert (state["cwd"], state["marker"]) == (str(tmp_path), "é")
    assert state["random"] != script_launcher()[1]["random"]


def test_forked_process_exits_with_proxy(script_launcher):
    proxy, state = script_launcher()
    psutil.Process(state["pid"]).suspend()
    proxy.kill()
    wait_until(lambda: not psutil.pid_exists(state["pid"]), timeout_s=30)


def test_proxy_exits_with_forked_process(script_launcher):
    proxy, state = script_launcher()
    psutil.Process(state["pid"]).kill()
    assert proxy.wait(30) is not None


def test_fork_hook_runs_other_scripts_with_user_sitecustomize(
    script_launcher, fork_environment, tmp_path
):
    (tmp_path / "sitecustomize.py").write_text("import os; os.environ['MARKER'] = 'customised'")
    import_path = f"{fork_environment['PYTHONPATH']}{os.pathsep}{tmp_path}"
    _, state = script_launcher("user_script.py", PYTHONPATH=import_path)
    assert (state["is_forked"], state["marker"]) == (False, "customised")


def test_fork_hook_starts_worker_normally_without_server(script_launcher, tmp_path):
    proxy, state = script_launcher(BUBBLENET_FORK_SERVER=str(tmp_path / "missing"))
    assert (state["is_forked"], state["pid"]) == (False, proxy.pid)
