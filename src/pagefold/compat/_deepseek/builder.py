"""vLLM's `DeepseekSparseSWAMetadataBuilder`, without its config objects."""

import functools
import itertools
import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pagefold._contract.limits import MAX_LENGTH
from pagefold._core import validate
from pagefold._core.validate import INDEX_DTYPES
from pagefold._torch import tracing
from pagefold.compat._deepseek.buffers import Buffers
from pagefold.compat._deepseek.metadata import SparseSWAMetadata
from pagefold.compat._deepseek.rows import batch_views, round_up
from pagefold.compat._deepseek.step import BUILD, write_step
from pagefold.indices._arguments import Arguments

Spans = Mapping[int, Sequence[tuple[int, int]]]

_DRAFT_ALIGNMENT = 64  # columns of a draft block's row


class _Split(NamedTuple):
    query_lens: Tensor
    decodes: int
    decode_tokens: int
    longest_decode: int  # an upper bound


class SparseSWAMetadataBuilder:
    """Builds each step's window rows.

    Results are views of its own buffers, which the next `build` rewrites, so a captured graph finds them in place. On
    the CPU each thread has buffers of its own, and so has a copy of the builder on any device.

    Args:
        window_size: Keys that a token sees looking back, its own included.
        block_size: Slots in a page of the window's cache.
        max_model_len: The longest request, for `get_prefill_chunk_plan`.
        max_num_batched_tokens: The most tokens of a step, padding included.
        max_image_tokens: How far a prefill token sees within an image. 0 leaves images causal.
        decode_threshold: The most new tokens of a decode. `1 + num_speculative_tokens` are always allowed.
        num_speculative_tokens: Sizes the rows of non-causal draft blocks.
    """

    _SEES_IMAGES = True

    def __init__(
        self,
        window_size: int,
        block_size: int,
        max_model_len: int,
        max_num_batched_tokens: int,
        max_image_tokens: int = 0,
        decode_threshold: int = 1,
        num_speculative_tokens: int = 0,
    ) -> None:
        most = MAX_LENGTH // 4
        self.window_size = validate.integer("window_size", window_size, 1, most)
        self.block_size = validate.integer("block_size", block_size, 1, MAX_LENGTH)
        self.max_model_len = validate.integer("max_model_len", max_model_len, 1)
        self.max_num_batched_tokens = validate.integer("max_num_batched_tokens", max_num_batched_tokens, 1, MAX_LENGTH)
        image = validate.integer("max_image_tokens", max_image_tokens, 0, most)
        self.max_image_tokens = image if self._SEES_IMAGES else 0
        self.decode_threshold = validate.integer("decode_threshold", decode_threshold, 1, MAX_LENGTH)
        self.num_speculative_tokens = validate.integer("num_speculative_tokens", num_speculative_tokens, 0, most)
        self._start_without_buffers()

    def _start_without_buffers(self) -> None:
        # A graph needs a GPU's buffers at one address, whichever thread builds.
        self._gpu_buffers: dict[Any, Buffers] = {}
        self._thread_buffers = threading.local()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_gpu_buffers", "_thread_buffers")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start_without_buffers()

    @tracing.outside_graphs
    def build(
        self,
        query_start_loc: Tensor,
        seq_lens: Tensor,
        block_table: Tensor,
        slot_mapping: Tensor,
        *,
        mm_req_doc_ranges: Spans | None = None,
        replay_start: Tensor | None = None,
        causal: bool = True,
        query_start_loc_cpu: Tensor | None = None,
        seq_lens_cpu: Tensor | None = None,
    ) -> SparseSWAMetadata:
        """The first request with more new tokens than a decode may have, and all after it, are prefills.

        Args:
            query_start_loc: `[requests + 1]`, from 0.
            seq_lens: `[requests]`, new tokens included.
            block_table: `[requests, width]`, the pages of the window's cache.
            slot_mapping: `[tokens]`. A token whose slot is negative is padding, and sees nothing.
            mm_req_doc_ranges: From a request's index to its images, as inclusive ranges of positions.
            replay_start: `[requests]`. No key of the window's cache exists below it.
            causal: If False, every token of a decode sees `window_size` cached keys and all new ones, whatever
                `replay_start` says. Prefills stay causal.
            query_start_loc_cpu: A host copy. On a GPU, the call syncs once unless it gets both copies.
            seq_lens_cpu: A host copy, or upper bounds.
        """
        validate.flag("causal", causal)
        self._check_batch(query_start_loc, seq_lens, slot_mapping)
        inputs = (query_start_loc, seq_lens, block_table, slot_mapping, replay_start)
        _check_copy("query_start_loc", query_start_loc_cpu, query_start_loc)
        _check_copy("seq_lens", seq_lens_cpu, seq_lens)
        key = device, capacity = seq_lens.device, self.max_num_batched_tokens + 1  # offsets have one more entry
        known: dict[Any, Buffers] = vars(self._thread_buffers) if seq_lens.is_cpu else self._gpu_buffers
        with known.get(key) or known.setdefault(key, Buffers(device, capacity)) as buffers:
            return self._build(buffers, inputs, mm_req_doc_ranges, causal, query_start_loc_cpu, seq_lens_cpu)

    def _build(
        self,
        buffers: Buffers,
        inputs: tuple[Tensor, Tensor, Tensor, Tensor, Tensor | None],
        ranges: Spans | None,
        causal: bool,
        given_offsets: Tensor | None,
        given_lens: Tensor | None,
    ) -> SparseSWAMetadata:
        query_start_loc, seq_lens, block_table, slot_mapping, replay_start = inputs
        requests, tokens, window, buffer = seq_lens.numel(), slot_mapping.numel(), self.window_size, buffers.rows
        host_offsets, host_lens = _host_copies(query_start_loc, seq_lens, given_offsets, given_lens, buffers)
        kept_offsets, threshold = buffers.keep("offsets", host_offsets), 1 + self.num_speculative_tokens
        query_lens, decodes, decode_tokens, longest = _split(
            kept_offsets, tokens, max(self.decode_threshold, threshold)
        )
        prefills, prefill_tokens = requests - decodes, tokens - decode_tokens
        decode_width = window if causal else self._draft_width(query_lens[:decodes])
        spans = _prefill_spans(ranges, decodes, requests) if self.max_image_tokens else None

        result = SparseSWAMetadata(
            block_table,
            slot_mapping,
            self.block_size,
            seq_lens,
            query_start_loc,
            host_offsets,
            replay_start=buffer("zeros", requests) if replay_start is None else replay_start,
            is_valid_token=buffer("is_valid_token", tokens, dtype=torch.bool),
            token_to_req_indices=buffer("token_to_req_indices", tokens),
            num_decodes=decodes,
            num_prefills=prefills,
            num_decode_tokens=decode_tokens,
            num_prefill_tokens=prefill_tokens,
            max_decode_query_len=longest,
            decode_swa_indices=buffer("decode_swa_indices", decode_tokens, 1, decode_width),
            decode_swa_lens=buffer("decode_swa_lens", decode_tokens),
            decode_swa_width=decode_width,
        )
        images: tuple[Tensor, ...] = ()
        if prefills:
            result.prefill_swa_indices = buffer(
                "prefill_swa_indices", prefill_tokens, 1, window + self.max_image_tokens
            )
            result.prefill_swa_lens = buffer("prefill_swa_lens", prefill_tokens)
            result.prefill_gather_lens = buffer("prefill_gather_lens", prefills)
            result.prefill_seq_lens = seq_lens[decodes:]
            result.prefill_seq_lens_cpu = (_fetch(seq_lens, buffers) if host_lens is None else host_lens)[decodes:]
            result.prefill_query_lens_cpu = query_lens[decodes:].int()
            result.prefill_window_size, result.prefill_max_model_len = window, self.max_model_len
            result.prefill_max_num_batched_tokens = self.max_num_batched_tokens
        if prefills and spans:
            result.prefill_left_visible = left = buffer("prefill_left_visible", tokens)
            result.prefill_right_visible = right = buffer("prefill_right_visible", tokens)
            images = (left, right, *_upload(spans, seq_lens.device, buffers))
        write_step(
            *inputs,
            None if given_offsets is None else buffers.send("offsets", kept_offsets),
            buffers.send("lens", buffers.keep("lens", given_lens)) if prefills and given_lens is not None else None,
            *(decodes, window, self.block_size, self.max_image_tokens, causal),
            *(result.token_to_req_indices, result.is_valid_token, result.prefill_gather_lens),
            *(result.decode_swa_indices, result.decode_swa_lens, result.prefill_swa_indices, result.prefill_swa_lens),
            *images,
        )
        return result

    def _check_batch(self, query_start_loc: Tensor, seq_lens: Tensor, slot_mapping: Tensor) -> None:
        arguments = Arguments(BUILD, "seq_lens", seq_lens)
        batch_views(arguments, query_start_loc, seq_lens)
        tokens = arguments.vector("slot_mapping", slot_mapping)[3]
        if tokens > self.max_num_batched_tokens:
            raise ValueError(
                f"slot_mapping has {tokens} tokens: make a builder whose max_num_batched_tokens is at least that, "
                f"not {self.max_num_batched_tokens}"
            )

    def _draft_width(self, block_lens: Tensor) -> int:
        longest = int(block_lens.max()) if len(block_lens) else 0
        width = round_up(self.window_size + self.num_speculative_tokens, _DRAFT_ALIGNMENT)
        if self.window_size + longest > width:
            raise ValueError(
                f"causal=False with blocks of {longest} tokens needs {self.window_size + longest} columns, but "
                f"num_speculative_tokens={self.num_speculative_tokens} gives {width}: make a builder with more"
            )
        return width


