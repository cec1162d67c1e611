"""Settings and fixtures that the whole test suite shares."""

import gc
import logging
import os
import shutil
from unittest.mock import patch

import pytest
from hypothesis import settings

# Ray must never start implicitly, because its default settings call the cloud metadata addresses.
os.environ.update(RAY_ENABLE_AUTO_CONNECT="0", TUNE_DISABLE_AUTO_INIT="1")

if shutil.which("nvidia-smi") is None:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import.

gc.set_threshold(20_000)  # The threshold that the CLI sets.

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("BUBBLENET_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="module")
def local_ray():
    """A private Ray cluster with two CPUs."""
    from bubblenet.cluster.connection import start_private_cluster
    from bubblenet.cluster.fork_server import start_fork_server

    with start_fork_server() as fork_server, start_private_cluster(2, fork_server):
        yield


@pytest.fixture(scope="session")
def s3_server():
    """The environment variables for a local S3 server that has the bucket `scans`."""
    import fsspec
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    environment = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "the-secret-of-the-tests",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    with patch.dict(os.environ, environment):
        fsspec.filesystem("s3").mkdir("scans")
        yield environment
    server.stop()


@pytest.fixture(scope="session")
def phantom_table(tmp_path_factory):
    """A CSV of 18 phantom patients."""
    from bubblenet.data.imaging.phantoms import generate_phantoms

    return generate_phantoms(tmp_path_factory.mktemp("phantoms"), patient_count=18)


@pytest.fixture(scope="session")
def completed_run(phantom_table, tmp_path_factory):
    """The `Result` of a small run. Tests may read or copy its files, but must not modify them."""
    from support import run_quick_search

    return run_quick_search(tmp_path_factory.mktemp("completed") / "run", phantom_table)
