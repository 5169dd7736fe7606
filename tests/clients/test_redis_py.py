"""Cases that redis-py's own tests do not cover."""

import asyncio

import pytest
import redis
import redis.asyncio

pytestmark = [pytest.mark.usefixtures("client"), pytest.mark.parametrize("protocol", [2, 3])]


def test_set_nx_get_returns_the_old_value(url, protocol):
    with redis.Redis.from_url(url, protocol=protocol) as connection:
        assert connection.set("k", "a", nx=True, get=True, ex=60) is None
        assert connection.set("k", "b", nx=True, get=True) == b"a"
        assert connection.get("k") == b"a"
        assert 50 < connection.ttl("k") <= 60


def test_set_nx_get_works_with_asyncio(url, protocol):
    async def run_writes():
        async with redis.asyncio.Redis.from_url(url, protocol=protocol) as connection:
            return [await connection.set("k", value, nx=True, get=True) for value in "abc"]

    assert asyncio.run(run_writes()) == [None, b"a", b"a"]


def test_info_is_parsed(url, protocol):
    with redis.Redis.from_url(url, protocol=protocol) as connection:
        info = connection.info("safestr")
    assert all(name.startswith("safestr_") for name in info)
    assert info["safestr_rules"] == 0
    assert {"set-ifeq", "delex", "digest", "msetex", "increx"} <= set(
        info["safestr_backported"].split()
    )
