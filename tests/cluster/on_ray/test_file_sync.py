import numpy as np

from bubblenet.cluster import file_sync
from bubblenet.config.validation import validate_config
from bubblenet.data.cache.image_cache import build_cache, hash_images
from bubblenet.data.dataset import TrainValData
from bubblenet.data.manifest import ImageSource
from bubblenet.tasks.classification.fine_tuning_preparation import CLASSIFICATION_TRAINER
from bubblenet.train.workload import Workload


def transfer_images(table, driver_root, node_root, monkeypatch):
    """Return the driver's and the node's cache, for a run on a subset of the driver's store."""
    config = validate_config({"stages.sizes": [16], "data.cache": node_root})
    sources = [ImageSource(path) for path in sorted(table.parent.glob("ring/*.png"))]
    for subset in (sources[:20], sources[15:25]):
        cache = build_cache(hash_images(subset, 1), config.preprocess, [16], driver_root, 1)
    workload = Workload(
        config, TrainValData(cache, [], None, None), driver_root, {}, runner=CLASSIFICATION_TRAINER
    )
    monkeypatch.setattr(file_sync, "CHUNK_BYTES", 3 * 16 * 16)
    sync = file_sync.FileSync(workload)
    monkeypatch.setattr(file_sync, "get_current_node_id", lambda: "another node")
    return cache, sync.download_files(workload, lambda: None).data.cache


def test_file_sync_sends_only_images_of_run(phantom_table, tmp_path, monkeypatch):
    driver_cache, node_cache = transfer_images(
        phantom_table, tmp_path / "driver", tmp_path / "node", monkeypatch
    )
    assert list(tmp_path.glob("node/**/*.npy")) == [node_cache.get_array_path(16)]
    assert len(node_cache.load_images(16)) == 10
    np.testing.assert_array_equal(node_cache.load_images(16), driver_cache.load_images(16))


def test_file_sync_copies_nothing_into_shared_cache(phantom_table, tmp_path, monkeypatch):
    driver_cache, node_cache = transfer_images(phantom_table, tmp_path, tmp_path, monkeypatch)
    assert node_cache == driver_cache
    assert not node_cache.get_array_path(16).exists()


def test_file_sync_replaces_corrupt_file(phantom_table, tmp_path, monkeypatch):
    for _ in range(2):
        with monkeypatch.context() as patch:
            driver_cache, node_cache = transfer_images(
                phantom_table, tmp_path / "driver", tmp_path / "node", patch
            )
        np.testing.assert_array_equal(node_cache.load_images(16), driver_cache.load_images(16))
        node_cache.get_array_path(16).write_bytes(b"corrupt")


def test_file_sync_passes_data_without_cache_unchanged(tmp_path, monkeypatch):
    config = validate_config({"data.cache": tmp_path})
    workload = Workload(config, [1, 2, 3], tmp_path, {}, runner="unused:JobRunner")
    sync = file_sync.FileSync(workload)
    monkeypatch.setattr(file_sync, "get_current_node_id", lambda: "another node")
    assert sync.download_files(workload, lambda: None) == workload