@functools.lru_cache(4)  # by the identity of `offsets`, which are from `Buffers.keep`
def _split(offsets: Tensor, tokens: int, threshold: int) -> _Split:
    """Tokens past the last request go with the prefills, or without any with the decodes."""
    query_lens = offsets.diff()
    requests = query_lens.shape[0]
    shortest, longest = map(int, query_lens.aminmax()) if requests else (0, 0)
    if shortest < 0 or int(offsets[0]):
        raise ValueError(f"query_start_loc is {offsets}: pass the running sum of the query lengths, from 0")
    if (used := int(offsets[-1])) > tokens:
        raise ValueError(f"slot_mapping has {tokens} tokens but query_start_loc ends at {used}: pass them all")
    if longest <= threshold:
        return _Split(query_lens, requests, tokens, longest)
    decodes = int((query_lens > threshold).byte().argmax())
    return _Split(query_lens, decodes, int(offsets[decodes]), threshold)


def _check_copy(name: str, copy: Tensor | None, original: Tensor) -> None:
    if copy is None:
        return
    validate.tensor(f"{name}_cpu", copy, INDEX_DTYPES)
    if copy.shape != original.shape:
        validate.shape(f"{name}_cpu", copy, tuple(original.shape), f"the shape of {name}")
    if not copy.is_cpu:
        raise ValueError(f"{name}_cpu is on {copy.device}: pass a copy on the CPU, or None")


