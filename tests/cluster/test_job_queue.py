import asyncio
from functools import wraps

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bubblenet.cluster import job_queue
from bubblenet.cluster.job_queue import (
    CALL_STAGE,
    MAX_JOB_ATTEMPTS,
    FunctionCall,
    JobQueue,
    WorkerInfo,
)
from bubblenet.hardware import StageResources
from bubblenet.search.schedulers.protocol import Job
from bubblenet.train.job_result import JobResult

SMALL_JOB = Job(0, 0, {})
DISTRIBUTED_JOB = Job(1, 1, {})
SUCCESS = JobResult(0, 1)


def create_failure(error):
    return JobResult(0, 1, error=error)


def run_in_event_loop(test):
    @wraps(test)
    def run_test(*args, **kwargs):
        asyncio.run(asyncio.wait_for(test(*args, **kwargs), 10))

    return run_test


async def start_task(coroutine):
    task = asyncio.create_task(coroutine)
    await asyncio.sleep(0)
    return task


async def add_worker(queue, name, node_id="node", device_id=None):
    """Register a worker, and return the task that waits for its first assignment."""
    await queue.register_worker(name)
    return await start_task(queue.acquire_job(name, WorkerInfo(node_id, device_id or name)))


def create_queue(world_size=2, workers_per_gpu=1, stall_timeout_s=600):
    """Create a queue whose stage 0 needs one worker, and whose stage 1 is distributed."""
    return JobQueue(
        [StageResources(), StageResources(world_size, workers_per_gpu)], stall_timeout_s
    )


def list_assigned_workers(assignments):
    return [name for name, assignment in assignments.items() if assignment.done()]


@run_in_event_loop
async def test_job_queue_requeues_job_once_after_worker_failure():
    queue = create_queue()
    results = [await start_task(queue.run_job(SMALL_JOB)) for _ in range(2)]
    assert (await (await add_worker(queue, "busy"))).job == SMALL_JOB
    await add_worker(queue, "idle")
    assert await queue.handle_worker_failure("idle", "killed") is None
    assert await queue.handle_worker_failure("busy", "killed") == SMALL_JOB
    assert (await (await add_worker(queue, "new"))).job == SMALL_JOB
    await queue.report_result("busy", create_failure("too late"))
    await queue.report_result("new", SUCCESS)
    assert [result.error for result in await asyncio.gather(*results)] == [None, None]
    assert not (await add_worker(queue, "spare")).done()


@run_in_event_loop
async def test_job_queue_assigns_nothing_to_failed_worker():
    queue = create_queue()
    await start_task(queue.run_job(SMALL_JOB))
    await add_worker(queue, "busy")
    await queue.handle_worker_failure("busy", "killed")
    assert await queue.acquire_job("busy", WorkerInfo("node", "busy")) is None


@pytest.mark.parametrize(
    ("is_node_lost", "has_started", "is_failure_expected"),
    [(False, True, True), (True, True, False), (False, False, False)],
)
@run_in_event_loop
async def test_job_queue_fails_job_only_after_repeated_crashes_on_live_nodes(
    is_node_lost, has_started, is_failure_expected
):
    queue = create_queue()
    dead_nodes = []
    result = await start_task(queue.run_job(SMALL_JOB))
    for name in map(str, range(MAX_JOB_ATTEMPTS)):
        await (await add_worker(queue, name, node_id=name))
        if has_started:
            await queue.send_heartbeat(name)
        await queue.handle_worker_failure(name, "it crashed", dead_nodes)
        if is_node_lost:  # Ray reports the dead node after its dead worker.
            dead_nodes.append(name)
    await asyncio.sleep(0)
    assert result.done() == is_failure_expected
    if is_failure_expected:
        assert result.result().error.endswith("it crashed")


@run_in_event_loop
async def test_job_queue_reserves_whole_gpus_in_fifo_order():
    queue = create_queue(workers_per_gpu=2)
    assignments = {
        name: await add_worker(queue, name, device_id=name[0]) for name in ("a1", "a2", "b1", "b2")
    }
    for job in (SMALL_JOB, DISTRIBUTED_JOB, Job(2, 0, {})):
        await start_task(queue.run_job(job))
    await asyncio.sleep(0)
    assert list_assigned_workers(assignments) == ["a1"]
    await queue.report_result("a1", SUCCESS)
    assignments["a1"] = await start_task(queue.acquire_job("a1", WorkerInfo("node", "a")))
    await asyncio.sleep(0)
    assert list_assigned_workers(assignments) == ["a1", "b1"]
    for rank, name in enumerate(["a1", "b1"]):
        assignment = assignments[name].result()
        assert (assignment.job, assignment.rank, assignment.world_size) == (
            DISTRIBUTED_JOB,
            rank,
            2,
        )


@run_in_event_loop
async def test_job_queue_orders_function_calls_by_id():
    queue = create_queue()
    for call_id in (2, 0, 1):
        await start_task(queue.run_job(FunctionCall(call_id, CALL_STAGE, {}, payload=b"")))
    assignments = [await (await add_worker(queue, name)) for name in ("a", "b", "c")]
    assert [assignment.job.trial for assignment in assignments] == [0, 1, 2]


async def start_distributed_job_on_two_nodes(queue):
    assignments = {
        name: await add_worker(queue, name, node_id=name[0]) for name in ("a1", "b1", "b2")
    }
    await start_task(queue.run_job(DISTRIBUTED_JOB))
    await asyncio.sleep(0)
    return assignments


