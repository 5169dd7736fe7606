"""A pytest plugin that runs redis-py's own tests of the backported commands on an old server."""

import re
import time

import pytest

BACKPORT_TEST_PATTERN = re.compile(
    r"test_(delex|digest|msetex|increx|set_if|set_with_get|set_get|set_nx"
    r"|pipeline_digest|local_digest_matches_server)"
)
# Detects a test that a redis-py upgrade has renamed.
EXPECTED_TEST_COUNT = 155


@pytest.hookimpl(tryfirst=True)
def pytest_collection(session):
    # The suite has read the version from INFO by now, and decides its skips on import.
    session.config.REDIS_INFO["version"] = "8.8.0"


@pytest.fixture(autouse=True)
def allow_elapsed_ttl(request, monkeypatch):
    """These tests assert `approx(ttl) == 10`, but TTL drops by one after half a second."""
    if request.node.name.startswith("test_msetex_expiration"):
        approx, start_time = pytest.approx, time.monotonic()
        monkeypatch.setattr(
            pytest, "approx", lambda ttl: approx(ttl, abs=time.monotonic() - start_time + 0.501)
        )


def pytest_collection_modifyitems(items):
    items[:] = [
        item
        for item in items
        if BACKPORT_TEST_PATTERN.match(item.name) and not item.get_closest_marker("onlycluster")
    ]
    if len(items) != EXPECTED_TEST_COUNT:
        raise pytest.UsageError(f"selected {len(items)} tests, expected {EXPECTED_TEST_COUNT}")
