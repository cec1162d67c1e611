"""The demo through the CLI, on a private Ray cluster: interrupted, resumed and monitored."""

import ipaddress
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from types import SimpleNamespace

import psutil
import pytest
from manual import ROOT
from support import read_csv

# Every Python process of the run imports this. It logs and blocks any non-loopback socket call.
SITECUSTOMIZE_SOURCE = """
import os, sys

def append_line(file_name, text):
    with open(os.path.join(os.path.dirname(__file__), file_name), "a") as file:
        print(text, file=file)

def block_remote_hosts(event, args):
    if event in ("socket.connect", "socket.sendto") and isinstance(args[1], tuple):
        host = args[1][0]
    elif event == "socket.getaddrinfo":
        host = args[0]
    else:
        return
    if host not in (None, "127.0.0.1", "::1", "localhost"):
        append_line("blocked_calls.log", f"{event} {host} from {sys.orig_argv[:3]}")
        raise OSError("blocked by the test")

sys.addaudithook(block_remote_hosts)
append_line("processes.log", sys.orig_argv[:4])
"""


def run_monitored_command(command, environment, should_interrupt=lambda: False):
    """Run `command`, and record its process tree's local addresses and leaked processes."""
    process = subprocess.Popen(
        command,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        process_group=0,
        # The child would otherwise inherit a background test run's SIG_IGN for SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    process_tree = {psutil.Process(process.pid)}
    addresses = set()
    is_interrupted = False
    while process.poll() is None:
        with suppress(psutil.Error):
            process_tree.update(psutil.Process(process.pid).children(recursive=True))
        pids = {member.pid for member in process_tree}
        connections = psutil.net_connections("inet")
        addresses.update(socket.laddr.ip for socket in connections if socket.pid in pids)
        if not is_interrupted and should_interrupt():
            os.killpg(process.pid, signal.SIGINT)  # A terminal sends Ctrl-C to the process group.
            is_interrupted = True
        time.sleep(1)
    _, remaining_processes = psutil.wait_procs(process_tree, timeout=20)
    return SimpleNamespace(
        exit_code=process.returncode,
        output=process.communicate()[0],
        addresses=addresses,
        leaked_processes=[
            member for member in remaining_processes if member.status() != psutil.STATUS_ZOMBIE
        ],
    )


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    root = tmp_path_factory.mktemp("demo")
    out = root / "run"
    home = root / "home"
    home.mkdir()
    (root / "sitecustomize.py").write_text(SITECUSTOMIZE_SOURCE)
    # Omit the test session's Ray variables, so that bubblenet's start-up must set them.
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "TUNE_"))
    }
    python_path = os.pathsep.join([str(root), str(ROOT)])
    environment.update(PYTHONPATH=python_path, HOME=str(home))
    command = [sys.executable, "-m", "bubblenet", "run", "demo", "--out", out]

    def has_two_results():
        return (out / "trials.csv").exists() and len(read_csv(out / "trials.csv")) >= 2

    interrupted = run_monitored_command(command, environment, has_two_results)
    interrupted.trials = read_csv(out / "trials.csv")
    interrupted.file_names = {path.name for path in out.iterdir()}
    resumed = run_monitored_command(command, environment)
    return SimpleNamespace(root=root, out=out, interrupted=interrupted, resumed=resumed)


def test_interrupted_demo_keeps_the_test_set_sealed(demo):
    assert demo.interrupted.exit_code == 1
    assert demo.interrupted.output.endswith("Run the same command again to resume.\n")
    assert not {"summary.json", "model", "test_predictions.csv"} & demo.interrupted.file_names


def test_resumed_demo_runs_the_remaining_stages(demo):
    assert demo.resumed.exit_code == 0, demo.resumed.output
    rows = read_csv(demo.out / "trials.csv")
    assert rows[: len(demo.interrupted.trials)] == demo.interrupted.trials
    assert len({(row["trial"], row["stage"]) for row in rows}) == len(rows)
    assert {row["status"] for row in rows} == {"ok"}
    summary = json.loads((demo.out / "summary.json").read_text())
    assert (summary["search"]["candidates"], summary["test_opened"]) == (9, 1)
    assert summary["test"]["accuracy"] > 0.75


def test_demo_prints_progress_and_result(demo):
    for expected in ("synthetic", " left", "Test accuracy", str(demo.out / "model")):
        assert expected in demo.resumed.output


def test_demo_prints_no_ray_logs(demo):
    for unexpected in ("Traceback", "Warning", "WARNING", "INFO", "raylet", "Tune"):
        assert unexpected not in demo.interrupted.output + demo.resumed.output


def test_demo_binds_only_loopback_addresses(demo):
    addresses = demo.interrupted.addresses | demo.resumed.addresses
    assert addresses
    for address in map(ipaddress.ip_address, addresses):
        assert (getattr(address, "ipv4_mapped", None) or address).is_loopback, addresses


def test_demo_contacts_no_remote_host(demo):
    processes = (demo.root / "processes.log").read_text()
    assert "cluster.fork_server" in processes  # Ray's processes inherit the audit hook from it.
    assert "dashboard.py" not in processes  # The process that would call the metadata addresses.
    blocked_calls = demo.root / "blocked_calls.log"
    assert not blocked_calls.exists(), blocked_calls.read_text()


def test_demo_leaks_no_process(demo):
    assert demo.interrupted.leaked_processes == demo.resumed.leaked_processes == []


def test_demo_writes_no_ray_files_to_the_home_directory(demo):
    assert not list((demo.root / "home").glob("*ray*"))
