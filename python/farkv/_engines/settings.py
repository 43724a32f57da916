"""An adapter's settings, from its engine's configuration and from the environment."""

import difflib
import inspect
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from farkv._client import Client
from farkv._node import Node

_OF_CLIENT = set(inspect.signature(Client).parameters) - {"address", "fail_fast"}
_OF_NODE = set(inspect.signature(Node).parameters)
_OWN = {"server", "namespace", "node"}
# The library itself reads the variables for tokens, TLS, RDMA and etcd.
_VARIABLES = {"server": str, "namespace": str, "transport": str, "timeout": float}
# A request waits this long for a node that has frozen. Look-ups need lanes beside the transfers.
_DEFAULTS = {"server": "127.0.0.1:7420", "namespace": "", "timeout": 0.5, "lanes": 4}


@dataclass(frozen=True)
class Settings:
    server: str
    namespace: str
    client: dict[str, Any]
    node: dict[str, Any] | None

    @classmethod
    def read(cls, given: Mapping[str, Any]) -> "Settings":
        _check_names(given, _OF_CLIENT | _OWN, "setting")
        values = _DEFAULTS | _variables() | {k: it for k, it in given.items() if it is not None}
        server, namespace, node = (values.pop(it, None) for it in ("server", "namespace", "node"))
        if not isinstance(server, str) or not isinstance(namespace, str):
            raise TypeError(f"server and namespace are text, not {server!r} and {namespace!r}")
        return cls(server, namespace, values, None if node is None else _node(node, server, values))


def _variables() -> dict[str, Any]:
    found = {}
    for name, kind in _VARIABLES.items():
        variable = f"FARKV_{name.upper()}"
        if text := os.environ.get(variable, "").strip():
            try:
                found[name] = kind(text)
            except ValueError:
                raise ValueError(f"{variable} is a number of seconds, not {text!r}") from None
    return found


def _check_names(given: Mapping[str, Any], known: set[str], what: str) -> None:
    for name in given.keys() - known:
        close = difflib.get_close_matches(name, known, 1)
        advice = f"did you mean {close[0]!r}?" if close else f"it has {', '.join(sorted(known))}"
        raise ValueError(f"FarKV has no {what} {name!r}; {advice}")


def _node(given: object, server: str, client: dict[str, Any]) -> dict[str, Any]:
    """The node through which the engine gives memory to its cluster."""
    if not isinstance(given, Mapping) or "size" not in given:
        raise ValueError(f'node needs a size, as in {{"size": "16GiB"}}, and not {given!r}')
    _check_names(given, _OF_NODE, "setting of a node")
    scheme, _, rest = server.partition("://")
    if not scheme.startswith("etcd"):
        raise ValueError(f"node joins a cluster, but server is {server!r} and not etcd://…")
    etcd, _, name = rest.rstrip("/").rpartition("/")
    shared = {key: it for key, it in client.items() if key in _OF_NODE}
    return {"format": 2, "when_full": "evict", "etcd": etcd, "cluster": name, **shared, **given}


def with_nearest_card(
    given: dict[str, Any], gpu: str | None, sysfs: Path = Path("/sys")
) -> dict[str, Any]:
    """Adds the active RDMA device that shares the most PCI bridges with the GPU at a PCI address.

    If all are equally near, the choice and its failover are left to the client.
    """
    choices = ("rdma_device", "rdma_interface", "rdma_gid")
    if gpu is None or any(
        given.get(it) is not None or os.environ.get(f"FARKV_{it.upper()}") for it in choices
    ):
        return given
    own, shared = (sysfs / "bus/pci/devices" / gpu).resolve(), {}
    for card in sorted((sysfs / "class/infiniband").glob("*")):
        if any("ACTIVE" in it.read_text() for it in card.glob("ports/*/state")):
            common = os.path.commonpath([own, (card / "device").resolve()])
            shared[card.name] = len(Path(common).parts)
    if len(set(shared.values())) < 2:
        return given
    return given | {"rdma_device": max(shared, key=lambda it: shared[it])}
