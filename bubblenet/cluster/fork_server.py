"""Import Ray and torch once, and fork each Python process of a private cluster from the result.

The server is a new process, because the driver may have threads or a CUDA context. Its client is
`fork_hook/sitecustomize.py`. This module imports only the standard library, so that the server's
imports can run in parallel with the driver's.
"""

import gc
import importlib
import marshal
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from bubblenet.config.schema import Config

TRAINING_MODULES = (
    "bubblenet.cluster.file_sync",
    "bubblenet.cluster.rendezvous",
    "bubblenet.cluster.trainable",
    "bubblenet.cluster.train_run",
    "bubblenet.cluster.worker",
    "bubblenet.ensembles.worker_predictions",
    "bubblenet.tasks.classification.trainer",
    "bubblenet.train.stage",
)
# glibc otherwise returns each large tensor to the system, and faults it back in at the next step.
MALLOC_ENVIRONMENT = {
    "MALLOC_MMAP_THRESHOLD_": str(2**30),
    "MALLOC_TRIM_THRESHOLD_": str(2**32),
    # Cached small blocks between freed tensors would prevent those from being coalesced.
    "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0",
}
# A forked process gets its own environment, but these are read when a library loads.
SERVER_ENVIRONMENT = MALLOC_ENVIRONMENT | {
    "OMP_NUM_THREADS": "1",  # A thread pool does not survive a fork.
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # Nor does CUDA, once `is_available` initialises it.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Listen on loopback only.
    "RAY_USAGE_STATS_ENABLED": "0",
}
# Ray's agents then detect the raylet's exit through a pipe, since it is not their parent process.
AGENT_ENVIRONMENT = {"RAY_enable_pipe_based_agent_to_parent_health_check": "1"}


def create_socket_directory() -> tempfile.TemporaryDirectory[str]:
    """Create a temporary directory whose path is short enough to hold Unix sockets.

    A socket path is limited to 107 bytes, which rules out the TMPDIR of macOS and many batch jobs.
    """
    parent = "/tmp" if os.name == "posix" and len(tempfile.gettempdir()) > 20 else None
    return tempfile.TemporaryDirectory(prefix="bn", dir=parent, ignore_cleanup_errors=True)


class ForkServer:
    """The driver's handle to a server process, which may still be importing."""

    def __init__(self, process: subprocess.Popen[bytes], address: str) -> None:
        self._process = process
        self._address = address

    def wait_for_environment(self) -> dict[str, str]:
        """Wait until the server is ready, and return the variables that direct Ray to it.

        On a slow machine, Ray would time out a process that waited for the server's imports.
        """
        assert self._process.stdout is not None
        self._process.stdout.read()
        import_path = [str(Path(__file__).with_name("fork_hook")), os.environ.get("PYTHONPATH")]
        return AGENT_ENVIRONMENT | {
            "BUBBLENET_FORK_SERVER": self._address,
            "PYTHONPATH": os.pathsep.join(filter(None, import_path)),
        }


def needs_private_cluster(config: "Config") -> bool:
    """Return whether `config` uses Ray with neither an address nor an existing connection."""
    is_connected = "ray" in sys.modules and sys.modules["ray"].is_initialized()
    return config.cluster.ray and config.cluster.address is None and not is_connected


def start_fork_server_if_needed(
    config: "Config", preloaded_modules: Sequence[str] = TRAINING_MODULES
) -> AbstractContextManager[ForkServer | None]:
    """Call `start_fork_server` if `config` needs a private cluster, and otherwise yield None."""
    return start_fork_server(preloaded_modules) if needs_private_cluster(config) else nullcontext()


@contextmanager
def start_fork_server(
    preloaded_modules: Sequence[str] = TRAINING_MODULES,
) -> Iterator[ForkServer | None]:
    """Start the server without waiting for it. It exits with the block, or with this process.

    Yields None on systems other than Linux, whose libraries do not allow a fork without an exec.
    """
    if sys.platform != "linux":
        yield None
        return
    import_path = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
    environment = SERVER_ENVIRONMENT | AGENT_ENVIRONMENT | {"PYTHONPATH": import_path}
    with create_socket_directory() as directory:
        address = f"{directory}/fork"
        with socket.create_server(address, family=socket.AF_UNIX) as listener:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(listener.fileno()), *preloaded_modules],
                env=os.environ | environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                pass_fds=[listener.fileno()],
                process_group=0,  # Only the driver receives Ctrl-C.
            )
        with process:
            try:
                yield ForkServer(process, address)
            finally:
                process.kill()


def _accept_and_fork(listener: socket.socket) -> socket.socket:
    """Return only in a forked process, with the connection to its proxy."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps the children.
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        connection, _ = listener.accept()
        if os.fork() == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            listener.close()
            return connection
        connection.close()
    os._exit(0)  # The driver has exited.


def _replace_proxy(connection: socket.socket) -> None:
    """Take over the proxy's streams, arguments, environment and working directory."""
    import fcntl

    os.setpgid(0, 0)  # Ray may kill a worker's whole process group.
    for target, descriptor in enumerate(socket.recv_fds(connection, 1, 3)[1]):
        os.dup2(descriptor, target)
        os.close(descriptor)
    with connection.makefile("rb") as stream:
        sys.argv, environment, working_directory = marshal.load(stream)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(working_directory)
    sys.path.insert(0, str(Path(sys.argv[0]).parent))

    # When the proxy exits, the kernel kills this process, even if it hangs or has exec'd.
    fcntl.fcntl(connection, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(connection, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(connection, fcntl.F_SETFL, os.O_ASYNC)
    connection.sendall(b"\0")  # Raises if the proxy has exited already.
    os.set_inheritable(connection.detach(), True)


def _run_server(listener: socket.socket, preloaded_modules: Sequence[str]) -> None:
    gc.disable()  # Garbage collection would take a fifth of the import time.
    for name in preloaded_modules:
        importlib.import_module(name)
    gc.freeze()  # A collection in a child would copy every page that holds an object.
    gc.enable()
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Closes the pipe that the driver waits on.
    _replace_proxy(_accept_and_fork(listener))

    import numpy as np
    import ray

    np.random.seed()
    ray._raylet.Config.initialize("")  # type: ignore[attr-defined]  # Reads RAY_* again.
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    _run_server(socket.socket(fileno=int(sys.argv[1])), sys.argv[2:])