@run_in_event_loop
async def test_job_queue_places_distributed_job_on_one_node():
    assignments = await start_distributed_job_on_two_nodes(create_queue())
    assert list_assigned_workers(assignments) == ["b1", "b2"]


@run_in_event_loop
async def test_job_queue_reduces_world_size_after_membership_timeout(monkeypatch):
    queue = create_queue()
    assignments = await start_distributed_job_on_two_nodes(queue)
    for name in ("b1", "b2"):
        await queue.handle_worker_failure(name, "killed", ["b"])
    await asyncio.sleep(0)
    assert not assignments["a1"].done()
    monkeypatch.setattr(job_queue, "MEMBERSHIP_TIMEOUT_S", -1)
    await queue.get_pool_status()
    assert (await assignments["a1"]).world_size == 1


@pytest.mark.parametrize(
    ("peer_state", "expected_error"),
    [("failed", "root cause"), ("stalled", "root cause"), ("killed", None)],
)
@run_in_event_loop
async def test_job_queue_reports_first_error_unless_peer_was_killed(
    monkeypatch, peer_state, expected_error
):
    queue = create_queue()
    for name in ("a", "b"):
        await add_worker(queue, name)
    result = await start_task(queue.run_job(DISTRIBUTED_JOB))
    await queue.report_result("b", create_failure("root cause"))
    await start_task(queue.acquire_job("b", WorkerInfo("node", "b")))
    if peer_state == "stalled":
        monkeypatch.setattr(job_queue, "EXIT_TIMEOUT_S", -1)
        assert list((await queue.get_pool_status()).stall_seconds) == ["a"]
    if peer_state == "failed":
        await queue.report_result("a", create_failure("connection reset"))
    else:
        await queue.handle_worker_failure("a", "killed")
    await asyncio.sleep(0)
    assert (result.result().error if result.done() else None) == expected_error


async def add_busy_idle_and_starting_workers(queue):
    await start_task(queue.run_job(SMALL_JOB))
    await add_worker(queue, "busy")
    await add_worker(queue, "idle")
    await queue.register_worker("starting")


@run_in_event_loop
async def test_pool_status_reports_only_busy_worker_as_stalled():
    queue = create_queue(stall_timeout_s=-1)
    await add_busy_idle_and_starting_workers(queue)
    assert list((await queue.get_pool_status()).stall_seconds) == ["busy"]


@run_in_event_loop
async def test_pool_status_retires_only_surplus_idle_workers(monkeypatch):
    queue = create_queue()
    await add_busy_idle_and_starting_workers(queue)
    monkeypatch.setattr(job_queue, "IDLE_TIMEOUT_S", -1)
    assert (await queue.get_pool_status()).retired_workers == []
    assert (await queue.get_pool_status(surplus_count=3)).retired_workers == ["idle"]


@run_in_event_loop
async def test_heartbeat_offers_threads_of_idle_workers_on_same_node(monkeypatch):
    queue = create_queue()
    await start_task(queue.run_job(SMALL_JOB))
    for name, node_id in (("busy", "node-1"), ("idle", "node-1"), ("remote", "node-2")):
        await add_worker(queue, name, node_id)
    monkeypatch.setattr(job_queue, "MIN_IDLE_TIME_S", 3600)
    assert await queue.send_heartbeat("busy") == 1
    monkeypatch.setattr(job_queue, "MIN_IDLE_TIME_S", -1)
    assert await queue.send_heartbeat("busy") == 2
    await start_task(queue.run_job(Job(1, 0, {})))
    assert await queue.send_heartbeat("busy") == 1


@run_in_event_loop
async def test_wait_for_result_blocks_only_if_all_jobs_are_queued(monkeypatch):
    monkeypatch.setattr(job_queue, "POLL_TIMEOUT_S", 3600)
    queue = create_queue()
    await start_task(queue.run_job(SMALL_JOB))
    await add_worker(queue, "busy")
    await queue.wait_for_result(running_count=2)
    wait_task = await start_task(queue.wait_for_result(running_count=1))
    await asyncio.sleep(0.01)
    assert not wait_task.done()
    await queue.report_result("busy", SUCCESS)
    await wait_task


@given(st.randoms(use_true_random=False), st.integers(1, 3))
@run_in_event_loop
async def test_job_queue_finishes_all_jobs_despite_random_node_failures(rng, world_size):
    queue = create_queue(world_size)
    dead_nodes = []
    jobs = [Job(trial, rng.randrange(2), {}) for trial in range(8)]
    results = [await start_task(queue.run_job(job)) for job in jobs]
    assignments = {name: await add_worker(queue, name, node_id=name) for name in ("a", "b", "c")}
    while not all(result.done() for result in results):
        busy_workers = list_assigned_workers(assignments)
        if len(dead_nodes) < 10 and rng.randrange(4) == 1:
            name = rng.choice(list(assignments))
            del assignments[name]
            dead_nodes.append(name)
            await queue.handle_worker_failure(name, "killed", dead_nodes)
            new_name = str(len(dead_nodes))
            assignments[new_name] = await add_worker(queue, new_name, node_id=new_name)
        elif busy_workers:
            name = rng.choice(busy_workers)
            await queue.report_result(name, SUCCESS)
            assignments[name] = await start_task(queue.acquire_job(name, WorkerInfo(name, name)))
        await asyncio.sleep(0)
    assert {result.result().error for result in results} == {None}
