"""End-to-end tests on a multi-node Ray cluster. conftest.py isolates their network."""

import json
import random
import signal
from contextlib import closing
from types import SimpleNamespace

import pytest
from chaos import KILL_TARGETS, run_with_kills
from loopback_cluster import HEAD_ADDRESS, LoopbackCluster, wait_until
from support import read_csv

import bubblenet
from bubblenet.storage.backend import Storage

BUCKET_LOCATION = "s3://scans/a run's directory"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, s3_server):
    directory = tmp_path_factory.mktemp("nodes")
    with closing(LoopbackCluster(directory, include_dashboard=True)) as cluster:
        cluster.start(node_count=2)
        yield cluster


@pytest.fixture(scope="module")
def submitted_run(cluster, phantom_table, tmp_path_factory):
    """A run in a bucket, whose first `submit` was interrupted and whose first stage hung."""
    directory = tmp_path_factory.mktemp("submit")
    (directory / "config.yaml").write_text(
        "model: {backbone: 'recording_network:build_network'}\n"
        "stages: {sizes: [16, 24], epochs: 2}\n"
        "cluster: {gpus: [1, 2], stall_minutes: 0.25}\n"
    )
    (cluster.directory / "hang").touch()
    download_directory = directory / "download"
    command = ["submit", directory / "config.yaml", "--data", phantom_table, "--trials", 4]
    command += ["--out", BUCKET_LOCATION, "--to", download_directory]
    first_driver = cluster.start_driver(*command)
    wait_until(lambda: "Submitted" in first_driver.read_output() or first_driver.poll() is not None)
    first_driver.send_signal(signal.SIGTERM)
    first_driver.wait(30)
    second_driver = cluster.start_driver(*command)
    assert second_driver.wait(400) == 0, second_driver.read_output()
    return SimpleNamespace(
        first_driver=first_driver,
        output=second_driver.read_output(),
        download_directory=download_directory,
        stage_log=cluster.read_stage_log(),
    )


def test_submit_detaches_on_sigterm_and_reattaches(submitted_run):
    assert submitted_run.first_driver.returncode == 1, submitted_run.first_driver.read_output()
    assert "Detached" in submitted_run.first_driver.read_output()
    assert "Attaching" in submitted_run.output


def test_submit_streams_warnings_and_result(submitted_run):
    download_path = str(submitted_run.download_directory)
    for expected in ("sent no heartbeat for", "uses the CPU", "Test accuracy", download_path):
        assert expected in submitted_run.output


def test_submit_downloads_results_from_bucket(submitted_run, phantom_table):
    directory = submitted_run.download_directory
    assert {row["status"] for row in read_csv(directory / "trials.csv")} == {"ok"}
    assert json.loads((directory / "summary.json").read_text())["search"]["candidates"] == 4
    assert (directory / "report.html").read_bytes() == Storage(BUCKET_LOCATION).read("report.html")
    assert list((directory / "tensorboard/search").iterdir())
    assert (directory / "tables/scores.csv").exists()
    assert (directory / "figures/roc.pdf").exists()
    assert len(bubblenet.load(directory).predict(phantom_table.parent / "ring").labels) > 0


def test_submitted_run_trains_last_stage_with_two_ranks(submitted_run):
    assert {entry["ranks"] for entry in submitted_run.stage_log} == {1, 2}


def test_submitted_run_copies_images_and_code_to_each_node(submitted_run, cluster):
    for cache in (cluster.directory / "cache-1", cluster.directory / "cache-2"):
        assert sorted(path.name for path in cache.rglob("*.npy")) == ["16.npy", "24.npy"]
        assert any(entry["source"].startswith(str(cache)) for entry in submitted_run.stage_log)


@pytest.mark.parametrize("variable", ["RAY_AUTH_TOKEN", "AWS_SECRET_ACCESS_KEY"])
def test_submitted_run_writes_no_secret(submitted_run, cluster, variable):
    storage = Storage(BUCKET_LOCATION)
    content = submitted_run.output.encode() + b"".join(map(storage.read, storage.list_files()))
    assert cluster.environment[variable].encode() not in content


def test_run_neither_loses_nor_repeats_stages_after_random_kills(cluster, phantom_table, tmp_path):
    targets = list(KILL_TARGETS)
    run_with_kills(cluster, phantom_table, tmp_path / "run", 12, targets, random.Random(1))
    assert not targets


# This test runs last, because Ray lists the killed node as alive for several seconds.
def test_node_check_reports_unreachable_storage_before_training(cluster, phantom_table):
    misconfigured_node = cluster.add_node(AWS_ENDPOINT_URL="not an address")
    try:
        driver = cluster.start_driver(
            "run", "--data", phantom_table, "--out", "s3://scans/b", "--address", HEAD_ADDRESS
        )
        assert driver.wait(200) == 2, driver.read_output()
    finally:
        cluster.kill_node(misconfigured_node)
    assert "failed its check" in driver.read_output()
    assert "not an address" in driver.read_output()
    assert Storage("s3://scans/b").list_files() == set()
