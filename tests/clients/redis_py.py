"""redis-py, against the gateway whose URL is the argument."""

import sys
from concurrent.futures import ThreadPoolExecutor

import redis

for protocol in (2, 3):
    client = redis.Redis.from_url(sys.argv[1], protocol=protocol, client_name="test")
    assert client.flushdb()
    assert client.info()["loading"] == 0
    assert client.client_info()["name"] == "test"
    assert client.config_get("databases") == {"databases": "1"}

    pipeline = client.pipeline().set("a", 1, ex=100).incr("a").mset({"b": 2, "c": 3})
    assert pipeline.mget("a", "b", "none").execute() == [True, 2, True, [b"2", b"2", None]]
    pipeline = client.pipeline(transaction=False)
    for number in range(3000):
        pipeline.set(f"many:{number}", number)
    assert all(pipeline.execute())
    assert len(set(client.scan_iter("many:*"))) == 3000

    def add(pipeline):
        old = int(pipeline.get("watched") or 0)
        pipeline.multi()
        pipeline.set("watched", old + 1)

    def work(_, client=client):
        client.transaction(add, "watched")
        with client.lock("lock", timeout=100, sleep=0.001) as lock:
            assert lock.extend(50)
            assert lock.reacquire()
            client.set("guarded", int(client.get("guarded") or 0) + 1)

    with ThreadPoolExecutor(6) as threads:
        list(threads.map(work, range(120)))
    assert client.mget("watched", "guarded", "lock") == [b"120", b"120", None]

print("passed")
