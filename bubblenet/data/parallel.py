"""Ordered, bounded-memory parallel map, on threads or on worker processes."""

import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice
from typing import TypeVar

import cv2
from threadpoolctl import threadpool_limits

S = TypeVar("S")
T = TypeVar("T")

MAX_PENDING_RESULTS = 128  # Exceeded only if more are needed to keep every worker busy.
PARENT_POLL_INTERVAL_S = 0.5


def map_in_order(
    function: Callable[[S], T], items: Iterable[S], threads: int, batch_size: int = 8
) -> Iterator[T]:
    """Yield `function(item)` for each item. `items` is consumed lazily, on the calling thread."""
    iterator = iter(items)
    batches = iter(lambda: list(islice(iterator, batch_size)), [])
    return map_batches(lambda batch: list(map(function, batch)), batches, threads)


def map_batches(
    function: Callable[[Sequence[S]], list[T]],
    batches: Iterable[Sequence[S]],
    workers: int,
    use_processes: bool = False,
) -> Iterator[T]:
    """Yield the results of each batch in order. `function` returns one result per item.

    With `use_processes` there is no contention for the GIL, but a worker takes about a second to
    start, and `function`, the items and the results must be picklable.
    """
    pending: deque[Future[list[T]]] = deque()
    pending_count = 0
    pool = _create_process_pool(workers) if use_processes else ThreadPoolExecutor(workers)
    try:
        for batch in batches:
            pending.append(pool.submit(function, batch))
            pending_count += len(batch)
            while pending_count > MAX_PENDING_RESULTS and len(pending) > workers:
                pending_count -= len(pending[0].result())
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()
        pool.shutdown()


@contextmanager
def limit_library_threads() -> Iterator[None]:
    """Make BLAS and OpenCV single-threaded while the caller runs one thread per core."""
    opencv_threads = cv2.getNumThreads()
    cv2.setNumThreads(1)
    try:
        with threadpool_limits(1, "blas"):
            yield
    finally:
        cv2.setNumThreads(opencv_threads)


def _create_process_pool(workers: int) -> Executor:
    # Unlike multiprocessing, loky neither forks a threaded process nor re-imports `__main__`.
    from joblib.externals.loky import ProcessPoolExecutor

    return ProcessPoolExecutor(
        workers,
        initializer=_initialize_worker,
        initargs=(os.getpid(),),
        env={"OPENBLAS_NUM_THREADS": "1"},
    )


def _initialize_worker(parent_pid: int) -> None:
    def exit_with_parent() -> None:
        while os.getppid() == parent_pid:
            time.sleep(PARENT_POLL_INTERVAL_S)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles it and shuts down the pool.
    threading.Thread(target=exit_with_parent, daemon=True).start()
    cv2.setNumThreads(1)
