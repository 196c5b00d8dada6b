"""Each way to ask for attention, behind one interface, so that a fault's test or a random case can meet them all."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import pytest
import torch
from support.cases import Guarded, make_case

import pagefold as pf
from pagefold.compat import flash_attn, flash_mla

_SCORING = {"softcap", "alibi_slopes"}
_BEYOND_A_WINDOW = {"chunk", "sink_tokens", "spans", "first_key", "tree", "causal"}
_MASK_FIELDS = ("window", "lookahead", "chunk", "sink_tokens")


@dataclass(frozen=True)
class Entry:
    """`attend(case, out)` writes `out` and returns the LSE in pagefold's conventions. It reads no index value itself.

    `lacks` names what it cannot express: arguments of `make_case`, limits of `Mask`, "ragged" caches, "uneven"
    query lengths, "idle" requests whose pages are garbage, "page checks", and "token scales", which stands for
    mixed formats too.
    """

    name: str
    attend: Callable
    lacks: set
    latent: bool = False  # only
    roundings: int = 2  # see `Case.check`

    def case(self, requests, device, **arguments):
        """`make_case`, less what this entry point lacks."""
        mask = arguments.pop("mask", pf.Mask())
        mask = replace(mask, **{name: getattr(pf.Mask(), name) for name in _MASK_FIELDS if name in self.lacks})
        arguments = {name: value for name, value in arguments.items() if name not in self.lacks}
        if "ragged" in self.lacks:
            arguments["page_size"] = arguments.get("page_size") or 16
        if "uneven" in self.lacks:
            requests = [(min(requests[0][0], 20), length) for _, length in requests]
        if "idle" in self.lacks:
            requests = [(max(new, 1), length) for new, length in requests]
        if self.latent or arguments.get("latent"):
            key_dim, value_dim = arguments.get("dims", (64, 64))
            arguments |= {"latent": True, "dims": (key_dim, min(key_dim, value_dim))}
        return make_case(requests, device, mask=mask, **arguments)

    def run(self, case):
        """`(out, lse)`, written over NaN between guards."""
        out = Guarded(case.q.new_full((*case.q.shape[:2], case.cache._pool.widths()[1]), math.nan))
        lse = self.attend(case, out.view)
        out.assert_intact()
        return out.view, lse

    def check(self, case, result=None):
        case.check(result or self.run(case), self.roundings)


def _scaled(case):
    return {"scale": case.q.shape[2] ** -0.5} | case.options


def invariant_attention(case, out):
    return pf.attention(case.q, case.cache, case.plan(invariant=True), out=out, return_lse=True, **case.options)[1]


def _listed(case):
    """The slots that each token sees, and how many."""
    k, table = case.cache.k, case.batch.page_table
    page_size, width = (None, len(k)) if table is None else (k.shape[1], k.shape[1] * table.shape[1])
    return pf.indices.window_slots(case.batch, case.mask, page_size, tokens=len(case.q), width=width)


def _from_infinite(lse):
    return lse.nan_to_num(math.nan, posinf=-math.inf)


def attention(case, out):
    return pf.attention(case.q, case.cache, case.plan(), out=out, return_lse=True, **case.options)[1]


def selected_slots(case, out):
    selection = pf.Selection(case.cache, *_listed(case))
    return pf.sparse_attention(case.q, selection, out=out, return_lse=True, **_scaled(case))[1]


def selected_plan(case, out):
    return pf.sparse_attention(case.q, (case.cache, case.plan()), out=out, return_lse=True, **_scaled(case))[1]


def merged_shards(case, out):
    options, table = dict(case.options), case.batch.page_table
    sink_logits = options.pop("sink_logits", None)
    shards = [replace(case.batch, page_table=table[:, rank::3], shard=(rank, 3)) for rank in range(3)]
    parts = [replace(case, batch=shard, options=options).run() for shard in shards]
    return pf.merge(*zip(*parts, strict=True), sink_logits=sink_logits, out=out)[1]


def listed_pages(case, out):
    table = case.batch.page_table
    pages = pf.indices.page_list(case.batch, case.cache.k.shape[1], window=case.mask.window)
    places = pages.indptr[:-1, None] + torch.arange(table.shape[1], device=table.device)
    batch = replace(case.batch, seq_lens=pages.kv_lens, page_table=pages.indices[places.clamp(max=table.numel() - 1)])
    return attention(replace(case, batch=batch), out)


def mla(form):
    """Both up-projections are the identity, which rounds nothing."""

    def attend(case, out):
        up = torch.eye(out.shape[2], dtype=out.dtype, device=out.device).expand(out.shape[1], -1, -1)
        layer = case.q, case.cache, (up, up)
        plan = pf.mla.plan(*layer, case.batch, case.mask, form=form)
        return pf.mla.attention(*layer, plan, out=out, return_lse=True, **case.options)[1]

    return attend


def flash_mla_dense(case, out):
    batch, meta, scale = case.batch, flash_mla.get_mla_metadata()[0], case.options["scale"]
    q, out = (each.unflatten(0, (len(batch.seq_lens), len(out) // len(batch.seq_lens))) for each in (case.q, out))
    step = case.cache.k, batch.page_table, batch.seq_lens, out.shape[3], meta, None, scale, case.mask.causal
    return _from_infinite(flash_mla.flash_mla_with_kvcache(q, *step, out=out)[1].mT.flatten(0, 1))


def flash_mla_decode(case, out):
    (slots, lens), meta, options = _listed(case), flash_mla.get_mla_metadata()[0], case.options
    _, lse = flash_mla.flash_mla_with_kvcache(
        *(case.q[:, None], case.cache.k, None, None, out.shape[2], meta, None, options["scale"]),
        indices=slots[:, None],
        attn_sink=options.get("sink_logits"),
        topk_length=lens,
        out=out[:, None],
    )
    return _from_infinite(lse[..., 0])


def flash_mla_prefill(case, out):
    (slots, lens), kv, options = _listed(case), case.cache.k.flatten(0, -3), case.options
    rest = options["scale"], out.shape[2], options.get("sink_logits"), lens, out
    return _from_infinite(flash_mla.flash_mla_sparse_fwd(case.q, kv, slots[:, None], *rest)[2])


def _flash_attn_options(case):
    mask, options, pool = case.mask, case.options, case.cache._pool
    scales = {"k_descale": pool.k_scale, "v_descale": pool.v_scale} if pool.k_scale is not None else {}
    return {name: scale.expand(len(case.batch.seq_lens), -1) for name, scale in scales.items()} | {
        "cu_seqlens_q": case.batch.query_offsets,
        "causal": mask.causal,
        "window_size": ((mask.window or 0) - 1, -1 if mask.lookahead is None else mask.lookahead),
        "attention_chunk": mask.chunk or 0,
        "softmax_scale": options.get("scale"),
        "softcap": options.get("softcap", 0.0),
        "alibi_slopes": options.get("alibi_slopes"),
        "return_softmax_lse": True,
    }


def flash_attn_varlen(case, out):
    seq_lens, table = case.batch.seq_lens, case.batch.page_table
    keys = {"seqused_k": seq_lens, "block_table": table}
    if table is None:
        keys = {"cu_seqlens_k": torch.nn.functional.pad(seq_lens.cumsum(0), (1, 0))}
    options = keys | _flash_attn_options(case)
    return flash_attn.flash_attn_varlen_func(case.q, case.cache.k, case.cache.v, out=out, **options)[1].T


def flash_attn_kvcache(case, out):
    options = {"cache_seqlens": case.batch.seq_lens, "page_table": case.batch.page_table} | _flash_attn_options(case)
    result, lse = flash_attn.flash_attn_with_kvcache(case.q, case.cache.k, case.cache.v, **options)
    out.copy_(result)
    return lse.T


_FLASH_ATTN = _BEYOND_A_WINDOW - {"chunk"} | {"sink_logits", "token scales"}  # its LSE would count the first
_PLAIN_MLA = _SCORING | {"sink_logits", "ragged"}
ENTRIES = {
    entry.name: entry
    for entry in (
        Entry("dense", attention, set()),
        Entry("latent", attention, set(), latent=True),
        Entry("sparse", selected_slots, _SCORING),
        Entry("sparse-plan", selected_plan, _SCORING),
        Entry("merge", merged_shards, {"alibi_slopes", "ragged"}, roundings=3),
        Entry("page_list", listed_pages, _BEYOND_A_WINDOW - {"causal"} | {"ragged", "idle"}),
        Entry("mla-absorbed", mla("absorbed"), _PLAIN_MLA, latent=True),
        # It rounds scaled FP8 keys, for which test_mla.py has a tolerance.
        Entry("mla-expanded", mla("expanded"), _PLAIN_MLA | {"kv_dtype"}, latent=True),
        Entry(
            "flash_mla-dense",
            flash_mla_dense,
            _PLAIN_MLA | _BEYOND_A_WINDOW | {"window", "lookahead", "kv_dtype", "uneven", "padding"},
            latent=True,
        ),
        Entry("flash_mla-decode", flash_mla_decode, _SCORING | {"kv_dtype", "ragged"}, latent=True),
        Entry("flash_mla-prefill", flash_mla_prefill, _SCORING | {"kv_dtype", "page checks"}, latent=True),
        Entry("flash_attn-varlen", flash_attn_varlen, _FLASH_ATTN),
        Entry("flash_attn-kvcache", flash_attn_kvcache, _FLASH_ATTN | {"ragged"}),
        Entry("invariant", invariant_attention, set()),
    )
}


def entries(*features, but=()):
    """Runs a test of `entry` on each that has these features."""
    chosen = [each for each in ENTRIES.values() if each.name not in but and not each.lacks & {*features}]
    return pytest.mark.parametrize("entry", chosen, ids=lambda each: each.name)
