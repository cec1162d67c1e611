"""Run a command in a Linux network namespace whose only interface is loopback.

    python tests/network_isolation.py COMMAND...

`ray start` queries the cloud metadata addresses and listens on fixed ports, so the tests call it
only in such a namespace. Creating one needs `unshare` and unprivileged user namespaces.
"""

import os
import socket
import struct
import subprocess
import sys
from functools import cache

import psutil

UNSHARE_COMMAND = ["unshare", "--user", "--map-root-user", "--net"]
# With its own PID namespace, no process outlives the command. Some containers do not allow one.
PID_NAMESPACE_OPTIONS = ["--pid", "--fork", "--kill-child", "--mount-proc"]
INIT_FLAG = "--init"

# From <linux/sockios.h> and <net/if.h>.
SIOCSIFFLAGS = 0x8914
IFF_UP = 0x1
IFREQ_FORMAT = "16sH22x"


class IsolationUnavailableError(Exception):
    """This system cannot create a network namespace."""


def is_isolated():
    """Return whether loopback is the only network interface that is up."""
    return [name for name, stats in psutil.net_if_stats().items() if stats.isup] == ["lo"]


@cache
def get_isolation_prefix():
    """Return the arguments that run a command in a new namespace, when prepended to it."""
    for options in (PID_NAMESPACE_OPTIONS, []):
        prefix = [*UNSHARE_COMMAND, *options, sys.executable, __file__, INIT_FLAG]
        try:
            probe = subprocess.run([*prefix, "true"], capture_output=True, text=True)
        except OSError as error:
            raise IsolationUnavailableError(f"cannot run unshare: {error}") from None
        if probe.returncode == 0:
            return prefix
    raise IsolationUnavailableError(f"cannot create a network namespace: {probe.stderr.strip()}")


def enable_loopback():
    import fcntl  # Not available on Windows, where this module must still be importable.

    with socket.socket() as control_socket:
        fcntl.ioctl(control_socket, SIOCSIFFLAGS, struct.pack(IFREQ_FORMAT, b"lo", IFF_UP))


def run_as_init(command):
    """Run `command` inside the namespace, reap orphaned processes, and return its exit code."""
    enable_loopback()
    assert is_isolated(), "The namespace has a network interface other than loopback."
    command_pid = os.spawnvp(os.P_NOWAIT, command[0], command)
    while True:
        pid, status = os.wait()
        if pid == command_pid:
            return os.waitstatus_to_exitcode(status)


def main():
    arguments = sys.argv[1:]
    if not arguments:
        sys.exit(__doc__)
    if arguments[0] == INIT_FLAG:
        sys.exit(run_as_init(arguments[1:]))
    try:
        command = [*get_isolation_prefix(), *arguments]
    except IsolationUnavailableError as error:
        sys.exit(f"Network isolation is unavailable: {error}")
    os.execvp(command[0], command)


if __name__ == "__main__":
    main()
