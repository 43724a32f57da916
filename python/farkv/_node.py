"""A memory node in this process."""

import weakref
from collections.abc import Sequence
from typing import Literal, Self

from farkv._native import Server
from farkv._shared import settings_of
from farkv._types import Path, Time


class Node:
    """A memory node in this process, on threads that never need the GIL.

    `size` is bytes, or text such as "4GiB". The other settings are the flags of `kv-server`, and
    None is the flag's default. Without a `region` or a `snapshot`, the data ends with the node.
    """

    def __init__(
        self,
        size: int | str | None = None,
        *,
        listen: str = "127.0.0.1:0",
        when_full: Literal["refuse", "evict"] | None = None,
        format: Literal[1, 2] | None = None,
        transports: Sequence[str] | None = None,
        lease: Time | None = None,
        region: Path | None = None,
        durability: Literal["none", "flush"] | None = None,
        snapshot: Path | None = None,
        snapshot_every: Time | None = None,
        advertise: str | None = None,
        socket: Path | None = None,
        metrics: str | None = None,
        max_clients: int | None = None,
        rdma_device: str | None = None,
        rdma_interface: str | None = None,
        rdma_gid: int | str | None = None,
        rdma_mtu: int | None = None,
        rdma_partition_key: int | None = None,
        rdma_service_level: int | None = None,
        rdma_traffic_class: int | None = None,
        atomics: Literal["auto", "node"] | None = None,
        token: str | Sequence[str] | None = None,
        read_token: str | Sequence[str] | None = None,
        token_file: Path | Sequence[Path] | None = None,
        read_token_file: Path | Sequence[Path] | None = None,
        insecure: bool = False,
        tls_cert: Path | None = None,
        tls_key: Path | None = None,
        tls_ca: Path | None = None,
        etcd: str | None = None,
        cluster: str | None = None,
        accept_stale: str | None = None,
        etcd_ca: Path | None = None,
        etcd_cert: Path | None = None,
        etcd_key: Path | None = None,
        etcd_user: str | None = None,
        etcd_password_file: Path | None = None,
    ) -> None:
        self._server = Server(settings_of(locals()))
        if region or snapshot or cluster:
            # The interpreter does not collect every object as it exits, and these need a clean stop.
            weakref.finalize(self, self._server.close)

    @property
    def address(self) -> str:
        """Where it listens, as HOST:PORT."""
        return self._server.address

    @property
    def advertised(self) -> str:
        """Where others are to reach it."""
        return self._server.advertised

    @property
    def metrics_address(self) -> str | None:
        """Where it serves its metrics, if it does."""
        return self._server.metrics_address

    @property
    def transports(self) -> list[str]:
        """What it serves, the best first."""
        return self._server.transports

    def close(self) -> None:
        """Stops it, and saves its snapshot and region. Raises NodeError if that fails."""
        self._server.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()
