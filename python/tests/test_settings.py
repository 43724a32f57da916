"""The settings of clients and nodes, and clients as their settings."""

import asyncio
import inspect
import multiprocessing
import pickle
import re
import shutil
import subprocess
import sys
from contextlib import closing
from http.client import HTTPConnection
from importlib.metadata import version
from operator import methodcaller
from pathlib import Path

import pytest

import farkv

ROOT = Path(__file__).parents[2]
TOKEN = "0123456789abcdef"


def rust_settings(*patterns):
    """The documented builder methods in some files, by their names in Python."""
    text = "".join(path.read_text() for it in patterns for path in ROOT.glob(it))
    names = set(re.findall(r"(?<!#\[doc\(hidden\)\])\n    pub fn (\w+)\(\s*mut self", text))
    credentials = (ROOT / "membership/src/credentials.rs").read_text()
    flags = re.findall(r'long = "(etcd-[\w-]+)"', credentials)
    several = {
        "etcd": [it.replace("-", "_") for it in flags],
        "cluster": ["etcd", "cluster"],
        "tls": ["tls_cert", "tls_key"],
    }
    return {keyword for name in names for keyword in several.get(name, [name])}


def test_every_setting_of_rust_has_its_keyword():
    def keywords(kind):
        return set(inspect.signature(kind).parameters)

    options = rust_settings("kv-client/src/types/options.rs")
    assert keywords(farkv.Client) == keywords(farkv.AsyncClient) == options | {"address"}
    assert keywords(farkv.Node) == rust_settings("kv-server/src/config/*.rs") | {"size"}


def test_the_version_is_the_wheels():
    assert farkv.__version__ == version("farkv")


def test_the_size_of_the_cache_may_be_text():
    with farkv.Node("16MiB") as node, farkv.Client(node.address, cache_bytes="1MiB") as client:
        assert client.get("absent") is None
        with pytest.raises(ValueError, match=r"cache_bytes.*is no size"):
            farkv.Client(node.address, cache_bytes="plenty")


def test_a_bad_setting_is_named(tmp_path):
    absent = tmp_path / "absent"
    for settings, kind, words in [
        ({"size": -1}, ValueError, "size"),
        ({"max_clients": "many"}, TypeError, "max_clients"),
        ({"max_clients": 0}, ValueError, "at least one client"),
        ({"rdma_traffic_class": 256}, ValueError, "rdma_traffic_class"),
        ({"rdma_gid": "eth0"}, ValueError, "rdma_gid: must be an index"),
        ({"rdma_gid": 256}, ValueError, "rdma_gid: must be an index"),
        ({"rdma_mtu": 1500}, ValueError, "rdma_mtu: must be 256, 512"),
        ({"rdma_partition_key": 0x8000}, ValueError, "rdma_partition_key: must be"),
        ({"rdma_service_level": 16}, ValueError, "rdma_service_level: must be"),
        ({"atomics": "card"}, ValueError, 'atomics: must be "auto" or "node"'),
        ({"durability": "flush"}, ValueError, "devdax"),
        ({"snapshot_every": 5}, ValueError, "needs a file"),
        ({"tls_cert": absent}, ValueError, "tls_cert and tls_key"),
        ({"tls_cert": absent, "tls_key": absent}, ValueError, "absent"),
        ({"cluster": "pool"}, ValueError, "etcd and cluster"),
        ({"etcd": "127.0.0.1:1", "cluster": "pool", "etcd_user": "me"}, ValueError, "password"),
        ({"accept_stale": "yes"}, ValueError, "accept_stale: .* hexadecimal"),
        ({"accept_stale": "0123456789abcdef"}, ValueError, "accept a stale"),
        ({"read_token": [TOKEN, "short"]}, ValueError, "read_token"),
    ]:
        with pytest.raises(kind, match=words):
            farkv.Node(**{"size": "4MiB", **settings})
    for settings, words in [
        ({"etcd_user": "me", "etcd_password_file": absent}, "password from .*absent"),
        ({"etcd_ca": absent}, "absent"),
        ({"etcd_ca": absent, "etcd_cert": absent}, "go together"),
        ({"time_one_in": -1}, "time_one_in"),
    ]:
        with pytest.raises(ValueError, match=words):
            farkv.Client("etcd://127.0.0.1:1/pool", **settings)


