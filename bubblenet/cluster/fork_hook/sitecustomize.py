"""Python runs this at start-up in each process of a private Ray cluster, through PYTHONPATH.

A process that would run one of Ray's scripts asks the fork server to run it instead, and stays as
its proxy: when either exits, so does the other. Any other process starts normally, and so does one
whose request the server does not answer.
"""

import marshal
import os
import socket
import sys
from contextlib import suppress
from importlib.machinery import PathFinder
from importlib.util import module_from_spec

FORKED_SCRIPTS = (
    "/ray/_private/workers/default_worker.py",
    "/ray/_private/workers/setup_worker.py",
    "/ray/_private/runtime_env/agent/main.py",
    "/ray/dashboard/agent.py",
)


def _delegate_to_fork_server(address: str) -> None:
    """Ask the server to run this process's script. Returns only if the request fails."""
    request = marshal.dumps((sys.argv, dict(os.environ), os.path.abspath(".")))  # noqa: PTH100
    with suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
        connection.connect(address)
        socket.send_fds(connection, [b"\0"], [0, 1, 2])
        connection.sendall(request)
        if connection.recv(1):
            try:
                connection.recv(1)  # Returns when the forked process exits.
            finally:
                os._exit(0)


def _run_shadowed_sitecustomize() -> None:
    hook_directory = __file__.rpartition(os.sep)[0]
    sys.path[:] = [entry for entry in sys.path if entry != hook_directory]
    spec = PathFinder.find_spec("sitecustomize")
    if spec is not None and spec.loader is not None:
        spec.loader.exec_module(module_from_spec(spec))


if __name__ == "sitecustomize":
    if sys.argv[0].endswith(FORKED_SCRIPTS):
        _delegate_to_fork_server(os.environ.get("BUBBLENET_FORK_SERVER", ""))
    _run_shadowed_sitecustomize()
