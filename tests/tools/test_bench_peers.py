"""The GPU's paged peers. Without a GPU, stand-ins for their libraries give each argument its documented meaning."""

import sys
from types import SimpleNamespace

import pytest
import torch

import pagefold as pf
from pagefold._tools.bench import check, selection, workload_file
from pagefold._tools.bench.peers import flashinfer, vllm_triton
from pagefold._tools.bench.problem import Problem
from pagefold._tools.bench.workload import Group, Heads, Workload

BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn
STEP, HEADS, LATENT = (Group(2, 1, 90), Group(1, 1, 40), Group(2, 3, 70)), Heads(4, 2, 64, 64), Heads(16, 1, 576, 512)
ROWS = [
    Workload("mixed", HEADS, STEP),
    Workload("window", HEADS, STEP, window=20, head_major=True),
    Workload("fp8", HEADS, STEP, kv_dtype=FP8),
    Workload("fp8-512", Heads(8, 1, 512, 512), STEP, 64, kv_dtype=FP8),
    Workload("ragged", Heads(2, 2, 192, 128), STEP, None),
    Workload("alibi", HEADS, STEP, alibi=True),
    Workload("images", HEADS, (Group(1, 70, 70),), window=20, spans=((5, 15), (30, 42))),
    Workload("latent", LATENT, STEP[2:], 64, latent=True),
    Workload("latent-fp8", LATENT, STEP[2:], 64, kv_dtype=FP8, latent=True),
]
WIDE = Heads(4, 2, 128, 128)
SCALED_ROWS = [
    Workload("int8", WIDE, STEP[:2], kv_dtype="int8_per_token"),
    Workload("fp8", WIDE, STEP, window=20, kv_dtype="fp8_per_token", head_major=True, vllm_pages=True),
    Workload("nvfp4", WIDE, STEP[:2], kv_dtype="nvfp4"),
    Workload("nvfp4-mixed", WIDE, STEP, window=20, kv_dtype="nvfp4", head_major=True, vllm_pages=True),
]
NAMES = ["vllm-fa2", "vllm-fa3", "vllm-fa4", "vllm-triton", "cudnn", "flashmla", "vllm-flashmla"]
PEERS = selection.choose_peers(torch.device("cuda"), NAMES)


def attend(q, k, v, offsets, seq_lens, table, window, scale, slopes=None, spans=None):
    q, k, v = (tensor.float() for tensor in (q, k, v))
    batch, mask = pf.Batch(offsets, seq_lens, table, spans=spans), pf.Mask(window=window)
    return pf.reference.attention(q, pf.Cache(k, v), batch, mask, scale=scale, alibi_slopes=slopes)


def flash_attn_varlen_func(q, k, v, *, q_v=None, cu_seqlens_k=None, seqused_k=None, block_table=None, **given):
    assert given["causal"] and (q.dtype == k.dtype) == (k.dtype == BF16 or q.shape[-1] != 512)
    if q_v is not None:
        q, k = torch.cat([q, q_v], -1), torch.cat([k, v], -1)
    seq_lens, (left, _) = cu_seqlens_k.diff() if seqused_k is None else seqused_k, given["window_size"]
    assert given["fa_version"] > 2 or (k.shape == v.shape and given["num_splits"] <= 1)
    scoring = given["softmax_scale"], given.get("alibi_slopes")
    return attend(q, k, v, given["cu_seqlens_q"], seq_lens, block_table, left + 1 or None, *scoring)


def sdpa_torch(q, k, v, *, seq_len_kv, block_table, window_left, scale, cu_seqlens_q=None, **given):
    rest = (seq_len_kv, block_table, None if window_left < 0 else window_left, scale)
    masked = given["is_causal"] and given["causal_bottom_right"]
    assert masked or (window_left < 0 and q.shape[:-1].numel() == len(seq_len_kv) * q.shape[1])
    if cu_seqlens_q is not None:
        return attend(q, k, v, cu_seqlens_q, *rest)
    offsets = torch.nn.functional.pad(given["seq_len_q"].cumsum(0), (1, 0))
    return attend(q.transpose(1, 2).flatten(0, 1), k, v, offsets, *rest).unflatten(0, (len(q), -1)).transpose(1, 2)


def flash_mla_with_kvcache(q, k, table, seq_lens, value_dim, schedule, splits, *, softmax_scale, causal, **_):
    assert causal and q.dtype == k.dtype
    offsets = torch.arange(len(q) + 1) * q.shape[1]
    out = attend(q.flatten(0, 1), k, k[..., :value_dim], offsets, seq_lens, table, None, softmax_scale)
    return out.unflatten(0, q.shape[:2]), None


def unified_attention(q, k, v, *, out, kv_quant_mode, window_size, mm_prefix_range=None, **given):
    assert given["causal"] and kv_quant_mode == k.dtype
    assert given["softmax_segm_output"].shape == (*q.shape[:2], given["num_par_softmax_segments"], q.shape[2])
    if "k_scale_cache" in given:
        assert v.data_ptr() - k.data_ptr() == k.shape[-1] + 4
        k, v = k.float() * given["k_scale_cache"][..., None], v.float() * given["v_scale_cache"][..., None]
    batch = given["cu_seqlens_q"], given["seqused_k"], given["block_table"]
    spans = None if mm_prefix_range is None else mm_prefix_range + torch.tensor([0, 1], dtype=torch.int32)
    out.copy_(attend(q, k, v, *batch, window_size[0] + 1 or None, given["softmax_scale"], given["alibi_slopes"], spans))


def decode_attention_fwd(q, k, v, out, lse, table, seq_lens, partials, splits, scale, page_size, *, is_mla, **_):
    assert is_mla and page_size == k.shape[1] and partials.shape == (*lse.shape, splits, v.shape[-1] + 1)
    out.copy_(attend(q, k, v, torch.arange(len(q) + 1), seq_lens, table, None, scale))