def test_a_node_has_its_socket_metrics_and_readers(tmp_path):
    socket, reader = tmp_path / "socket", TOKEN[::-1]
    settings = {"token": [TOKEN * 2, TOKEN], "read_token": reader, "advertise": "localhost:1"}
    with farkv.Node("4MiB", socket=socket, metrics="127.0.0.1:0", lease=3600, **settings) as node:
        assert node.advertised == "localhost:1"
        with farkv.Client(str(socket), token=TOKEN, time_one_in=1, timeout=120) as client:
            client.put("key", b"value")
            assert client.metrics()["series"][0]["total"]["sum"] > 0
        with farkv.Client(node.address, token=reader, timeout=120) as client:
            assert client.get("key") == b"value"
            with pytest.raises(farkv.DeniedError):
                client.delete("key")
        with closing(HTTPConnection(node.metrics_address, timeout=120)) as http:
            http.request("GET", "/metrics")
            assert b"farkv_" in http.getresponse().read()


@pytest.mark.parametrize("kind", ["region", "snapshot"])
def test_a_node_that_is_never_closed_saves_its_store_at_exit(tmp_path, kind):
    program = f"""
import farkv, sys, threading
node = farkv.Node("4MiB", when_full="evict", lease=3600, {kind}=sys.argv[1])
farkv.Client(node.address, timeout=120).put("key", b"value")
threading.Thread(target=lambda _: threading.Event().wait(), args=[node], daemon=True).start()
"""
    subprocess.run([sys.executable, "-c", program, tmp_path / "store"], check=True, timeout=300)
    size = None if kind == "region" else "4MiB"
    with (
        farkv.Node(size, lease=3600, **{kind: tmp_path / "store"}) as node,
        farkv.Client(node.address, timeout=120) as client,
    ):
        assert client.get("key") == b"value"


def test_closing_a_node_raises_if_its_snapshot_is_not_saved(tmp_path):
    (tmp_path / "folder").mkdir()
    node = farkv.Node("4MiB", snapshot=tmp_path / "folder/snapshot", lease=3600)
    shutil.rmtree(tmp_path / "folder")
    with pytest.raises(farkv.NodeError, match="snapshot"):
        node.close()
    node.close()


def test_a_client_goes_to_another_process_as_its_settings():
    with (
        farkv.Node("4MiB", token=TOKEN, lease=3600) as node,
        farkv.Client(node.address, transport="tcp", token=TOKEN, timeout=120) as client,
        multiprocessing.get_context("spawn").Pool(1) as pool,
    ):
        assert pool.apply(methodcaller("increment", "count"), [client]) == 1
        assert pool.apply(getattr, [client, "transport"]) == "tcp"

        tasks = farkv.AsyncClient(node.address, token=TOKEN, timeout=120)
        assert asyncio.run(tasks.increment("count")) == 2
        copy = pickle.loads(pickle.dumps(tasks))
        asyncio.run(tasks.close())
        assert asyncio.run(copy.increment("count")) == 3
        asyncio.run(copy.close())


def test_a_pickle_has_no_token_of_a_file_or_a_variable_and_loads_with_no_node(
    tmp_path, monkeypatch
):
    (tmp_path / "token").write_text(TOKEN)
    monkeypatch.setenv("FARKV_TOKEN", TOKEN)
    with farkv.Node("4MiB", token_file=tmp_path / "token", lease=3600) as node:
        for settings in [{}, {"token_file": tmp_path / "token"}]:
            with farkv.Client(node.address, timeout=120, **settings) as client:
                pickled = pickle.dumps(client)
            assert TOKEN.encode() not in pickled
            with pickle.loads(pickled) as copy:
                assert copy.get("key") is None
    pickle.loads(pickled).close()


def test_a_failed_connection_is_a_connection_error():
    with pytest.raises(ConnectionError, match=r"127\.0\.0\.1:1") as caught:
        farkv.Client("127.0.0.1:1", timeout=0.1)
    assert type(pickle.loads(pickle.dumps(caught.value))) is farkv.NotAppliedError
    kinds = {name for name in farkv.__all__ if issubclass(getattr(farkv, name), ConnectionError)}
    assert kinds == {"NotAppliedError", "UnavailableError", "MaybeAppliedError"}
