import pickle
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

import farkv
from farkv import Call


def test_keys_are_bytes_or_their_text(client, transport):
    assert client.transport == transport
    version = client.put("clé", b"value")
    assert client.get("clé".encode()) == b"value"
    assert client.get_versioned(bytearray("clé".encode())) == (b"value", version)
    assert (client.get("other"), client.get_versioned("other")) == (None, None)
    assert (client.contains("clé"), client.contains("other")) == (True, False)
    client.put(b"\0\xff", b"")
    assert client.get(b"\0\xff") == b""
    assert sorted(client.scan()) == [b"\0\xff", "clé".encode()]
    assert list(client.scan("cl")) == ["clé".encode()]
    assert client.stats()["keys"] == 2


def test_conditional_writes_say_whether_they_applied(client):
    first = client.put_if_absent("key", b"1")
    assert client.put_if_absent("key", b"2") is None
    second = client.compare_and_swap("key", first, b"3")
    assert client.compare_and_swap("key", first, b"4") is None
    assert not client.delete("key", version=first)
    assert client.get_versioned("key") == (b"3", second)
    assert client.increment("key", -5) == -2
    assert (client.delete("key"), client.delete("key")) == (True, False)


def test_a_time_to_live_is_set_read_changed_and_runs_out(client, eventually):
    version = client.put("key", b"value", ttl=timedelta(hours=1))
    metadata = client.metadata("key")
    assert (metadata.version, metadata.length) == (version, 5)
    assert 3000 < metadata.ttl <= 3600
    assert client.expire("key", None)
    assert client.metadata("key").ttl is None
    assert client.expire("key", 0.05)
    eventually(lambda: client.get("key") is None)
    assert (client.metadata("key"), client.expire("key", 1)) == (None, False)


def test_a_window_is_set_by_its_first_increment(client):
    assert [client.increment_within("calls", 1, window) for window in (3600, 9000)] == [1, 2]
    assert 3000 < client.metadata("calls").ttl <= 3600


def test_a_batch_has_a_result_or_an_exception_for_each_call(client):
    calls = [Call.put("a", b"text"), Call.increment("a"), Call.get("a"), Call.contains("b")]
    version, error, value, found = client.batch(calls, return_exceptions=True)
    assert isinstance(error, farkv.NumberError)
    assert (client.metadata("a").version, value, found) == (version, b"text", False)
    with pytest.raises(farkv.NumberError):
        client.batch([*calls, Call.put("last", b"")])
    assert client.contains("last")
    assert client.batch([]) == []


def test_leading_keys_are_counted_up_to_the_first_that_is_absent(client):
    keys = [f"block:{number}" for number in range(150)]
    client.batch(Call.put(key, b"") for key in keys)
    assert (client.count_leading(keys), client.count_leading([])) == (150, 0)
    for gone in (128, 70, 0):
        client.delete(keys[gone])
        assert client.count_leading(iter(keys)) == gone
    with pytest.raises(TypeError):
        client.count_leading("block:1")


def test_keys_are_deleted_by_prefix_or_all_at_once(client):
    client.batch(Call.put(f"{kind}:{number}", b"") for kind in "ab" for number in range(100))
    with pytest.raises(ValueError, match="clear"):
        client.delete_prefix("")
    with pytest.raises(TypeError):
        client.delete_prefix(None)
    assert (client.delete_prefix("a:"), client.delete_prefix(b"a:")) == (100, 0)
    assert {key[:2] for key in client.scan()} == {b"b:"}
    assert (client.clear(), client.stats()["keys"]) == (100, 0)


def test_stats_have_the_hit_rate_uptime_version_and_policy(node, client):
    assert client.stats(details=True)["hit_rate"] is None
    assert all(isinstance(it, int | float) for it in client.stats().values())
    client.put("key", b"")
    # A client reports its calls as it leaves.
    with farkv.Client(node.address, timeout=120) as reader:
        reader.batch(map(Call.get, ["key", "key", "key", "absent"]))
    stats = client.stats(details=True)
    assert (stats["hits"], stats["misses"], stats["hit_rate"]) == (3, 1, 0.75)
    assert (stats["version"], stats["when_full"]) == (farkv.__version__, "refuse")
    assert stats["uptime_seconds"] > 0


def test_threads_share_a_client(client):
    with ThreadPoolExecutor(4) as threads:
        sums = threads.map(lambda _: client.increment("count"), range(200))
    assert sorted(sums) == list(range(1, 201))


