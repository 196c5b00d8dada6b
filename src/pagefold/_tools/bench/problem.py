"""A row's tensors: random normal data on shuffled pages, made on the device."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

import pagefold as pf
from pagefold._tools.bench import caches, machine
from pagefold._tools.bench.workload import Group, Work, Workload

COLD_BYTES = 400_000_000  # several times any last-level cache: data is gone from it once this much else is read
_MOST_LAYERS = 64
_RANDOM_PERIOD = 2_097_143  # a prime, so that no two pages are alike

_Copy = TypeVar("_Copy")


class Layer(NamedTuple):
    q: Tensor
    cache: pf.Cache


class Placed(NamedTuple):
    """Where a group lies in the batch."""

    group: Group
    requests: slice
    tokens: slice


def layer_count(work: Work, layer_bytes: int, device: torch.device) -> int:
    """How many layers of data the device's timing method needs. Raises if they do not fit."""
    layers = min(max(2, math.ceil(COLD_BYTES / work.bytes)), _MOST_LAYERS) if device.type == "cuda" else 1
    machine.require_memory(layers * layer_bytes + 2 * COLD_BYTES, device)
    return layers


class Problem:
    """One batch, and as many layers of data for it as the device's timing method needs."""

    def __init__(self, workload: Workload, dtype: torch.dtype, device: torch.device) -> None:
        self.workload, self.dtype, self.device = workload, dtype, device
        cache_bytes = workload.pages * (workload.page_size or 1) * workload.bytes_per_key(dtype)
        layer_bytes = cache_bytes + workload.query_and_out_bytes(dtype)
        machine.require_memory(layer_bytes, device)  # first, since counting the work takes memory for each token
        self.work = workload.work(dtype)
        layers = layer_count(self.work, layer_bytes, device)

        self.query_lens = [group.query_len for group in workload.groups for _ in range(group.requests)]
        self.seq_lens = [group.seq_len for group in workload.groups for _ in range(group.requests)]
        self.mask = pf.Mask(window=workload.window)
        self.batch = pf.Batch(
            self.offsets(self.query_lens),
            self.indices(self.seq_lens),
            None if workload.page_size is None else self._page_table(workload.page_size),
            spans=self.indices([workload.spans] * len(self.seq_lens)) if workload.spans else None,
        )
        self.scoring: dict[str, Any] = {"scale": workload.heads.scale}
        if workload.alibi:
            heads = workload.heads.query
            self.scoring["alibi_slopes"] = 2 ** (-8 / heads * torch.arange(1, heads + 1, device=device))
        self._hints: dict[str, Any] = {"max_query_len": workload.max_query_len, "max_seq_len": workload.max_seq_len}
        self._generator = torch.Generator(device).manual_seed(0)
        self.layers = [self._layer() for _ in range(layers)]
        self._copies: dict[Callable[[Problem], Any], Any] = {}

    def plan(self, **options: Any) -> pf.Plan:
        q, cache = self.layers[0]
        return pf.plan(
            q, cache, self.batch, self.mask, **self._hints, fp8_arithmetic=self.workload.fp8_arithmetic, **options
        )

    def attend(
        self, plan: pf.Plan, blocks: pf.Blocks | None = None, bias: pf.Bias | None = None
    ) -> Callable[[int], Tensor]:
        """pagefold's call for a layer."""
        out, scale, slopes = self.new_out(), self.scoring["scale"], self.scoring.get("alibi_slopes")
        return lambda layer: pf.attention(
            *self.layers[layer], plan, scale=scale, alibi_slopes=slopes, blocks=blocks, bias=bias, out=out
        )

    def indices(self, values: Any) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def offsets(self, lengths: list[int]) -> Tensor:
        return self.indices([0, *itertools.accumulate(lengths)])

    def new_out(self) -> Tensor:
        """Filled with NaN, so that an unwritten element fails the check."""
        shape = (self.workload.tokens, self.workload.heads.query, self.workload.heads.value_dim)
        return torch.full(shape, math.nan, dtype=self.dtype, device=self.device)

    def placed_groups(self) -> Iterator[Placed]:
        request = token = 0
        for group in self.workload.groups:
            tokens = group.requests * group.query_len
            yield Placed(group, slice(request, request + group.requests), slice(token, token + tokens))
            request, token = request + group.requests, token + tokens

    def slots(self, placed: Placed, first: int) -> Tensor:
        """`[requests, keys]`: where a group's keys from `first` on lie in the cache."""
        keys = torch.arange(first, placed.group.seq_len, device=self.device)
        table, size = self.batch.page_table, self.workload.page_size
        if table is None or size is None:
            return self.offsets(self.seq_lens)[placed.requests, None] + keys
        return table[placed.requests][:, keys // size].long() * size + keys % size

    def gather(self, layer: Layer, slots: Tensor) -> tuple[Tensor, Tensor]:
        """Copies of K and V, `[*slots.shape, kv_heads, dim]`, for a peer with a layout of its own."""
        machine.require_memory(3 * slots.numel() * self.workload.bytes_per_key(self.dtype), self.device)
        size = self.workload.page_size
        places = (slots,) if size is None else (slots // size, slots % size)
        return layer.cache.k[places].contiguous(), layer.cache.v[places].contiguous()

    def vllm_layers(self) -> list[Layer]:
        """With codes and scales in vLLM's pages, which takes a copy unless the row has them there."""
        if self.workload.vllm_pages:
            return self.layers
        machine.require_memory(sum(cache.nbytes for _, cache in self.layers), self.device)
        return [Layer(q, caches.in_vllm_pages(self.workload, cache)) for q, cache in self.layers]

    def once(self, make: Callable[["Problem"], _Copy]) -> _Copy:
        """`make(self)`, kept so that the paths of a peer share one copy of the data."""
        if make not in self._copies:
            self._copies[make] = make(self)
        return self._copies[make]

    def _page_table(self, page_size: int) -> Tensor:
        pages, together = self.workload.pages, min(self.workload.consecutive_pages, self.workload.pages)
        ranges = torch.randperm(-(-pages // together), generator=torch.Generator().manual_seed(0), dtype=torch.int32)
        order = ranges[:, None] * together + torch.arange(together, dtype=torch.int32)
        order = order[order < pages]
        table = torch.zeros((len(self.seq_lens), -(-self.workload.max_seq_len // page_size)), dtype=torch.int32)
        used = shared = 0
        for branches, keys in self.workload.levels:
            each = keys // page_size
            level = order[used : used + branches * each].view(branches, each)
            table[:, shared : shared + each] = level[torch.arange(len(table)) % branches]
            used, shared = used + branches * each, shared + each
        for group, requests, _ in self.placed_groups():
            own = -(-group.seq_len // page_size) - shared
            table[requests, shared : shared + own] = order[used : used + group.requests * own].view(-1, own)
            used += group.requests * own
        return table.to(self.device)

    def _layer(self) -> Layer:
        workload, heads = self.workload, self.workload.heads
        if workload.is_uniform:
            dtype = workload.codings(self.dtype)[0].dtype
            cache = caches.uniform(workload, lambda shape: self._normal(shape, dtype))
        else:
            cache = caches.quantised(workload, self._generator)
        return Layer(self._normal((workload.tokens, heads.query, heads.key_dim), self.dtype), cache)

    def _normal(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Repeats a block of random numbers: drawing gigabytes of them takes a CPU longer than the benchmark."""
        period = min(math.prod(shape), _RANDOM_PERIOD)
        block = torch.randn(period, generator=self._generator, device=self.device).to(dtype)
        return caches.repeated(block, math.prod(shape)).view(shape)
