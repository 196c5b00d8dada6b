"""Rows for the DeepSeek builders, in V4-Flash's sizes: decodes, then prefills, all of 4,096 keys."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pagefold._tools.bench.indices.row import VLLM_WINDOW, Builder, Case, Row, integers, shuffled_table, slots_of
from pagefold.compat import deepseek_v4

_WINDOW, _PAGE, _RATIO, _TOPK, _IMAGE = 128, 64, 4, 512, 384
_KEYS = 4096
_STEPS = {"8x4k": [1] * 8, "256x4k": [1] * 256, "prefill-64": [64], "prefill-8k": [2048] * 4}
_STEPS["mixed-8k"] = _STEPS["256x4k"] + _STEPS["prefill-8k"]


class _Step:
    def __init__(self, query_lens: list[int], device: torch.device) -> None:
        counts, self.requests, self.tokens = torch.tensor(query_lens), len(query_lens), sum(query_lens)
        self.device, self.decodes = device, query_lens.count(1)
        self.host_offsets = torch.nn.functional.pad(counts.cumsum(0), (1, 0)).int()
        self.host_lens = torch.full_like(counts, _KEYS).int()
        self.offsets, self.seq_lens = self.host_offsets.to(device), self.host_lens.to(device)
        self.owners = integers(torch.repeat_interleave(counts), device)
        self.table = shuffled_table(self.requests, _KEYS // _PAGE, device)
        self.entry_table = shuffled_table(self.requests, _KEYS // _RATIO // _PAGE, device)
        self.valid = torch.ones(self.tokens, dtype=torch.bool, device=device)
        self.no_replay = torch.zeros_like(self.seq_lens)
        self.own_slots = slots_of(self.table, _PAGE, self.owners, self.positions()[:, None])[:, 0].long()
        fractions = torch.rand(self.tokens, _TOPK, generator=torch.Generator().manual_seed(0)).to(device)
        self.picks = (fractions * (self.positions()[:, None] // _RATIO)).int()

    def count(self, end: int) -> Tensor:
        return torch.arange(end, dtype=torch.int32, device=self.device)

    def positions(self) -> Tensor:
        return self.count(self.tokens) + (self.seq_lens - self.offsets[1:])[self.owners]

    def windows(self) -> list[Tensor]:
        lens = (ends := self.positions() + 1).clamp(max=_WINDOW) * self.valid
        keys = torch.where(self.count(_WINDOW) < lens[:, None], (ends - lens)[:, None] + self.count(_WINDOW), -1)
        return [slots_of(self.table, _PAGE, self.owners, keys), lens]

    def entries(self) -> list[Tensor]:
        lens = (self.picks >= 0).sum(1, dtype=torch.int32) * self.valid
        return [slots_of(self.entry_table, _PAGE, self.owners, self.picks), lens]


def _drop_in(bind: Callable[[Any], Builder], plain: Builder) -> Case:
    return Case(bind(deepseek_v4), plain, bind)


def _window(step: _Step) -> Case:
    def bind(module: Any) -> Builder:
        rows, lens = out = [torch.zeros_like(part) for part in step.windows()]
        arguments = (rows, _WINDOW, lens, _WINDOW, _WINDOW, lens, lens, step.offsets, step.seq_lens, step.owners)
        more = (step.valid, step.table, step.table.stride(0), _PAGE, step.no_replay, 0, False, 1024)

        def run() -> list[Tensor]:
            module._compute_swa_indices_and_lens_kernel[(step.tokens,)](*arguments, *more)
            return out

        return run

    return _drop_in(bind, step.windows)


def _images(step: _Step) -> Case:
    starts = integers([[_KEYS - 2000, _KEYS - 1000]] * step.requests, step.device)
    ends, span_offsets = starts + _IMAGE - 1, 2 * step.count(step.requests + 1)

    def plain() -> list[Tensor]:
        positions = step.positions()[:, None]
        left, right = positions - starts[step.owners], ends[step.owners] - positions
        return [(side * ((left >= 0) & (right >= 0))).amax(1) for side in (left, right)]

    def bind(module: Any) -> Builder:
        out = [torch.zeros_like(step.owners) for _ in range(2)]
        arguments = (*out, span_offsets, starts.view(-1), ends.view(-1), step.offsets, step.seq_lens, step.owners)

        def run() -> list[Tensor]:
            module._compute_image_visibility_kernel[(step.tokens,)](*arguments, _IMAGE, 0)
            return out

        return run

    return _drop_in(bind, plain)


def _topk(step: _Step) -> Case:
    arguments = (step.picks, step.owners, step.entry_table, _PAGE, step.valid)
    return _drop_in(
        lambda module: functools.partial(module.compute_global_topk_indices_and_lens, *arguments), step.entries
    )


def _entry_slots(step: _Step) -> Case:
    arguments = (step.tokens, step.own_slots, step.offsets, step.seq_lens, step.entry_table, _PAGE, _RATIO)

    def plain() -> list[Tensor]:
        positions = step.positions()
        entries = torch.where((positions % _RATIO == _RATIO - 1) & (step.own_slots >= 0), positions // _RATIO, -1)
        return [slots_of(step.entry_table, _PAGE, step.owners, entries[:, None])[:, 0].long()]

    return _drop_in(lambda module: lambda: [module.get_compressed_slot_mapping(*arguments)], plain)


def _combine(step: _Step) -> Case:
    gather_lens, entries = step.offsets.diff() + _WINDOW - 1, _KEYS // _RATIO
    size = entries + int(gather_lens.max())
    arguments = (step.picks, step.offsets, step.seq_lens, gather_lens, _WINDOW, _RATIO, _TOPK, size, entries)

    def plain() -> list[Tensor]:
        """Every token of these rows has a whole window and all its picks, which spares torch some work."""
        first = step.positions() + 1 - _WINDOW - (step.seq_lens - gather_lens)[step.owners] + entries
        rows = torch.cat((step.picks, first[:, None] + step.count(_WINDOW)), 1) + size * step.owners[:, None]
        return [rows, torch.full_like(first, _TOPK + _WINDOW)]

    def bind(module: Any) -> Builder:
        out = tuple(torch.zeros_like(part) for part in plain())
        return functools.partial(module.combine_topk_swa_indices, *arguments, out)

    return _drop_in(bind, plain)


def _mixed(step: _Step) -> Case:
    lists = (step.windows()[0][: step.decodes], step.picks[: step.decodes], None, step.picks[step.decodes :])
    tables = (step.offsets, step.seq_lens, step.owners, step.table, _PAGE, step.entry_table, _PAGE)

    def plain() -> list[Tensor]:
        entries, lens = step.entries()
        return [torch.cat((step.windows()[0], entries), 1), lens + _WINDOW]

    def bind(module: Any) -> Builder:
        options = {"replay_start": step.no_replay} if "v41" in module.__name__ else {}
        function = module.build_flashinfer_mixed_sparse_indices
        return functools.partial(function, *lists, *tables, _WINDOW, _RATIO, _TOPK, True, step.valid, **options)

    return _drop_in(bind, plain)


def _metadata(step: _Step) -> Case:
    builder = deepseek_v4.SparseSWAMetadataBuilder(_WINDOW, _PAGE, _KEYS, step.tokens)
    batch = (step.offsets, step.seq_lens, step.table, step.own_slots)
    phases = ["decode", "prefill"][: 1 + (step.decodes < step.requests)]

    def ours() -> list[Tensor]:
        result = builder.build(*batch, query_start_loc_cpu=step.host_offsets, seq_lens_cpu=step.host_lens)
        return [getattr(result, f"{phase}_swa_{part}") for phase in phases for part in ("indices", "lens")]

    def plain() -> list[Tensor]:
        rows, lens = step.windows()
        return [
            part[tokens]
            for tokens in (slice(step.decodes), slice(step.decodes, None))[: len(phases)]
            for part in (rows[:, None], lens)
        ]

    return Case(ours, plain)


def _rows(kind: str, make: Callable[[_Step], Case], modules: dict[str, str], *steps: str) -> list[Row]:
    def case(step: str, device: torch.device) -> Case:
        return make(_Step(_STEPS[step], device))

    return [Row(f"deepseek-{kind}-{step}", functools.partial(case, step), modules) for step in steps]


_WINDOWS, _COMPRESSOR = {"common": VLLM_WINDOW}, {"common": "vllm.v1.attention.backends.mla.compressor_utils"}
_MODELS = {version: f"vllm.models.deepseek_{version}.common.ops.cache_utils" for version in ("v4", "v41")}

ROWS = [
    *_rows("window", _window, _WINDOWS, "8x4k", "256x4k", "prefill-8k"),
    *_rows("images", _images, _WINDOWS, "prefill-64", "prefill-8k"),
    *_rows("topk", _topk, _MODELS, "8x4k", "256x4k", "prefill-8k"),
    *_rows("entry-slots", _entry_slots, _COMPRESSOR, "256x4k", "prefill-8k"),
    *_rows("combine", _combine, _MODELS, "prefill-64", "prefill-8k"),
    *_rows("flashinfer", _mixed, _MODELS, "8x4k", "256x4k", "mixed-8k"),
    *_rows("metadata", _metadata, {}, "256x4k", "mixed-8k"),
]
