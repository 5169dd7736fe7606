"""The rate limiters of `limits`, under a rule on every key."""

import time

import pytest
from limits import parse
from limits.storage import RedisStorage
from limits.strategies import (
    FixedWindowRateLimiter,
    MovingWindowRateLimiter,
    SlidingWindowCounterRateLimiter,
)


@pytest.mark.parametrize(
    "strategy, key_type, ttl",
    [
        (FixedWindowRateLimiter, b"string", 3600),
        (MovingWindowRateLimiter, b"list", 3600),
        (SlidingWindowCounterRateLimiter, b"string", 7200),
    ],
)
def test_window_keeps_its_own_ttl(policy, client, url, strategy, key_type, ttl):
    limiter, limit = strategy(RedisStorage(url)), parse("3/hour")
    assert [limiter.hit(limit, "ann") for _ in range(4)] == [True, True, True, False]
    [key] = client.keys()
    assert client.type(key) == key_type
    policy.assert_ttl(key, ttl)
    assert limiter.get_window_stats(limit, "ann").remaining == 0
    assert limiter.get_window_stats(limit, "bob").remaining == 3
    limiter.clear(limit, "ann")
    assert limiter.hit(limit, "ann")
    policy.assert_counters(refused_count=0, repaired_count=0)


def test_limit_resets_after_a_short_window(policy, client, url):
    limit, storage = parse("2/second"), RedisStorage(url)
    limiters = {
        "fixed": FixedWindowRateLimiter(storage),
        "moving": MovingWindowRateLimiter(storage),
        "sliding": SlidingWindowCounterRateLimiter(storage),
    }
    for name, limiter in limiters.items():
        start_time = time.monotonic()
        results = [limiter.hit(limit, name) for _ in range(3)]
        has_window_ended = time.monotonic() - start_time >= 0.999
        assert results == [True, True, False] or (has_window_ended and all(results)), name
    # Into the next window, where the sliding limiter renames its counter.
    time.sleep(1.2)
    for name, limiter in limiters.items():
        assert limiter.hit(limit, name), name
    policy.assert_counters(refused_count=0, repaired_count=0)
    assert {client.ttl(key) for key in client.keys()} <= {-2, 0, 1, 2}