def test_bad_arguments_name_their_cause(node, client):
    for call, kind, words in [
        (lambda: client.get(""), farkv.SizeError, "empty"),
        (lambda: client.get("k" * 4097), ValueError, "4096"),
        (lambda: client.put("key", bytes(32 << 20)), farkv.SizeError, "too large"),
        (lambda: client.get(7), TypeError, "bytes or str, not int"),
        (lambda: client.put("key", "text"), TypeError, "not str"),
        (lambda: client.put("key", b"", ttl=-1), ValueError, "ttl"),
        (lambda: client.put("key", b"", ttl=float("nan")), ValueError, "ttl"),
        (lambda: farkv.Client("127.0.0.1:1", transport="udp"), ValueError, "udp"),
        (lambda: farkv.Client("no host"), farkv.NotAppliedError, "HOST:PORT"),
        (lambda: farkv.Node("much"), ValueError, "much"),
        (lambda: farkv.Node(1), ValueError, "4 MiB"),
        (lambda: farkv.Node("4MiB", format=3), ValueError, "1 or 2"),
        (lambda: farkv.Node("4MiB", when_full="drop"), ValueError, "drop"),
        (lambda: farkv.Node("4MiB", listen="127.0.0.1:port"), farkv.NodeError, "HOST:PORT"),
        (lambda: farkv.Node("4MiB", listen=node.address), farkv.NodeError, node.address),
    ]:
        with pytest.raises(kind, match=words):
            call()
    assert list(client.scan()) == []


def test_a_full_store_refuses_and_a_cache_evicts(transport):
    def fill(when_full):
        with (
            farkv.Node(
                "4MiB", format=2, when_full=when_full, transports=[transport], lease=3600
            ) as node,
            farkv.Client(node.address, timeout=120) as client,
        ):
            client.batch(Call.put(str(number), bytes(30_000)) for number in range(200))
            return client.stats()

    assert fill("evict")["evicted_keys"] > 50
    with pytest.raises(farkv.FullError):
        fill("refuse")


def test_a_closed_client_has_left_the_node_and_raises(node, client):
    with farkv.Client(node.address, timeout=120) as other:
        other.put("key", b"")
    assert (client.stats()["clients"], client.stats()["fenced_clients"]) == (1, 0)
    with pytest.raises(farkv.ClosedError):
        other.get("key")


def test_exceptions_survive_pickling():
    error = pickle.loads(pickle.dumps(farkv.BufferTooSmallError("too small", 9)))
    assert (str(error), error.needed) == ("too small", 9)


def test_a_token_is_proved_and_calls_are_counted(transport, tmp_path):
    token, path = "0123456789abcdef", tmp_path / "token"
    path.write_text(token + "\r\n", encoding="utf-16")
    with farkv.Node("8MiB", transports=[transport], token=token, lease=3600) as node:
        for wrong in [None, token + "0"]:
            with pytest.raises(farkv.DeniedError, match="token"):
                farkv.Client(node.address, token=wrong, timeout=120)
        with farkv.Client(node.address, token_file=path, timeout=120) as client:
            assert client.get("key") is None
            [series] = client.metrics()["series"]
    labels = [series[name] for name in ["operation", "transport", "outcome", "calls"]]
    assert labels == ["get", transport, "miss", 1]


def test_a_range_is_a_slice_of_the_value(client):
    value, buffer = bytes(range(251)) * 1000, bytearray(70_000)
    client.put("key", value)
    assert client.get_range("key", 65_000, 66_000) == value[65_000:66_000]
    assert client.get_range("key", 250_000) == value[250_000:]
    assert client.get_range("key", 9, 3) == b""
    assert client.get_range_into("key", 200_000, buffer) == 51_000
    assert buffer[:51_000] == value[200_000:]
    assert client.get_range("absent", 0, 1) is None
    with pytest.raises(OverflowError):
        client.get_range("key", -1)


def test_each_way_to_touch_keeps_a_key_in_a_cache(transport):
    keys, value = ["touched", "counted", "refused", "asked"], bytes(100_000)
    with (
        farkv.Node(
            "16MiB", format=2, when_full="evict", transports=[transport], lease=3600
        ) as node,
        farkv.Client(node.address, transport=transport, timeout=120) as client,
    ):
        client.batch(farkv.Call.put(key, value) for key in keys)
        for number in range(250):
            client.put(str(number), value)
            if number % 10 == 0:
                assert client.touch("touched")
                assert client.count_leading(["counted", "absent"], touch=True) == 1
                assert client.put_if_absent("refused", b"", touch=True) is None
                client.count_leading(["asked"])
        assert [client.contains(key) for key in keys] == [True, True, True, False]
