"""The usual script for a leak: SCAN, then pipelined TTL and EXPIRE. It has no journal."""

import sys

import redis

client, cursor = redis.Redis(host="127.0.0.1", port=int(sys.argv[1])), 0
while True:
    cursor, keys = client.scan(cursor, match="thumb:*", count=1000)
    pipeline = client.pipeline(transaction=False)
    for key in keys:
        pipeline.ttl(key)
    for key, ttl in zip(keys, pipeline.execute()):
        if ttl == -1:
            pipeline.expire(key, 3600)
    pipeline.execute()
    if cursor == 0:
        break
