import pickle

import pytest

from bubblenet.cluster.batching import map_in_batches
from bubblenet.cluster.local import FunctionCallError
from bubblenet.train.job_result import JobResult


class FakePool:
    """A pool with one worker, which negates each item and fails on `failing_item`."""

    def __init__(self, seconds_per_item, failing_item=None):
        self.batches = []
        self._seconds_per_item = seconds_per_item
        self._failing_item = failing_item
        self._next_call_id = 0

    def __len__(self):
        return 1

    def submit_call(self, payload):
        self.batches.append(pickle.loads(payload))
        return len(self.batches) - 1

    def collect_call_results(self):
        call_id = self._next_call_id
        self._next_call_id += 1
        batch = self.batches[call_id]
        if self._failing_item in batch:
            return [(call_id, JobResult(0, 0, error="it crashed"))]
        seconds = len(batch) * self._seconds_per_item
        return [(call_id, JobResult(0, seconds, return_value=[-item for item in batch]))]

    def reconcile_workers(self, estimate_demand):
        pass


@pytest.mark.parametrize(("seconds_per_item", "expected_size"), [(1 / 64, 32), (60.0, 1)])
def test_map_in_batches_sizes_batches_by_item_duration(seconds_per_item, expected_size):
    pool = FakePool(seconds_per_item)
    assert list(map_in_batches(pool, range(500))) == [-item for item in range(500)]
    assert max(map(len, pool.batches)) == expected_size


def test_map_in_batches_identifies_failing_item_within_batch():
    pool = FakePool(0.01, failing_item=300)
    results = []
    with pytest.raises(FunctionCallError) as exception_info:
        for result in map_in_batches(pool, range(500)):
            results.append(result)
    assert (exception_info.value.item, exception_info.value.cause) == (300, "it crashed")
    assert {-item for item in range(300)} <= set(results)
