"""`compat.flash_attn` refuses by name what it does not honour, before it writes."""

import pytest
import torch
from support.cases import assert_same_bits, indices
from support.flash_attn_cases import angles, maker

from pagefold.compat.flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache

new = maker()
COS, SIN = angles(32, 8)
TENSOR = torch.ones(2)

COMMON = [
    ({"num_splits": True}, "num_splits=True: pass an int"),
    ({"sink": TENSOR}, ".*unexpected keyword argument 'sink'"),
    ({"sinks": TENSOR}, "sinks has shape"),
    ({"sinks": TENSOR, "learnable_sink": TENSOR}, "sinks and learnable_sink are both given"),
    ({"score_mod": print}, "score_mod is a .*no CuTe callbacks"),
    ({"sfq": TENSOR}, "sfq is a Tensor: pass None"),
    ({"rel_bias_presheared": True}, "rel_bias_presheared=True: pass False"),
    ({"rel_bias": new(4, 8)}, "rel_bias has shape"),
    ({"dynamic_causal": indices([1])}, "dynamic_causal has shape"),
    ({"output_scale": TENSOR}, "output_scale has shape"),
    ({"output_scale": TENSOR[:1], "out": TENSOR}, "out has dtype"),
    ({"causal": 1}, "causal=1"),
    ({"window_size": 5}, "window_size=5"),
    ({"window_size": (1.5, 0)}, "window_size holds 1.5"),
    ({"attention_chunk": -1}, "attention_chunk=-1"),
    ({"softcap": float("nan")}, "softcap=nan"),
    ({"softmax_scale": float("inf")}, "softmax_scale=inf"),
    ({"alibi_slopes": torch.ones(3, 4)}, r"alibi_slopes has shape \[3, 4\]: pass \[2, 4\]"),
    ({"alibi_slopes": torch.ones(3)}, "alibi_slopes has shape"),
    ({"alibi_slopes": torch.ones(4, requires_grad=True)}, "alibi_slopes has requires_grad"),
    ({"qv": TENSOR}, "qv has dtype"),
]


def refused(call, arguments, message):
    with pytest.raises((ValueError, TypeError), match=f"^{message}"):
        call(**arguments)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        *COMMON,
        ({"dropout_p": 0.1}, "dropout_p=0.1: pass 0"),
        ({"q": new(2, 3, 4, 64).requires_grad_()}, "q has requires_grad"),
        ({"q": new(6, 4, 64)}, "q has shape"),
        ({"q": new(2, 3, 3, 64)}, "q has 3 heads"),
        ({"q": new(1, 3, 4, 64)}, "k has shape"),
        ({"v": new(2, 4, 2, 64)}, "v has shape"),
        ({"k": new(2, 5, 2, 64).float()}, "k has dtype"),
        ({"qv": new(2, 3, 4, 32)}, "qv has shape"),
        ({"qv": new(2, 3, 4, 513), "v": new(2, 5, 2, 513)}, "v has head size 513"),
        ({"cache_leftpad": indices([0, 0])}, ".*unexpected keyword argument 'cache_leftpad'"),
        ({"gather_kv_indices": indices([[0]])}, "gather_kv_indices has shape"),
        ({"gather_kv_indices": indices([[[0]] * 3] * 2), "softcap": 1.0}, "softcap is given with gather_kv_indices"),
        ({"gather_kv_valid_length": indices([[1] * 3] * 2)}, "gather_kv_valid_length is given but"),
    ],
)
def test_equal_lengths(changes, message):
    refused(flash_attn_func, {"q": new(2, 3, 4, 64), "k": new(2, 5, 2, 64), "v": new(2, 5, 2, 64)} | changes, message)


