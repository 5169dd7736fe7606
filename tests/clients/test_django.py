"""Django's built-in Redis cache backend, and sessions kept in it, under a rule on every key."""

import os

import pytest
from django.conf import settings
from django.contrib.sessions.backends.cache import SessionStore
from django.core.cache import cache
from redis import ResponseError

SECONDS_PER_DAY = 24 * 3600

settings.configure(
    SECRET_KEY="test",
    CACHES={
        "default": {
            "BACKEND": "django.core.cache.backends.redis.RedisCache",
            "LOCATION": os.environ["SAFESTR_URL"],
        }
    },
)


def test_calls_with_a_timeout_are_unchanged(policy):
    cache.set("set", {"a": 1})
    assert cache.add("add", "first", 60)
    assert not cache.add("add", "second", 120)
    assert cache.set_many({"a": 1, "b": 2}, 3600) == []
    cache.set("touch", "v", 60)
    assert cache.touch("touch", 7200)
    assert not cache.touch("missing", 7200)
    assert cache.get_or_set("count", 1, 90) == 1
    assert cache.get_or_set("count", 9, 900) == 1
    assert cache.incr("count", 5) == 6
    assert cache.decr("count") == 5

    for key, ttl in {"set": 300, "add": 60, "a": 3600, "b": 3600, "touch": 7200, "count": 90}.items():
        policy.assert_ttl(f":1:{key}", ttl)
    values = {"set": {"a": 1}, "add": "first", "a": 1, "b": 2, "touch": "v", "count": 5}
    assert cache.get_many(values) == values
    policy.assert_counters(refused_count=0, repaired_count=0)


def test_deletes_violate_no_rule(policy, client):
    cache.set_many(dict.fromkeys("abcde", 1))
    assert cache.delete("a")
    assert not cache.delete("a")
    cache.delete_many(["b", "c"])
    assert cache.touch("d", 0)
    cache.set("e", 2, 0)
    cache.set_many({"f": 1}, 0)
    policy.assert_counters(refused_count=0, repaired_count=0)
    assert client.keys() == []


def test_sessions_keep_their_ttl(policy, client):
    session = SessionStore()
    session["user"] = 7
    session.save()
    session.cycle_key()
    session["cart"] = [1, 2]
    session.save()
    policy.assert_ttl(f":1:{session.cache_key}", 14 * SECONDS_PER_DAY)
    assert SessionStore(session.session_key).load() == {"user": 7, "cart": [1, 2]}
    session.flush()
    assert client.keys() == []
    policy.assert_counters(refused_count=0, repaired_count=0)


@pytest.mark.parametrize("method", ["set", "add", "get_or_set"])
def test_write_with_no_timeout_violates_the_rule(policy, client, method):
    """timeout=None is a SET with no expiry option."""
    write_key = getattr(cache, method)
    if policy.mode == "reject":
        with pytest.raises(ResponseError, match="TTLPOLICY"):
            write_key("k", "v", None)
        assert client.keys() == []
        policy.assert_counters(refused_count=1)
        return
    write_key("k", "v", None)
    assert cache.get("k") == "v"
    if policy.mode == "repair":
        policy.assert_ttl(":1:k", 600)
        policy.assert_counters(repaired_count=1)
    else:
        assert client.ttl(":1:k") == -1


def test_set_many_with_no_timeout_is_repaired(policy, client):
    """This is an MSET inside MULTI, where reject acts as repair."""
    assert cache.set_many({"a": 1, "b": 2}, None) == []
    if policy.mode == "off":
        assert client.ttl(":1:a") == client.ttl(":1:b") == -1
    else:
        policy.assert_ttl(":1:a", 600)
        policy.assert_ttl(":1:b", 600)
        policy.assert_counters(repaired_count=2)


def test_touch_with_no_timeout_violates_the_rule(policy, client):
    """This is a PERSIST."""
    cache.set("k", "v", 60)
    if policy.mode == "reject":
        with pytest.raises(ResponseError, match="TTLPOLICY"):
            cache.touch("k", None)
        policy.assert_ttl(":1:k", 60)
        policy.assert_counters(refused_count=1)
        return
    assert cache.touch("k", None)
    if policy.mode == "repair":
        policy.assert_ttl(":1:k", 600)
        policy.assert_counters(repaired_count=1)
    else:
        assert client.ttl(":1:k") == -1


def test_timeout_over_max_violates_the_rule(policy, client):
    if policy.mode == "reject":
        with pytest.raises(ResponseError, match="TTLPOLICY"):
            cache.set("k", "v", 365 * SECONDS_PER_DAY)
        assert client.keys() == []
        policy.assert_counters(refused_count=1)
        return
    cache.set("k", "v", 365 * SECONDS_PER_DAY)
    policy.assert_ttl(":1:k", 31 * SECONDS_PER_DAY if policy.mode == "repair" else 365 * SECONDS_PER_DAY)
    policy.assert_counters(repaired_count=1 if policy.mode == "repair" else 0)


def test_add_with_a_zero_timeout_is_refused_only_by_reject(policy, client):
    """This is SET NX with no expiry option, then DEL: reject sees only the SET."""
    if policy.mode == "reject":
        with pytest.raises(ResponseError, match="TTLPOLICY"):
            cache.add("k", "v", 0)
    else:
        assert cache.add("k", "v", 0)
    policy.assert_counters(refused_count=1 if policy.mode == "reject" else 0)
    assert client.keys() == []
