"""Stand-ins with which vLLM's CUDA models of `choosing_models` run on the CPU.

Their Triton kernels, which write most of the caches that pagefold reads, are interpreted. Compiled ones become torch's.
"""

import importlib
import sys
from unittest.mock import Mock

import torch
from support.choosing_models import INKLING, M3, QWEN, STEP5
from support.vllm_cuda_models import interpret_triton, without_cuda
from torch.nn import functional

# vLLM imports these for images, and they need torchvision.
_FOR_IMAGES = [
    *(f"vllm.transformers_utils.processors.{name}" for name in ("minimax_m3", "step3_vl")),
    *(f"transformers.models.{name}.image_processing_{name}" for name in ("qwen2_vl", "glm4v", "glm5_next")),
    *(f"transformers.models.{name}.video_processing_{name}" for name in ("qwen2_vl", "qwen3_vl", "glm4v", "glm5_next")),
]


def _prepared(rows, dim, weight, eps, cos_sin):
    """RMSNorm and then partial RoPE of each head, from `[tokens, heads * dim]` to `[tokens, heads, dim]`."""
    x = functional.rms_norm(rows.unflatten(1, (-1, dim)).float(), [dim], weight.float(), eps)
    (cos, sin), width = cos_sin[:, None].chunk(2, 2), cos_sin.shape[1]
    first, second = x[..., :width].chunk(2, 2)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, x[..., width:]], 2).to(rows.dtype)


def _write(pages, slots, rows):
    """`pages` is `[pages, page_size, ...]`. Bytes are FP8."""
    pages = pages.view(torch.float8_e4m3fn) if pages.dtype == torch.uint8 else pages
    slots, rows = slots[slots >= 0], rows[: len(slots)][slots >= 0].to(pages.dtype)
    pages.view(torch.uint8)[slots // pages.shape[1], slots % pages.shape[1]] = rows.view(torch.uint8)


def _m3(patch):
    def prepare(qkv, q_weight, k_weight, cos_sin, positions, heads, kv_heads, _, eps, *index, **__):
        def prepared(rows, weight):
            return _prepared(rows, 128, 1 + weight.float(), eps, cos_sin[positions])

        sizes = [heads, kv_heads, kv_heads, *([index[2], 1] if index else [])]
        q, k, v, *of_index = qkv.split([128 * size for size in sizes], 1)
        q[:], k[:] = prepared(q, q_weight).flatten(1), prepared(k, k_weight).flatten(1)
        if index:
            q_weight, k_weight, _, slots, index_slots, pages, index_pages, _, q_out, index_q_out, _ = index
            q_out[:], index_q_out[:] = q, prepared(of_index[0], q_weight).flatten(1)
            _write(pages.transpose(1, 2), slots, torch.cat([each.unflatten(1, (-1, 128)) for each in (k, v)], 2))
            _write(index_pages, index_slots, prepared(of_index[1], k_weight)[:, 0])

    def norm(self, x, residual=None, mxfp8=False):
        total = x if residual is None else residual.add_(x)
        out = functional.rms_norm(total.float(), x.shape[1:], 1 + self.weight.float(), self.variance_epsilon).to(x)
        return out if residual is None else (out, total)

    needs_cutlass = Mock(**{"dense_gemm1_mxfp8.can_fuse_gemm1.return_value": False})
    patch.setitem(sys.modules, "vllm.models.minimax_m3.nvidia.ops", needs_cutlass)
    patch.setattr("vllm._custom_ops.fused_minimax_m3_qknorm_rope_kv_insert", prepare)
    patch.setattr("vllm.models.minimax_m3.nvidia.model.MiniMAXGemmaRMSNorm.forward", norm)


def _step5(patch):
    import triton.language as tl
    from vllm.platforms import current_platform
    from vllm.platforms.interface import DeviceCapability

    def prepare(
        qkv, q_weight, k_weight, cos_sin, positions, slots, keys, values, heads, kv_heads, dim, _, eps, *__, **___
    ):
        q, k, v = qkv.split([heads * dim, kv_heads * dim, kv_heads * dim], 1)
        q, k = (_prepared(x, dim, 1 + weight, eps, cos_sin[positions]) for x, weight in ((q, q_weight), (k, k_weight)))
        _write(keys, slots, k)
        _write(values, slots, v.unflatten(1, (-1, dim)))
        return q.flatten(1), k.flatten(1), v

    def gated(out, gates, **_):
        return (out.unflatten(1, (gates.shape[1], -1)) * gates.sigmoid()[..., None]).flatten(1)

    patch.setattr("vllm._custom_ops.fused_qknorm_rope_cache", prepare)
    patch.setattr("vllm.models.step5.nvidia.model.headwise_sigmoid_gate", gated)
    hopper = Mock(wraps=current_platform, get_device_capability=lambda: DeviceCapability(9, 0))
    patch.setattr("vllm.models.step5.nvidia.model.current_platform", hopper)
    summaries = importlib.import_module("vllm.models.step5.common.ops.summary_update")
    patch.setattr(summaries, "libdevice", tl)


def _qwen(patch):
    """On CUDA the layer takes the one kernel that writes all three caches."""
    from vllm.platforms import current_platform

    from pagefold.engines.vllm._qwen4_exp import qsa

    patch.setattr(
        qsa, "current_platform", Mock(wraps=current_platform, is_cuda=lambda: True, supports_fp8=lambda: True)
    )
    linear_attention = torch.ops._C.chunk_gated_delta_rule_cpu  # the CPU wheel's takes no checkpoints of its state
    patch.setattr(torch.ops._C, "chunk_gated_delta_rule_cpu", lambda *arguments: linear_attention(*arguments[:12]))


def _inkling(patch):
    patch.setattr("vllm.models.inkling.nvidia.ops.qkvr_prep.aux_stream", Mock)
    patch.setattr(torch.cuda, "get_device_properties", lambda _: Mock(multi_processor_count=1))


def _mend_the_interpreter(patch):
    """It makes an integer of a scalar's `&` with a mask, and computes with a bfloat16's bits as an integer."""
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    def binary_op(builder, left, right, operation, stock=InterpreterBuilder.binary_op):
        if left.dtype.scalar != tl.bfloat16:
            return stock(builder, left, right, operation)
        result = stock(builder, *(builder.cast_impl(each, tl.float32) for each in (left, right)), operation)
        return result if result.data.dtype == bool else builder.cast_impl(result, tl.bfloat16)

    def with_a_boolean_mask(access, place):
        def call(builder, *arguments):
            mask = TensorHandle(arguments[place].data.astype(bool), builder.get_int1_ty())
            return access(builder, *arguments[:place], mask, *arguments[place + 1 :])

        return call

    for name, place in (("create_masked_load", 1), ("create_masked_store", 2)):
        patch.setattr(InterpreterBuilder, name, with_a_boolean_mask(getattr(InterpreterBuilder, name), place))
    patch.setattr(InterpreterBuilder, "binary_op", binary_op)


def run_on_the_cpu(patch, architecture):
    _mend_the_interpreter(patch)
    for name in _FOR_IMAGES:
        patch.setitem(sys.modules, name, Mock())
    interpret_triton(patch)
    without_cuda(patch)
    patch.setattr(torch.cuda, "current_stream", lambda *_: Mock())
    if own := {INKLING: _inkling, M3: _m3, QWEN: _qwen, STEP5: _step5}.get(architecture):
        own(patch)
