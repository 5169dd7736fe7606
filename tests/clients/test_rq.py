"""RQ's queues and workers, under a rule on every key."""

from datetime import UTC, datetime, timedelta

import pytest
from redis import ResponseError
from rq import Queue, Worker
from rq.suspension import WORKERS_SUSPENDED, is_suspended, suspend


class WorkerWithoutPubSub(Worker):
    def subscribe(self):
        """Accepts no remote commands: stopping their listener can take redis-py a minute."""


def run_worker(queue):
    worker = WorkerWithoutPubSub([queue], connection=queue.connection)
    return worker.work(burst=True, with_scheduler=True)


def test_waiting_jobs_get_no_ttl(policy, client):
    queue = Queue(connection=client)
    queued_job = queue.enqueue("operator.add", 1, 2)
    scheduled_job = queue.enqueue_in(timedelta(days=90), "operator.add", 3, 4)
    policy.assert_counters(refused_count=0, repaired_count=0)
    assert queue.job_ids == [queued_job.id]
    assert queue.scheduled_job_registry.get_job_ids() == [scheduled_job.id]
    assert {client.type(key) for key in client.keys()} == {b"hash", b"list", b"set", b"zset"}
    assert {client.ttl(key) for key in client.keys()} == {-1}


def test_results_keep_their_own_ttl(policy, client):
    queue = Queue(connection=client)
    job = queue.enqueue("operator.add", 1, 2, result_ttl=3600)
    persistent_job = queue.enqueue("operator.mul", 3, 4, result_ttl=-1)
    failing_job = queue.enqueue("operator.truediv", 1, 0)
    assert run_worker(queue)
    policy.assert_counters(refused_count=0, repaired_count=0)

    assert (job.return_value(), persistent_job.return_value()) == (3, 12)
    policy.assert_ttl(job.key, 3600)
    assert client.ttl(persistent_job.key) == -1
    assert queue.failed_job_registry.get_job_ids() == [failing_job.id]
    assert "ZeroDivisionError" in failing_job.latest_result().exc_string
    # A year is over the rule's max, but a hash is not covered.
    policy.assert_ttl(failing_job.key, 365 * 24 * 3600)


def test_scheduled_job_runs_when_due(policy, client):
    queue = Queue(connection=client)
    due_job = queue.enqueue_at(datetime.now(UTC) - timedelta(seconds=2), "operator.add", 1, 2)
    future_job = queue.enqueue_in(timedelta(hours=1), "operator.add", 3, 4)
    assert run_worker(queue)
    policy.assert_counters(refused_count=0, repaired_count=0)
    assert due_job.return_value() == 3
    assert queue.scheduled_job_registry.get_job_ids() == [future_job.id]
    assert client.ttl(future_job.key) == -1


def test_suspending_workers_needs_an_exemption(policy, client):
    """`rq suspend` is a plain SET of a flag that is meant to stay until `rq resume`."""
    if policy.mode == "reject":
        with pytest.raises(ResponseError, match="TTLPOLICY"):
            suspend(client)
        assert not is_suspended(client)
    elif policy.mode == "repair":
        suspend(client)
        policy.assert_ttl(WORKERS_SUSPENDED, 600)

    client.execute_command("SAFE.POLICY", "SET", WORKERS_SUSPENDED, "exempt")
    suspend(client)
    policy.wait_until_idle()
    assert client.ttl(WORKERS_SUSPENDED) == -1
