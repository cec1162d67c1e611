"""The ordered parallel map and the library thread limit."""

import cv2

from bubblenet.data.parallel import MAX_PENDING_RESULTS, limit_library_threads, map_in_order


def test_map_in_order_bounds_pending_results():
    started_items = []

    def record_item(number):
        started_items.append(number)
        return number

    results = map_in_order(record_item, range(5000), 2)
    for expected, number in enumerate(results):
        assert number == expected
        assert len(started_items) < number + 2 * MAX_PENDING_RESULTS
    assert len(started_items) == 5000


def test_limit_library_threads_restores_opencv_thread_count():
    original_count = cv2.getNumThreads()
    with limit_library_threads():
        assert cv2.getNumThreads() == 1
    assert cv2.getNumThreads() == original_count
