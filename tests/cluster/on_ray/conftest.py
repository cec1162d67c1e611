import pytest

from bubblenet.cluster.connection import start_private_cluster
from bubblenet.cluster.fork_server import start_fork_server


@pytest.fixture(scope="package", autouse=True)
def shared_cluster():
    """A private cluster with 2 CPUs, which bubblenet treats as a cluster that it attached to."""
    with start_fork_server() as fork_server, start_private_cluster(2, fork_server):
        yield
