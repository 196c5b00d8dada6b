"""Continuous batching (`generate_batch`), whose pages transformers allocates and pagefold reads where they lie."""

from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

import pagefold as pf
from pagefold.engines.transformers._layers import Paged, Site
from pagefold.engines.transformers._masks import LayerMask
from pagefold.engines.transformers._step import PagedStep, View, once
from pagefold.engines.transformers._terms import Choice

_FULL, _SLIDING = "full_attention", "sliding_attention"


class _Group(NamedTuple):
    """Layers whose keys have the same numbers of rows."""

    number: int
    page_size: int
    ring: int | None  # a sliding layer's keys lie in a ring of this many rows


class ContinuousStep(PagedStep):
    """One row of tokens, already packed. It takes transformers' description of the step out of `kwargs`.

    Full layers are read as pages. A ring has no order by pages, so it is read as pages of one token. Several new
    tokens would overwrite keys in it that the first of them sees: such a step gathers the rings before writing.
    """

    def __init__(self, columns: int, cache: Any, kwargs: dict[str, Any]) -> None:
        super().__init__((1, columns))
        longest = "max_length" if "max_length_q" in kwargs else "max_seqlen"
        self._max_query_len, self._max_seq_lens = kwargs.pop(f"{longest}_q"), kwargs.pop(f"{longest}_k")
        self._query_offsets, self._key_offsets = kwargs.pop("cu_seq_lens_q"), kwargs.pop("cu_seq_lens_k")
        self._pages, self._reads, self._writes = cache, kwargs.pop("read_index"), kwargs.pop("write_index")
        for name in ("logits_indices", "logits_processor_args"):  # for sampling
            kwargs.pop(name, None)
        kwargs["attention_mask"] = None  # a multimodal wrapper's would take the requests for packed sequences

    def takes(self, layer: Paged, k: Tensor, v: Tensor) -> bool:
        return (k.shape[0], k.shape[2]) == self.shape

    def leave(self, layer: Paged | None, reason: str) -> NoReturn:
        raise ValueError(f"{reason}, which generate_batch's pages cannot serve: use generate")

    def readable(self) -> NoReturn:
        self.leave(None, "a layer computes with its cached keys outside the attention function")

    def terms(self, first_column: int, bias: Any, choice: Choice | None) -> NoReturn:
        self.leave(None, "a layer chooses its keys or has a bias")

    def store(self, layer: Paged | None, site: Site, k: Tensor, v: Tensor | int) -> pf.Cache:
        assert layer is not None
        (group, pools), layer.new = self._locate(layer.index), None
        news = [k] if isinstance(v, int) else [k, v]
        if (held := [pool.shape[1:] for pool in pools]) != [new.shape[1:] for new in news]:
            raise ValueError(
                f"generate_batch caches rows of {[list(shape) for shape in held]}, which are not this model's keys and "
                "values: use generate, or a later transformers"
            )
        gathered = []
        for pool, new in zip(pools, news, strict=True):
            if self._gathers(group):
                gathered.append(pool[self._rows(group)].index_copy_(0, self._new_keys(group), new.to(pool.dtype)))
            pool.index_copy_(0, self._writes[group.number], new.to(pool.dtype))  # not `append`: K and V may overlap
        if gathered:
            return pf.Cache(*gathered)
        size = group.page_size
        pages = [pool[: len(pools[-1]) // size * size].unflatten(0, (-1, size)) for pool in pools]
        return pf.Cache.latent(pages[0].squeeze(2), v) if isinstance(v, int) else pf.Cache(*pages)

    def view(self, layer: Paged | None, site: Site, mask: LayerMask, device: torch.device) -> View:
        if layer is None:
            self.leave(None, "a layer attends to other keys than it caches")
        return self._view(self._locate(layer.index)[0], mask)

    @once
    def _locate(self, layer: int) -> tuple[_Group, list[Tensor]]:
        """A layer's group, and its K and V or its latents, as `[rows, kv_heads, dim]`."""
        cache = self._pages
        if hasattr(cache, "layer_to_allocator"):
            allocator = cache.layer_to_allocator[layer]
            number, size, ring = allocator.index, allocator.tokens_per_page, getattr(allocator, "sliding_window", None)
            if hasattr(allocator, "_latent_token_views"):
                latents, _ = allocator._latent_token_views[layer]  # each row goes on with the rotated key
                pools = [latents.as_strided((len(latents), allocator.row_numel), latents.stride())[:, None]]
            else:
                pools = list(allocator._kv_token_views[layer])
        else:  # the first versions
            number, place = cache.layer_index_to_group_indices[layer]
            size, ring = cache.block_size, getattr(cache.group_cache_managers[number], "sliding_window", None)
            pools = [cache.key_cache[place], cache.value_cache[place]]
        return _Group(number, 1 if ring else size, ring), pools

    def _gathers(self, group: _Group) -> bool:
        return bool(group.ring) and self._max_query_len > 1

    @once
    def _new_keys(self, group: _Group) -> Tensor:
        """Where the new tokens stand among the keys of all requests."""
        batch = pf.Batch(self._query_offsets, _of(self._key_offsets, group).diff())
        return pf.indices.slots(batch, None, tokens=self.shape[1])

    @once
    def _rows(self, group: _Group) -> Tensor:
        """Of the keys of all requests. transformers lists none if all are new, and no new ones of a ring."""
        reads, writes = self._reads[group.number], self._writes[group.number]
        if not len(reads):
            return writes
        return reads.index_copy(0, self._new_keys(group), writes) if group.ring else reads

    @once
    def _view(self, group: _Group, mask: LayerMask) -> View:
        mask.describe()
        if not (mask.plain and mask.causal) or (group.ring and not (mask.window and mask.window <= group.ring)):
            raise ValueError("a layer sees keys that generate_batch does not keep for it: use generate")
        offsets, longest, table = _of(self._key_offsets, group), _of(self._max_seq_lens, group), None
        if not self._gathers(group):
            rows = self._rows(group)
            starts = offsets[:-1, None] + torch.arange(0, longest, group.page_size, device=rows.device)
            table = (rows[starts.clamp_(max=len(rows) - 1)] // group.page_size).int()
        batch = pf.Batch(self._query_offsets, offsets.diff(), table)
        return View(batch, pf.Mask(window=mask.window), self._max_query_len, longest)


def _of(lengths: Any, group: _Group) -> Any:
    return lengths[_SLIDING if group.ring else _FULL] if isinstance(lengths, dict) else lengths


def check_options(config: Any) -> None:
    """Of a resolved `ContinuousBatchingConfig`. These pad a step's indices, and replay it without planning."""
    asked = {"use_cuda_graph": any(config.cuda_graph_booleans), "varlen_compile_config": config.varlen_compile_config}
    if names := [name for name, value in asked.items() if value]:
        raise ValueError(
            f"continuous_batching_config comes to {names[0]}, but pagefold plans each step on the host: "
            "leave out that option, default_compile_level and the padding intervals"
        )
