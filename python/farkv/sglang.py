"""FarKV as a HiCache storage backend of SGLang. docs/engines.md says how to name it."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from sglang.srt.mem_cache.hicache_storage import (
    HiCacheStorage,
    HiCacheStorageConfig,
    PoolHitPolicy,
    PoolName,
    PoolTransfer,
    PoolTransferResult,
)
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost
from sglang.srt.observability.metrics_collector import StorageMetrics

from farkv._engines import Cache, Kind, Task
from farkv._engines.settings import with_nearest_card
from farkv._engines.sglang_pools import Pool

__all__ = ["Storage"]

# What SGLang itself reads from the same dictionary.
_ITS_OWN = ("backend_name", "module_path", "class_name", "interface_v1", "tp_lcm_size")
_ITS_PREFIXES = ("prefetch_", "hicache_")


class Storage(HiCacheStorage):
    rank_keyed_mha_drafts = True

    def __init__(self, config: HiCacheStorageConfig, _: object = None) -> None:
        extra = config.extra_config
        own = {
            k: it
            for k, it in extra.items()
            if k not in _ITS_OWN and not k.startswith(_ITS_PREFIXES)
        }
        # The controller reads this next, and then makes only the calls that copy nothing.
        extra["interface_v1"] = 1
        self._cache = Cache("sglang", with_nearest_card(own, _gpu()))
        self._config, self._model, self._metrics = config, config.model_name or "", StorageMetrics()
        self._pools: dict[str, Pool] = {}
        # With context parallelism the ranks' pages may differ, so one cannot write for all.
        self.requires_rank_local_backup = config.attn_cp_size > 1

    def register_mem_pool_host(self, mem_pool_host: Any) -> None:
        super().register_mem_pool_host(mem_pool_host)
        # Some hybrid models keep all their state in other pools.
        self._has_kv = mem_pool_host.kv_buffer is not None
        if self._has_kv:
            self._add(PoolName.KV, mem_pool_host)

    def register_mem_host_pool_v2(self, host_pool: Any, host_pool_name: str) -> None:
        super().register_mem_host_pool_v2(host_pool, host_pool_name)
        if host_pool_name != PoolName.KV:
            self._add(host_pool_name, host_pool)

    def _add(self, name: str, host: Any) -> None:
        it = self._config
        is_draft = name in (PoolName.DRAFT, PoolName.DRAFT_SWA) and isinstance(
            host, MHATokenToKVPoolHost
        )
        # One rank writes what all have alike, and the others must find it.
        is_shared = it.is_rank_replicated and name != PoolName.MAMBA and not is_draft
        rank = (
            None if is_shared and not self.requires_rank_local_backup else (it.tp_rank, it.tp_size)
        )
        shard = (it.pp_rank, it.pp_size, it.attn_cp_rank, it.attn_cp_size, it.dcp_rank, it.dcp_size)
        self._pools[str(name)] = Pool(self._cache, host, self._model, (str(name), rank, shard))

    def _transfer(
        self, kind: Kind, name: str, keys: Sequence[str], indices: torch.Tensor
    ) -> list[bool]:
        if name == PoolName.KV and not self._has_kv:
            return [True] * len(keys)
        with self._cache.guard():
            successes, moved, seconds = self._pools[str(name)].transfer(kind, keys, indices)
            if self._config.enable_storage_metrics and any(moved):
                whose = "prefetch" if kind == "load" else "backup"
                getattr(self._metrics, f"{whose}_pgs").append(len(moved) - moved.count(0))
                getattr(self._metrics, f"{whose}_bandwidth").append(sum(moved) / 2**30 / seconds)
            return successes
        return [False] * len(keys)

    def _find(self, name: str, keys: Sequence[str]) -> list[bool]:
        if name == PoolName.KV and not self._has_kv:
            return [True] * len(keys)
        with self._cache.guard():
            prefix = self._pools[str(name)].prefix
            return self._cache.run(Task("look_up", [prefix + it for it in keys])).successes
        return [False] * len(keys)

    def batch_exists(self, keys: list[str], extra_info: object = None) -> int:
        return _leading(self._find(PoolName.KV, keys))

    def exists(self, key: str) -> bool:
        return self.batch_exists([key]) == 1

    def batch_get_v1(
        self, keys: list[str], host_indices: torch.Tensor, extra_info: object = None
    ) -> list[bool]:
        return self._transfer("load", PoolName.KV, keys, host_indices)

    def batch_set_v1(
        self, keys: list[str], host_indices: torch.Tensor, extra_info: object = None
    ) -> list[bool]:
        return self._transfer("store", PoolName.KV, keys, host_indices)

    def batch_exists_v2(
        self,
        keys: list[str],
        pool_transfers: list[PoolTransfer] | None = None,
        extra_info: object = None,
    ) -> PoolTransferResult:
        pages = self.batch_exists(keys)
        hits, usable = {PoolName.KV: pages} if pages else {}, set(range(1, pages + 1))
        for transfer in pool_transfers or []:
            lengths = _usable_lengths(transfer, self._find(transfer.name, keys[:pages]))
            if lengths:
                hits[transfer.name] = lengths[-1]
            if transfer.hit_policy != PoolHitPolicy.BLOCK_GROUPS:
                usable &= set(lengths)
        return PoolTransferResult(max(usable, default=0), hits, sorted(usable))

    def batch_get_v2(
        self, transfers: list[PoolTransfer], extra_info: object = None
    ) -> dict[str, list[bool]]:
        return {
            it.name: self._transfer("load", it.name, it.keys or [], it.host_indices)
            for it in transfers
        }

    def batch_set_v2(
        self, transfers: list[PoolTransfer], extra_info: object = None
    ) -> dict[str, list[bool]]:
        return {
            it.name: self._transfer("store", it.name, it.keys or [], it.host_indices)
            for it in transfers
        }

    def _copying_call(self, *arguments: object, **keywords: object) -> NoReturn:
        raise NotImplementedError("FarKV has only the calls that copy nothing, _v1 and _v2")

    get = batch_get = set = batch_set = _copying_call

    def clear(self) -> bool:
        return self._cache.clear(self._model)

    def get_stats(self) -> StorageMetrics:
        metrics, self._metrics = self._metrics, StorageMetrics()
        return metrics

    def close(self) -> None:
        self._cache.close()


def _leading(found: list[bool]) -> int:
    return [*found, False].index(False)


def _usable_lengths(transfer: PoolTransfer, found: list[bool]) -> Sequence[int]:
    """The lengths of prefix, in pages, for which a pool has all that it needs."""
    if transfer.hit_policy == PoolHitPolicy.TRAILING_PAGES:
        window, ends = len(transfer.keys or ()) or 1, range(1, len(found) + 1)
        return [end for end in ends if all(found[max(0, end - window) : end])]
    step = max(1, transfer.block_pages) if transfer.hit_policy == PoolHitPolicy.BLOCK_GROUPS else 1
    return range(step, _leading(found[step - 1 :: step]) * step + 1, step)


def _gpu() -> str | None:
    """The PCI address of this rank's GPU."""
    if not torch.cuda.is_initialized():
        return None
    it = torch.cuda.get_device_properties(torch.cuda.current_device())
    return f"{it.pci_domain_id:04x}:{it.pci_bus_id:02x}:{it.pci_device_id:02x}.0"
