"""Stands for SGLang's model runner, around the backend and SGLang's own base class. It needs no more of SGLang.

`make test-sglang` puts the two files in build/sglang/, which can be taken to a machine that lacks SGLang.
"""

import contextlib
import importlib.util
import math
import re
import sys
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
from support import ROOT, gpu
from torch.utils._python_dispatch import TorchDispatchMode

import pagefold as pf
from pagefold.engines.sglang._trees import Trees

BASE, MODES = "sglang.srt.layers.attention.base_attn_backend", "sglang.srt.model_executor.forward_mode"
PATHS = {module: ROOT / f"build/{module.replace('.', '/')}.py" for module in (MODES, BASE)}
needs_interface = pytest.mark.skipif(not all(path.exists() for path in PATHS.values()), reason="run `make test-sglang`")

ROWS, POSITIONS, SLOTS = 9, 600, 2048


@contextlib.contextmanager
def alone():
    """The backends' classes and `ForwardMode`, imported anew with mocks for the rest of SGLang."""
    ours = [f"pagefold.engines.sglang.{name}" for name in ("_backend", "_drafter")]
    paths = PATHS | {name: importlib.util.find_spec(name).origin for name in ours}
    with pytest.MonkeyPatch.context() as patch:
        for name in re.findall(r"from (sglang[\w.]*)", PATHS[BASE].read_text()):
            patch.setitem(sys.modules, name, MagicMock(debug_kernel_api=lambda call: call, is_npu=lambda: False))
        names = {}
        for name, path in paths.items():
            spec = importlib.util.spec_from_file_location(name, path)
            patch.setitem(sys.modules, name, module := importlib.util.module_from_spec(spec))
            spec.loader.exec_module(module)
            names |= vars(module)
        yield SimpleNamespace(**names)


class Layer:
    """A `RadixAttention` for that case."""

    layer_id, attn_type, out_dtype = 0, SimpleNamespace(value="decoder"), None
    is_cross_attention = window_anchor_at_start = False
    logit_capping_method, pos_encoding_mode, xai_temperature_len = "tanh", "NONE", -1

    def __init__(self, case):
        self.tp_q_head_num, self.tp_k_head_num = case.q.shape[1], case.cache._pool.k.shape[-2]
        self.qk_head_dim, self.v_head_dim = case.cache._pool.widths()
        self.scaling, self.logit_cap = case.options.get("scale", self.qk_head_dim**-0.5), case.options.get("softcap", 0)
        self.sliding_window_size, self.use_irope = (case.mask.window or 0) - 1, case.mask.chunk is not None
        self.k_scale, self.v_scale = case.cache.k_scale, case.cache.v_scale