class Nvfp4Wrapper:
    """FlashInfer's for decode, whose plan lacks the first argument, or for prefill."""

    def __init__(self, workspace, layout, **_):
        self.axis = layout.index("N") + 1

    def plan(self, *lists, page_size, window_left, sm_scale, kv_data_type, causal=False, **_):
        *offsets, indptr, indices, last_page_lens = lists[:-3]
        assert kv_data_type == torch.uint8 and causal == bool(offsets)
        table = torch.nn.utils.rnn.pad_sequence(indices.split(indptr.diff().tolist()), batch_first=True)
        offsets = offsets[0] if offsets else torch.arange(len(indptr), dtype=torch.int32)
        self.batch = pf.Batch(offsets, (indptr.diff() - 1) * page_size + last_page_lens, table)
        self.mask, self.scale = pf.Mask(window=window_left + 1 or None), sm_scale

    def run(self, q, codes, *, kv_cache_sf, out):
        assert all(part[0].is_contiguous() for part in (*codes, *kv_cache_sf))
        cache = pf.Cache.nvfp4(*(part.transpose(1, self.axis) for part in (*codes, *kv_cache_sf)))
        out.copy_(pf.reference.attention(q, cache, self.batch, self.mask, scale=self.scale))


STAND_IN = SimpleNamespace(
    flash_attn_varlen_func=flash_attn_varlen_func,
    get_scheduler_metadata=lambda **_: None,
    sdpa_torch=sdpa_torch,
    flash_mla_with_kvcache=flash_mla_with_kvcache,
    flash_mla_with_kvcache_fp8=flash_mla_with_kvcache,
    get_mla_metadata=lambda: (None, None),
    get_mla_metadata_dense_fp8=lambda *_: (None, None),
    unified_attention=unified_attention,
    decode_attention_fwd=decode_attention_fwd,
    KVQuantMode={"NONE": BF16, "FP8_PER_TENSOR": FP8, "INT8_PER_TOKEN_HEAD": torch.int8, "FP8_PER_TOKEN_HEAD": FP8},
    BatchDecodeWithPagedKVCacheWrapper=Nvfp4Wrapper,
    BatchPrefillWithPagedKVCacheWrapper=Nvfp4Wrapper,
)


@pytest.mark.parametrize("peer", PEERS, ids=lambda peer: peer.name)
def test_every_path_gives_the_answer_of_the_rows_that_it_takes(peer, device, monkeypatch):
    if device == "cpu":
        ops = (
            f"vllm.v1.attention.ops.{x}" for x in ("flashmla", "triton_unified_attention", "triton_decode_attention")
        )
        for module in ("vllm.vllm_flash_attn", *ops, "flash_mla", "cudnn"):
            monkeypatch.setitem(sys.modules, module, STAND_IN)
    elif reason := selection.why_absent(peer):
        pytest.skip(reason)
    cases = [(row, path) for row in ROWS for path in peer.paths if not peer.declines(path, row, BF16)]
    assert cases
    for row, path in cases:
        problem = Problem(row, BF16, torch.device(device))
        call = peer.prepare(path, problem)
        error = check.Expected(problem).error(call.answer(call.run(0)))
        assert error < (check.FP8_PEER_TOLERANCE if row.kv_dtype else check.TOLERANCE[BF16]), (row.name, path)


@pytest.mark.parametrize(
    "peer",
    [vllm_triton.PEER._replace(paths=("auto", "split")), flashinfer.PEER._replace(paths=("nvfp4",))],
    ids=lambda peer: peer.name,
)
def test_a_path_for_scales_gives_the_answer_from_vllms_pages(peer, device, monkeypatch):
    if device == "cpu":
        monkeypatch.setitem(sys.modules, peer.module, STAND_IN)
        monkeypatch.setattr(flashinfer, "_WORKSPACE_BYTES", 1)
    elif reason := selection.why_absent(peer):
        pytest.skip(reason)
    cases = [(row, path) for row in SCALED_ROWS for path in peer.paths if not peer.declines(path, row, BF16)]
    assert len(cases) == 2 * len(peer.paths)
    for row, path in cases:
        problem = Problem(row, BF16, torch.device(device))
        call = peer.prepare(path, problem)
        assert check.Expected(problem).error(call.answer(call.run(0))) < check.TOLERANCE[BF16], (row.name, path)


@pytest.mark.parametrize(
    ("format", "served"),
    [
        ("int8_per_token", ["vllm-triton/auto", "vllm-triton/split"]),
        ("nvfp4", ["flashinfer/nvfp4"]),
        ("fp8_e5m2_per_token", []),
        ((FP8, torch.float8_e5m2), []),
    ],
    ids=str,
)
def test_only_its_own_paths_take_a_format_that_is_more_than_a_dtype(format, served):
    row = Workload("", Heads(32, 8, 128, 128), STEP[:1], kv_dtype=format)
    peers = [peer for kind in ("cpu", "cuda") for peer in selection.choose_peers(torch.device(kind), ["*"])]
    paths = [f"{peer.name}/{path}" for peer in peers for path in peer.paths if not peer.declines(path, row, BF16)]
    assert peers and paths == served


def test_vllms_flash_attention_serves_every_dense_built_in_row_of_one_dtype_without_images():
    rows = [row for row in workload_file.load(workload_file.BUILT_IN)["gpu"] if isinstance(row, Workload)]
    rows = [row for row in rows if row.is_uniform]
    peers = selection.choose_peers(torch.device("cuda"), ["vllm-fa?"])
    unserved = [row.name for row in rows if all(peer.declines("auto", row, BF16) for peer in peers)]
    assert unserved == ["prefill-images"]