def _host_copies(
    offsets: Tensor, lens: Tensor, host_offsets: Tensor | None, host_lens: Tensor | None, buffers: Buffers
) -> tuple[Tensor, Tensor | None]:
    """If the offsets must be fetched, the lengths come with them, so that no second sync is needed."""
    if host_offsets is not None:
        return host_offsets, host_lens
    if offsets.is_cpu:
        return offsets, host_lens
    host_offsets, fetched_lens = _fetch(torch.cat((offsets, lens)), buffers).split([len(offsets), len(lens)])
    return host_offsets, fetched_lens if host_lens is None else host_lens


def _fetch(values: Tensor, buffers: Buffers) -> Tensor:
    if buffers.capturing:
        raise ValueError("query_start_loc_cpu or seq_lens_cpu is None while a CUDA graph is captured: pass both")
    return values.cpu()


def _prefill_spans(ranges: Spans | None, decodes: int, requests: int) -> list[list[int]] | None:
    """The offsets, starts and ends of the prefills' spans, or None if no request has any."""
    if ranges is None:
        return None
    if not isinstance(ranges, Mapping):
        raise TypeError(f"mm_req_doc_ranges is a {type(ranges).__name__}: pass a dict from request to [(start, end)]")
    counts, by_request = [0] * requests, {}
    for key, spans in ranges.items():
        request = validate.integer("mm_req_doc_ranges's request", key, 0, requests - 1)
        checked = [_span(f"mm_req_doc_ranges[{request}]", span) for span in spans]
        if request >= decodes:
            counts[request], by_request[request] = len(checked), checked
    if not any(ranges.values()):
        return None
    ordered = [span for request in sorted(by_request) for span in by_request[request]]
    return [[0, *itertools.accumulate(counts)], [start for start, _ in ordered], [end for _, end in ordered]]


def _span(name: str, span: tuple[int, int]) -> tuple[int, int]:
    if not isinstance(span, (tuple, list)) or len(span) != 2:
        raise TypeError(f"{name} holds {span!r}: pass pairs (start, end)")
    start = validate.integer(f"{name}'s start", span[0], 0, MAX_LENGTH)
    return start, validate.integer(f"{name}'s end", span[1], start, MAX_LENGTH)


def _upload(lists: list[list[int]], device: torch.device, buffers: Buffers) -> Sequence[Tensor]:
    """In one copy, from pinned memory so that nothing waits."""
    if buffers.capturing:
        raise ValueError("mm_req_doc_ranges would be frozen into the CUDA graph: build a step with images outside it")
    values = torch.tensor([*itertools.chain(*lists)], dtype=torch.int32, device="cpu", pin_memory=device.type == "cuda")
    return values.to(device, non_blocking=True).split([len(each) for each in lists])
