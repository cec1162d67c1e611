"""Process cases in a thread pool whose size the memory of a case limits."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from bubblenet.hardware import count_usable_cpus

T = TypeVar("T")

MAX_THREADS = 8  # Each thread uses about 0.5 GB.


def map_in_threads(
    function: Callable[[int], T],
    count: int,
    on_progress: Callable[[float], None] = lambda fraction: None,
) -> list[T]:
    """Return `function(index)` for each index below `count`, computed in a thread pool."""
    pool = ThreadPoolExecutor(min(count_usable_cpus(), MAX_THREADS))
    results = []
    try:
        for result in pool.map(function, range(count)):
            results.append(result)
            on_progress(len(results) / count)
    finally:
        pool.shutdown(cancel_futures=True)
    return results
