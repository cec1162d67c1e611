"""Map a function over items on a worker pool, in batches that amortise the cost of a job."""

import pickle
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

from bubblenet.cluster.local import FunctionCallError
from bubblenet.cluster.worker_pool import WorkerPool

TARGET_BATCH_DURATION_S = 0.5  # A job costs several milliseconds in remote calls.
PENDING_BATCHES_PER_WORKER = 2  # So that a worker need not wait for the driver between batches.


def map_in_batches(pool: WorkerPool, items: Sequence[Any]) -> Iterator[Any]:
    """Yield the result for each item from a pool of `MapWorker`s, in order of completion.

    The batch size follows the mean duration of the finished items, so a slow item runs alone.

    Raises:
        FunctionCallError: If the call for an item fails.
    """
    queued_items = deque(items)
    pending_batches: dict[int, list[Any]] = {}  # By call ID.
    finished_count = 0
    busy_seconds = 0.0
    has_failed_batch = False
    while queued_items or pending_batches:
        max_pending = PENDING_BATCHES_PER_WORKER * max(len(pool), 1)
        while queued_items and len(pending_batches) < max_pending:
            batch_size = 1
            if not has_failed_batch:
                max_size = len(queued_items) // max_pending  # Balances the workers at the end.
                batch_size = _compute_batch_size(finished_count, busy_seconds, max_size)
            batch = [queued_items.popleft() for _ in range(batch_size)]
            pending_batches[pool.submit_call(pickle.dumps(batch))] = batch
        for call_id, result in pool.collect_call_results():
            batch = pending_batches.pop(call_id)
            if result.error is None:
                finished_count += len(batch)
                busy_seconds += result.end_time - result.start_time
                yield from result.return_value
            elif len(batch) == 1:
                raise FunctionCallError(batch[0], result.error)
            else:  # Rerun the items singly, to identify the one that fails.
                has_failed_batch = True
                queued_items.extendleft(reversed(batch))
        pool.reconcile_workers(lambda: len(queued_items) + len(pending_batches))


def _compute_batch_size(finished_count: int, busy_seconds: float, max_size: int) -> int:
    if busy_seconds <= 0:
        return 1
    target_size = int(TARGET_BATCH_DURATION_S * finished_count / busy_seconds)
    # A mean over few items is unreliable, so a batch never exceeds the number finished.
    return max(min(target_size, finished_count, max_size), 1)
