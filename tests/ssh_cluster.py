"""Start two hosts from ssh.yaml with `ray up`, and complete a run on them with `ray submit`.

It needs sshd, rsync, real root, and a network namespace that has only loopback:

    sudo unshare --net python tests/network_isolation.py --init python tests/ssh_cluster.py

Each host has its own PID namespace, home directory and /tmp/ray, because the config's commands
include `ray stop`.
"""

import getpass
import json
import os
import pwd
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from loopback_cluster import TESTS_DIRECTORY, assert_isolated, wait_until
from ruamel.yaml import YAML

from bubblenet.commands.templates import write_launchers
from bubblenet.data.imaging.phantoms import generate_phantoms

HOST_ADDRESSES = ("127.0.0.2", "127.0.0.3")
BIN_DIRECTORY = Path(sys.executable).parent
RUN_CONFIG = """
model: {backbone: 'recording_network:build_network'}
stages: {sizes: [16, 24]}
cluster: {gpus: [1, 2]}
"""


def start_host(directory, address):
    home = directory / address
    home.mkdir()
    variables = (
        f"PATH={BIN_DIRECTORY}:$PATH GLOO_SOCKET_IFNAME=lo STAGE_LOG_PATH={directory}/stages.jsonl"
    )
    for name in (".bashrc", ".profile"):
        (home / name).write_text(f"export {variables}\n")
    passwd = Path("/etc/passwd").read_text()  # sshd reads the home directory from this file.
    (home / "passwd").write_text(passwd.replace(f":{pwd.getpwuid(0).pw_dir}:", f":{home}:"))
    (home / "sshd_config").write_text(
        f"ListenAddress {address}\nHostKey {directory}/key\n"
        f"AuthorizedKeysFile {directory}/key.pub\nStrictModes no\nPidFile none\n"
    )
    shell_commands = [
        f"mkdir -p /tmp/ray {home}/ray",
        f"mount --bind {home}/ray /tmp/ray",
        "mount -t tmpfs none /run",
        "mkdir /run/sshd",
        f"mount --bind {home}/passwd /etc/passwd",
        f"/usr/sbin/sshd -De -f {home}/sshd_config",
        "exit",
    ]
    unshare_command = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child"]
    log_path = home / "sshd.log"
    with log_path.open("w") as log_file:
        host = subprocess.Popen(
            [*unshare_command, "bash", "-c", "; ".join(shell_commands)], stderr=log_file
        )
    wait_until(lambda: "listening" in log_path.read_text(), timeout_s=10)
    return host


def write_cluster_config(directory):
    """Write the packaged ssh.yaml with the test's hosts, logical GPUs and no setup commands."""
    write_launchers(directory)
    config = YAML().load(directory / "ssh.yaml")
    config["provider"].update(head_ip=HOST_ADDRESSES[0], worker_ips=list(HOST_ADDRESSES[1:]))
    config["auth"].update(ssh_user=getpass.getuser(), ssh_private_key=str(directory / "key"))
    config.update(
        file_mounts={"~/recording_network.py": str(TESTS_DIRECTORY / "recording_network.py")},
        setup_commands=[],
    )
    for index, (role, address) in enumerate(zip(("head", "worker"), HOST_ADDRESSES, strict=True)):
        config[f"{role}_start_ray_commands"][-1] += (
            f" --node-ip-address={address} --num-cpus=1 --num-gpus=1"
            " --object-store-memory=100000000 --min-worker-port=0 --max-worker-port=0"
            f" --dashboard-agent-listen-port={52365 + index}"
        )
    YAML().dump(config, directory / "ssh.yaml")


def main():
    assert_isolated()
    directory = Path(tempfile.mkdtemp(prefix="ssh"))
    print(f"The hosts' home directories and the run are in {directory}", flush=True)
    environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    environment["RAY_TMPDIR"] = str(directory)

    def run_ray_cli(*arguments, **options):
        command = [BIN_DIRECTORY / "ray", *map(str, arguments)]
        return subprocess.run(command, cwd=directory, env=environment, check=True, **options)

    def has_both_gpus():
        status = run_ray_cli("exec", "ssh.yaml", "ray status", capture_output=True)
        return b"/2.0 GPU" in status.stdout

    subprocess.run(
        ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", directory / "key"], check=True
    )
    write_cluster_config(directory)
    table = generate_phantoms(directory / "data", patient_count=18)
    (directory / "run.yaml").write_text(RUN_CONFIG)
    hosts = [start_host(directory, address) for address in HOST_ADDRESSES]
    try:
        run_ray_cli("up", "-y", "--no-config-cache", "ssh.yaml")
        wait_until(has_both_gpus)
        run_arguments = ["run", directory / "run.yaml", "--data", table]
        run_arguments += ["--out", directory / "run", "--trials", 4]
        run_ray_cli("submit", "ssh.yaml", "launcher.py", "--", *run_arguments)
    finally:
        for host in hosts:
            host.kill()
    search = json.loads((directory / "run/summary.json").read_text())["search"]
    assert (search["candidates"], search["failed"]) == (4, 0)
    assert '"ranks": 2' in (directory / "stages.jsonl").read_text()
    shutil.rmtree(directory)
    print("The run completed, and its last stages trained on both hosts.")


if __name__ == "__main__":
    main()