PAGED = {"k": new(4, 4, 2, 64), "v": new(4, 4, 2, 64), "block_table": indices([[0, 1], [2, 3]])}
FP8 = {name: new(10, 2, 64).to(torch.float8_e4m3fn) for name in "kv"}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        *COMMON,
        *(
            ({name: TENSOR}, f"{name} is a Tensor: pass None")
            for name in (
                "block_sparse_tensors",
                "aux_tensors",
                "aux_tensor_leading_dims",
            )
        ),
        ({"mask_mod": print}, "mask_mod is a"),
        ({"cp_world_size": 2}, "cp_world_size is given but cp_tot_seqused_k is None"),
        ({"cp_world_size": 2, "cp_tot_seqused_k": indices([8, -1])}, r"cp_tot_seqused_k\[1\] is -1"),
        ({"cp_rank": 1}, "cp_rank=1"),
        ({"fa_version": 1}, "fa_version=1"),
        ({"max_seqlen_k": -1}, "max_seqlen_k=-1"),
        ({"return_attn_probs": True, "return_softmax_lse": True}, "return_attn_probs and return_softmax_lse"),
        ({"cu_seqlens_q": indices([0, 4, 3])}, r"cu_seqlens_q\[1\] is 4"),
        ({"cu_seqlens_q": indices([1, 4, 6])}, r"cu_seqlens_q\[0\] is 1"),
        ({"cu_seqlens_q": indices([0, 4, 7])}, r"cu_seqlens_q\[2\] is 7"),
        ({"cu_seqlens_q": indices([])}, "cu_seqlens_q has shape"),
        ({"cu_seqlens_k": indices([0, 4, 11])}, r"cu_seqlens_k\[2\] is 11"),
        ({"cu_seqlens_k": indices([0, 4])}, "cu_seqlens_k has shape"),
        ({"cu_seqlens_k": None}, "cu_seqlens_k is a NoneType"),
        ({"seqused_k": indices([4, 7])}, r"seqused_k\[1\] is 7: pass 0 to 6"),
        ({"seqused_q": indices([-1, 0])}, r"seqused_q\[0\] is -1"),
        ({"s_aux": TENSOR}, "s_aux has shape"),
        ({"out": new(5, 4, 64)}, "out has shape"),
        ({"qv": TENSOR, "q_v": TENSOR}, "qv and q_v are both given"),
        (FP8 | {"v_descale": torch.ones(2)}, "v_descale has shape"),
        (PAGED | {"seqused_q": indices([1, 1]), "block_table": indices([[0, 1], [2, 4]])}, "block_table names a page"),
        (PAGED | {"cu_seqlens_k": indices([0, 1, 10])}, r"cu_seqlens_k.diff\(\)\[1\] is 9"),
        (PAGED | {"cu_seqlens_k": None, "seqused_k": indices([9, 1])}, r"seqused_k\[0\] is 9"),
        (PAGED | {"block_table": indices([[0, 1]])}, "block_table has shape"),
        (PAGED | {"block_table": indices([[0, 1], [2, 4]])}, r"block_table\[1, 1\] is 4"),
    ],
)
def test_varlen(changes, message):
    tensors = {"q": new(6, 4, 64), "k": new(10, 2, 64), "v": new(10, 2, 64)}
    offsets = {"cu_seqlens_q": indices([0, 2, 6]), "cu_seqlens_k": indices([0, 4, 10])}
    refused(flash_attn_varlen_func, tensors | offsets | changes, message)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        *COMMON,
        ({"q": new(2, 3, 4, 64).requires_grad_()}, "q has requires_grad"),
        ({"q": new(2, 3, 3, 64)}, "q has 3 heads"),
        ({"q": new(5, 3, 4, 64), "cache_seqlens": 0}, "k_cache has 4 rows for 5 requests"),
        ({"k_cache": new(4, 16, 2, 128)[..., ::2]}, "k_cache has strides"),
        ({"k": None}, "v is given but k is None"),
        ({"v": None}, "v is a NoneType"),
        ({"v": new(2, 2, 2, 64)}, "v has shape"),
        ({"k": new(2, 3, 2, 64).float()}, "k has dtype"),
        ({"cache_seqlens": None}, "k is given but cache_seqlens is None"),
        ({"cache_seqlens": 17}, "cache_seqlens=17"),
        ({"cache_seqlens": indices([0, 14])}, r"cache_seqlens\[1\] is 14: pass 0 to 13"),
        ({"cache_seqlens": indices([-1, 0])}, r"cache_seqlens\[0\] is -1"),
        ({"cache_seqlens": indices([0])}, "cache_seqlens has shape"),
        ({"cache_batch_idx": indices([0, 4])}, r"cache_batch_idx\[1\] is 4"),
        ({"cache_leftpad": indices([0, 10])}, r"cache_leftpad\[1\] is 10"),
        ({"out": new(2, 3, 4, 32)}, "out has shape"),
        ({"block_table": indices([[0], [1]]), "page_table": indices([[0], [1]])}, "block_table and page_table"),
        ({"block_table": indices([[0], [-1]])}, r"block_table\[1, 0\] is -1"),
        ({"block_table": indices([[0, 1], [9, 2]]), "cache_seqlens": 20}, r"block_table\[1, 0\] is 9"),
        ({"cu_seqlens_k_new": indices([0, 3, 6])}, "k has shape"),
        ({"rotary_cos": COS}, "rotary_cos is given but rotary_sin is None"),
        ({"rotary_sin": SIN}, "rotary_sin is given but rotary_cos is None"),
        ({"rotary_cos": COS, "rotary_sin": SIN, "k": None, "v": None}, "rotary_cos is given but k is None"),
        ({"rotary_cos": COS, "rotary_sin": SIN[:9]}, "rotary_sin has shape"),
        ({"rotary_cos": new(32, 33), "rotary_sin": new(32, 33)}, "rotary_cos has shape"),
        ({"rotary_cos": COS[:11], "rotary_sin": SIN[:11]}, r"cache_seqlens\[1\] is 9: pass 0 to 8.*rotary_cos"),
        ({"rotary_cos": COS, "rotary_sin": SIN, "rotary_seqlens": indices([30, 0])}, r"rotary_seqlens\[0\] is 30"),
        ({"return_softmax_lse": 1}, "return_softmax_lse=1"),
    ],
)
def test_kvcache_is_left_as_it_was(changes, message):
    pool, (k, v) = new(2, 4, 16, 2, 64), new(2, 2, 3, 2, 64)
    before = pool.clone()
    arguments = {"q": new(2, 3, 4, 64), "k_cache": pool[0], "v_cache": pool[1], "k": k, "v": v}
    refused(flash_attn_with_kvcache, arguments | {"cache_seqlens": indices([5, 9])} | changes, message)
    assert_same_bits(pool, before)


def test_a_length_past_the_table_is_also_the_error_that_upstream_raises():
    with pytest.raises(RuntimeError, match=r"^cache_seqlens\[0\] is 17: .*block_table"):
        flash_attn_with_kvcache(
            new(1, 1, 2, 8), *new(2, 2, 16, 2, 8), cache_seqlens=indices([17]), block_table=indices([[0]])
        )


def test_the_other_versions_positional_orders_are_refused():
    q, k, offsets = new(1, 3, 4, 64), new(1, 3, 2, 64), indices([0, 3])
    with pytest.raises(ValueError, match=r"^dropout_p=0.125.*flash_attn.v3"):
        flash_attn_func(q, k, k, 0.125, True)
    with pytest.raises(ValueError, match=r"^dropout_p=None.*flash_attn.v3"):
        flash_attn_varlen_func(q[0], k[0], k[0], offsets, offsets, 3, 3, None, None)
    with pytest.raises(TypeError, match=r"^cu_seqlens_q is a int"):
        flash_attn_varlen_func(q[0], k[0], k[0], 3, offsets, 3, offsets)
