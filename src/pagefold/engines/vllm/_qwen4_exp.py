"""vLLM's Qwen3.8-Flash-Next, with pagefold's choice of blocks and attention, which importing this puts in place.

vLLM's indexer still pools the keys and writes all caches. It ends in a call that is replaced here.
"""

from dataclasses import replace
from typing import Any

from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.model_executor.warmup import kernel_warmup
from vllm.models.qwen4_exp.nvidia import model, qsa
from vllm.models.qwen4_exp.nvidia.model import Qwen4ExpForCausalLM, Qwen4ExpForConditionalGeneration
from vllm.models.qwen4_exp.nvidia.ops import qsa_indexer

from pagefold.engines.vllm._block_sparse import BlockPicker, BlockSparseImpl, PooledBackend, PooledStep

__all__ = ["Qwen4ExpForCausalLM", "Qwen4ExpForConditionalGeneration", "Qwen4MoeForConditionalGeneration"]

Qwen4MoeForConditionalGeneration = Qwen4ExpForConditionalGeneration


class QwenIndexer(qsa.QSAIndexer):
    # A drafter may ask to reuse its first step's blocks and tail, but the tail of `Blocks` is the token's own.
    skip_topk = property(lambda self: False, lambda self, skip: None)

    def _metadata(self) -> Any:
        """Without decodes, so that one call picks for the whole step."""
        steps = super()._metadata()
        return steps and (steps[0], replace(steps[1], num_decodes=0, num_decode_tokens=0))


class QwenImpl(BlockSparseImpl):
    is_nvfp4 = False

    def __init__(self, layer: Any) -> None:
        shape = layer.num_heads, layer.head_dim, layer.scaling, layer.num_kv_heads, layer.kv_cache_dtype
        k, ratio = layer.indexer.block_topk, layer.indexer.compress_ratio
        super().__init__(*shape, refused={"HiSparse": layer.index_group is not None}, k=k, block_size=ratio, tail=True)
        self._picker, self._name = BlockPicker(k, ratio, "relu"), layer.layer_name

    def pick(self, q: Tensor, pages: Tensor, table: Tensor, out: Tensor) -> None:
        """A page of pooled keys stands for as many tokens as one of the layer's, but `table` is their own."""
        batch = get_forward_context().attn_metadata[self._name].picking.batch()
        out.copy_(self._picker(q, pages, replace(batch, page_table=table[:, : batch.page_table.shape[1]]))[:, 0])

    def forward(  # type: ignore[override]
        self,
        layer: Any,
        query: Tensor,
        kv_cache: Tensor,
        attn_metadata: PooledStep,
        output: Tensor,
        *,
        output_gate: Tensor,
        block_indices: Tensor,
        **_: Any,
    ) -> Tensor:
        q = query.to(output.dtype)  # beside an FP8 cache, the model's kernel has rounded it to FP8
        out = self.attend(layer, q, attn_metadata, output, blocks=self.blocks(block_indices[:, None]))
        out.mul_(output_gate[: len(out)].view_as(out).sigmoid())
        return output


class PagefoldQSAAttention(qsa.Qwen4ExpQSAAttention):
    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.impl, self.attn_backend = QwenImpl(self), PooledBackend
        self.indexer.topk_backend = self.impl.pick  # which it passes to `_select`, and to nothing else


def _select(q: Tensor, pages: Tensor, table: Tensor, *rest: Any) -> None:
    *_, out, _, pick = rest
    pick(q, pages, table, out)


model.Qwen4ExpQSAAttention, qsa.QSAIndexer = PagefoldQSAAttention, QwenIndexer
qsa_indexer.qsa_select_paged_prefill = _select
kernel_warmup.qwen4_exp_qsa_triton_warmup = lambda worker: None  # it compiles only what is replaced
