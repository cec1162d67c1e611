"""Join warm workers into a torch process group for one job."""

import gc
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import psutil
import torch
from torch import distributed

from bubblenet.train.distributed import SINGLE_PROCESS, DistributedContext

RENDEZVOUS_TIMEOUT = timedelta(seconds=60)


class RendezvousServer:
    """A `TCPStore` server that listens on `host` only. torch's default listens on all interfaces.

    Attributes:
        address: The host and port to pass to `join_process_group`.
    """

    def __init__(self, host: str) -> None:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, 0), family=family)
        self.address = (host, listener.getsockname()[1])
        self._store = distributed.TCPStore(
            *self.address, is_master=True, master_listen_fd=listener.detach()
        )
        # Gloo and NCCL otherwise resolve the host name, which may be loopback or a public address.
        for interface, entries in psutil.net_if_addrs().items():
            if any(entry.address == host for entry in entries):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
                os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)


@contextmanager
def join_process_group(
    address: tuple[str, int] | None,
    attempt_id: int,
    context: DistributedContext,
    device: torch.device,
    timeout_s: float,
) -> Iterator[None]:
    """Initialise the default process group for the block. Does nothing for a single process.

    Args:
        address: The address of a `RendezvousServer`.
        attempt_id: Distinguishes this group from the others that use the same server.
        context: This process's rank and the world size.
        device: Selects the back end: NCCL for CUDA tensors, and otherwise Gloo.
        timeout_s: How long a collective waits for another rank, besides `RENDEZVOUS_TIMEOUT`.
    """
    if context == SINGLE_PROCESS or address is None:
        yield
        return
    client = distributed.TCPStore(*address, timeout=RENDEZVOUS_TIMEOUT)
    store = distributed.PrefixStore(str(attempt_id), client)
    store.set(f"ready-{context.rank}", "")
    store.wait([f"ready-{rank}" for rank in range(context.world_size)])
    distributed.init_process_group(
        "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo",
        store=store,
        rank=context.rank,
        world_size=context.world_size,
        timeout=timedelta(seconds=timeout_s) + RENDEZVOUS_TIMEOUT,
    )
    try:
        distributed.all_reduce(torch.zeros(1, device=device))  # NCCL connects on first use.
        yield
    finally:
        distributed.destroy_process_group()
        # The group's sockets close with its last reference, which unblocks the other ranks.
        gc.collect()