class Runner:
    """Of one layer like the ragged `case`'s. With `window_pool` that layer's slots are not those of the requests."""

    def __init__(self, sglang, case, page_size=1, window_pool=False, **options):
        self.sglang, self.layer, self.device = sglang, Layer(case), case.q.device
        self.page_size, self.attention_chunk_size, self.runner_ids = page_size, case.mask.chunk, None
        self.use_mla_backend = case.cache._pool.latent
        shapes = [(SLOTS, self.layer.tp_k_head_num, dim) for dim in case.cache._pool.widths()]
        self.k, self.v = (torch.zeros(shape, device=self.device).to(case.cache.k.dtype) for shape in shapes)
        self.generator = torch.Generator().manual_seed(0)
        self.mapping = self._shuffled_slots() if window_pool else torch.arange(SLOTS, device=self.device)
        stored = SimpleNamespace(key=lambda: self.k, value=lambda: self.v, owner=not window_pool)
        router = SimpleNamespace(layer_ids=lambda: (0,), layer=lambda _: stored, read=lambda _: stored)
        self.token_to_kv_pool = SimpleNamespace(layer_router=router, full_to_swa_index_mapping=self.mapping)
        self.slots = torch.zeros(ROWS, POSITIONS, dtype=torch.int32, device=self.device)
        self.req_to_token_pool = SimpleNamespace(req_to_token=self.slots)
        self.trees = Trees(ROWS, int(case.batch.query_offsets[1]), self.device) if case.batch.tree is not None else None
        self.backend = sglang.PagefoldBackend(self, trees=self.trees, **options)

    def _shuffled_slots(self):
        """Whole pages, with page 0 first, since it is the padding's."""
        pages = torch.cat(
            [torch.tensor([0]), 1 + torch.randperm(SLOTS // self.page_size - 1, generator=self.generator)]
        )
        return (pages[:, None] * self.page_size + torch.arange(self.page_size)).flatten().to(self.device)

    def step(self, case, mode):
        """Caches all of the case but its new tokens, amid NaN. Returns the `ForwardBatch`, and `(q, k, v)`."""
        lens, new = case.batch.seq_lens.long(), case.batch.query_offsets.diff()
        rows = 1 + torch.randperm(ROWS - 1, generator=self.generator)[: len(lens)].to(self.device)
        free, own, is_new = self._shuffled_slots()[self.page_size :], [], []
        self.slots[1:] = 2**30
        for row, length, count in zip(rows.tolist(), lens.tolist(), new.tolist(), strict=True):
            own.append(free[:length])
            self.slots[row, :length], free = own[-1], free[-(-length // self.page_size) * self.page_size :]
            is_new += [False] * (length - count) + [True] * count
        own, is_new = torch.cat(own), torch.tensor(is_new, device=self.device)
        for pool, side in ((self.k, case.cache.k), (self.v, case.cache.v)):
            values = torch.full(pool.shape, math.nan, device=self.device)
            values[self.mapping[own[~is_new]]] = side.float().view(-1, *pool.shape[1:])[: len(own)][~is_new]
            pool.copy_(values)
        k, v = pf.read(case.cache, is_new.nonzero()[:, 0], dtype=case.q.dtype)
        shown = lens - new if mode == "TARGET_VERIFY" else lens
        batch = SimpleNamespace(
            forward_mode=self.sglang.ForwardMode[mode],
            req_pool_indices=rows,
            seq_lens=shown,
            seq_lens_cpu=shown.cpu(),
            out_cache_loc=own[is_new],
            spec_info=drafts_of(case) if mode == "TARGET_VERIFY" else None,
            **dict.fromkeys(("bidir_blocks", "mha_return_lse", "mm_inputs", "_attn_output")),
            **dict.fromkeys(("attn_attend_prefix_cache", "mha_one_shot")),
        )
        if mode not in ("DECODE", "TARGET_VERIFY"):
            batch.extend_seq_lens, batch.extend_seq_lens_cpu = new, new.tolist()
            batch.extend_prefix_lens_cpu = (lens - new).tolist()
        return batch, (case.q.flatten(1), k, k[..., : self.v.shape[2]] if v is None else v)

    def attend(self, batch, tokens, **keywords):
        return self.backend.forward(*tokens, self.layer, batch, **keywords)

    def run(self, case, mode="EXTEND", **fields):
        batch, tokens = self.step(case, mode)
        vars(batch).update(fields)
        self.backend.init_forward_metadata(batch)
        return self.attend(batch, tokens, sinks=case.options.get("sink_logits"))


def tree_mask(case, has_cached_columns):
    drafts, parts = int(case.batch.query_offsets[1]), []
    for words, length in zip(case.batch.tree.view(-1, drafts), case.batch.seq_lens.tolist(), strict=True):
        own = (words[:, None] >> torch.arange(drafts, device=words.device)) & 1
        parts.append(torch.nn.functional.pad(own, ((length - drafts) * has_cached_columns, 0), value=1).flatten())
    return torch.cat(parts).bool()


def drafts_of(case):
    mask = None if case.batch.tree is None else tree_mask(case, case.q.is_cuda)
    drafts = int(case.batch.query_offsets[1])
    return SimpleNamespace(draft_token_num=drafts, custom_mask=mask, tree_topk=1 if mask is None else -1)


class _NoValuesOnTheHost(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert operator not in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default)
        return operator(*args, **(kwargs or {}))


class Graph:
    """Makes the calls of SGLang's runner of decode graphs, on buffers for `requests` that start as padding.

    On a GPU it is a CUDA graph. On the CPU a replay repeats the captured calls with the captured batch, of which only
    the buffers have changed, and lets them read no tensor's value.
    """

    def __init__(self, runner, case, mode, requests):
        self.runner, (batch, tokens), backend = runner, runner.step(case, mode), runner.backend
        rows = requests * len(case.q) // len(batch.seq_lens)
        backend.init_cuda_graph_state(requests, rows)
        self.tokens = [each.new_zeros(rows, *each.shape[1:]) for each in tokens]
        batch.seq_lens = batch.seq_lens.new_full((requests,), backend.get_cuda_graph_seq_len_fill_value())
        batch.seq_lens_cpu, batch.req_pool_indices = batch.seq_lens.cpu().clone(), torch.zeros_like(batch.seq_lens)
        batch.out_cache_loc, self.batch = batch.seq_lens.new_zeros(rows), batch
        batch.extend_seq_lens = torch.full_like(batch.seq_lens, rows // requests)
        if batch.spec_info and batch.spec_info.custom_mask is not None:
            batch.spec_info.custom_mask = torch.ones(rows * 65, dtype=torch.bool, device=runner.device)
        backend.init_forward_metadata_out_graph(batch, in_capture=True)
        self.graph, self.result = gpu.captured(self._recorded) if case.q.is_cuda else (None, self._recorded())

    def _recorded(self):
        self.runner.backend.init_forward_metadata_in_graph(self.batch)
        return [self.runner.attend(self.batch, self.tokens)]

    def load(self, case):
        live, tokens = self.runner.step(case, self.batch.forward_mode.name)
        for name in ("seq_lens", "req_pool_indices", "out_cache_loc"):
            padding = self.runner.backend.get_cuda_graph_seq_len_fill_value() if name == "seq_lens" else 0
            getattr(self.batch, name).fill_(padding)[: len(getattr(live, name))] = getattr(live, name)
        for buffer, each in zip(self.tokens, tokens, strict=True):
            buffer[: len(each)] = each
        view = SimpleNamespace(**vars(self.batch) | {"spec_info": live.spec_info})
        self.runner.backend.init_forward_metadata_out_graph(view)

    def replay(self):
        if self.graph:
            return gpu.replayed(self.graph, self.result)[0]
        with _NoValuesOnTheHost():
            return self._recorded()[0]


def check(case, out):
    """`out` is as the backend returns it, and may have more rows. Latents have no scale there."""
    out = out[: len(case.q)].unflatten(1, (case.q.shape[1], -1))
    case.check((out, case.exact()[1].float()))


def unscaled(case):
    return replace(case, cache=pf.Cache.latent(case.cache.k[:, 0], case.cache._pool.widths()[1]))
