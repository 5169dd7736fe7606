"""Fixtures for the server at SAFESTR_URL, which scripts/test-clients.sh starts. They flush it."""

import os
import time

import pytest
import redis

URL = os.environ["SAFESTR_URL"]


class Policy:
    """A rule on every key, or none if the mode is "off"."""

    def __init__(self, client, mode):
        self.client = client
        self.mode = mode
        self.start_time = time.monotonic()
        self.load_rules("")
        self.set_grace("1h")
        client.execute_command("SAFE.LOG", "RESET")
        self.initial_info = client.info("safestr")

    def load_rules(self, text):
        self.client.execute_command("SAFE.POLICY", "LOAD", text)

    def set_grace(self, duration):
        if self.mode != "off":
            rule = f"* {self.mode} ttl 10m max 31d grace {duration}"
            self.client.execute_command("SAFE.POLICY", "SET", rule)

    def wait_until_idle(self):
        """Ends grace, which otherwise outlasts any delay between two commands of a library."""
        self.set_grace("0")
        deadline = time.monotonic() + 30
        while self.client.info("safestr")["safestr_pending"]:
            assert time.monotonic() < deadline, "keys are still in grace"
            time.sleep(0.02)
        self.set_grace("1h")

    def assert_counters(self, refused_count=0, repaired_count=0):
        """After grace, the module has refused and repaired exactly this many writes."""
        self.wait_until_idle()
        info = self.client.info("safestr")
        fields = ("safestr_refused", "safestr_repaired")
        actual = [info[field] - self.initial_info[field] for field in fields]
        assert actual == [refused_count, repaired_count], self.client.execute_command("SAFE.LOG")

    def assert_ttl(self, key, seconds):
        """After grace, the TTL of `key` is `seconds`, less at most the elapsed time."""
        self.wait_until_idle()
        ttl = self.client.ttl(key)
        elapsed_seconds = int(time.monotonic() - self.start_time) + 1
        assert max(1, seconds - elapsed_seconds) <= ttl <= seconds


@pytest.fixture
def url():
    return URL


@pytest.fixture
def client():
    with redis.Redis.from_url(URL) as client:
        client.flushall()
        yield client


@pytest.fixture(params=["off", "repair", "reject"])
def policy(request, client):
    """Runs a test in each mode. "off" shows that the expected behavior is the server's own."""
    policy = Policy(client, request.param)
    yield policy
    policy.load_rules("")
