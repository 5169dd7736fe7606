"""Celery's queues, through an audit, its proposals and a sweep."""

import re
import time

import pytest
import redis
from celery import Celery
from celery.contrib.testing.worker import start_worker


@pytest.fixture
def app(url, client):
    app = Celery(broker=url, backend=url, set_as_current=False)
    app.conf.update(result_expires=None, worker_enable_remote_control=True)

    @app.task(name="double", shared=False)
    def double_number(number):
        return 2 * number

    yield app
    app.close()
    client.execute_command("SAFE.POLICY", "LOAD", "")


def start_solo_worker(app, queues):
    return start_worker(app, pool="solo", queues=queues, perform_ping_check=False, shutdown_timeout=30)


def get_unruled_shapes(url):
    def parse_fields(reply):
        # Redis 6.2 sends a map as a flat list.
        return reply if isinstance(reply, dict) else dict(zip(reply[::2], reply[1::2]))

    with redis.Redis.from_url(url, decode_responses=True) as client:
        return [parse_fields(shape) for shape in parse_fields(client.execute_command("SAFE.AUDIT"))["unruled"]]


def wait_until(description, is_done):
    deadline = time.monotonic() + 20
    while not is_done():
        assert time.monotonic() < deadline, description
        time.sleep(0.05)


def test_proposed_rules_expire_no_task(app, client, url):
    double_task = app.tasks["double"]
    with start_solo_worker(app, ["celery"]):
        results = [double_task.delay(number).get(timeout=20) for number in range(20)]
        assert results == list(range(0, 40, 2))
        # The reply to a ping stays in Redis if the caller does not wait.
        mailbox = app.control.mailbox
        with app.connection_for_write() as connection:
            mailbox(connection).reply_queue(connection.default_channel).declare()
            mailbox(connection)._publish("ping", {}, reply_ticket="gone")
            wait_until("the worker replies", lambda: client.keys("*-*.reply.celery.pidbox"))

    pending_results = [double_task.delay(number) for number in range(30)]
    pending_results += [
        double_task.apply_async([number], queue="emails", priority=number % 10) for number in range(30, 60)
    ]
    pending_results += [double_task.apply_async([60], countdown=2)]

    shapes = get_unruled_shapes(url)
    advice = {shape["pattern"]: shape["advice"] for shape in shapes}
    assert advice["celery"] == advice["emails"] == "keep"
    assert advice["celery-task-meta-*"] == advice["*.reply.celery.pidbox"] == "leak"

    # Enforces every proposed rule, with a ttl so short that wrongly covered keys expire at once.
    for rule in filter(None, (shape["rule"] for shape in shapes)):
        rule = re.sub(r" audit( ttl \w+)?", " repair ttl 200ms sweep", rule)
        client.execute_command("SAFE.POLICY", "SET", *rule.split())
    wait_until(
        "the leaked keys expire",
        lambda: not client.keys("celery-task-meta-*") + client.keys("*-*.reply.celery.pidbox"),
    )
    # The rules for shapes with the advice "unknown" expire their keys too, at about the same time.
    wait_until("the sweep ends", lambda: not client.info("safestr")["safestr_sweep_running"])
    wait_until("every swept key expires", lambda: {client.ttl(key) for key in client.keys()} == {-1})
    assert {client.ttl(shape["sample"]) for shape in shapes if shape["advice"] == "keep"} == {-1}

    client.execute_command("SAFE.POLICY", "SET", "celery-task-meta-*", "repair", "ttl", "1d")
    with start_solo_worker(app, ["celery", "emails"]):
        assert [result.get(timeout=20) for result in pending_results] == list(range(0, 122, 2))
