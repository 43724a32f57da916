"""Where the pages of one of SGLang's host pools lie in memory."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from sglang.srt.mem_cache.hicache_storage import l3_page_span

from farkv._engines import Cache, Kind, Outcome, Parts, Task

# In these, with `layer_first`, each part of a page directly follows that part of the page before.
_REGULAR_POOLS = ("MHATokenToKVPoolHost", "MLATokenToKVPoolHost")
_TRAITS = (
    "layout",
    "dtype",
    "temporal_dtype",
    "page_size",
    "start_layer",
    "layer_num",
    "head_num",
    "head_dim",
    "v_head_dim",
)


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """It raises for a tensor that is not contiguous, since a copy would be filled in vain."""
    return memoryview(tensor.view(-1).view(torch.uint8).numpy())


class Pool:
    def __init__(self, cache: Cache, host: Any, model: str, traits: Sequence[object]) -> None:
        self._cache, self._host, self._span = cache, host, l3_page_span(host)
        self._first: tuple[np.ndarray, np.ndarray] | None
        try:
            self._first = self._ask(torch.arange(self._span))
        except (NotImplementedError, ValueError):
            # SGLang gives no addresses for some pools and layouts. Their pages are copied.
            self._first = None
        own = [type(host).__name__, *(str(getattr(host, it, None)) for it in _TRAITS)]
        self._is_regular = own[0] in _REGULAR_POOLS and host.layout == "layer_first"
        self.prefix = cache.prefix(model, *traits, *own, self._first and self._first[1].tolist())
        if self._first is not None:
            tensors = getattr(host, "get_hybrid_pool_buffer", lambda: [host.kv_buffer])()
            # A view of a buffer need not be contiguous, and several may share their storage.
            storages = [it.untyped_storage() for it in tensors if it is not None and it.numel()]
            extents = sorted({(it.data_ptr(), it.nbytes()) for it in storages})
            self._memory = [cache.register(*it) for it in extents]
            self._starts, sizes = np.array(extents, np.int64).T
            self._ends, self._offsets = self._starts + sizes, np.cumsum(sizes) - sizes

    def _ask(self, indices: torch.Tensor) -> tuple[np.ndarray, np.ndarray]:
        addresses, sizes = self._host.get_page_buffer_meta(indices)
        return np.array(addresses, np.int64).ravel(), np.array(sizes, np.int64).ravel()

    def _parts(self, indices: torch.Tensor, first: tuple[np.ndarray, np.ndarray]) -> Parts:
        if self._is_regular:
            # SGLang's own loop over every layer of every page holds the GIL for milliseconds.
            rows = indices[:: self._span].numpy()[:, None]
            addresses = (first[0] + rows * (first[1] // self._span)).ravel()
            sizes = np.tile(first[1], len(rows))
        else:
            addresses, sizes = self._ask(indices)
        owner = np.searchsorted(self._starts, addresses, "right") - 1
        if (owner < 0).any() or (addresses + sizes > self._ends[owner]).any():
            raise ValueError("a page lies outside its pool's buffers")
        offsets = addresses + (self._offsets - self._starts)[owner]
        return Parts(self._memory, offsets, sizes, int(first[1].sum()))

    def transfer(self, kind: Kind, keys: Sequence[str], indices: torch.Tensor) -> Outcome:
        if len(indices) != len(keys) * self._span:
            raise ValueError(f"{len(keys)} pages of {self._span} have {len(indices)} indices")
        names, host = [self.prefix + it for it in keys], self._host
        if self._first is not None:
            return self._cache.run(Task(kind, names, self._parts(indices, self._first)))
        rows = indices[:: self._span].tolist()
        if kind == "store":
            pages = [host.get_data_page(it, flat=True).contiguous() for it in rows]
        else:
            pages = [host.get_dummy_flat_data_page() for _ in rows]
        outcome = self._cache.run(Task(kind, names, [bytes_of(it) for it in pages]))
        for row, page, is_loaded in zip(rows, pages, outcome.successes, strict=True):
            if kind == "load" and is_loaded:
                host.set_from_flat_data_page(row, page)
        return outcome
