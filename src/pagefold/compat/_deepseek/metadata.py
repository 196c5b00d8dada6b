"""What `SparseSWAMetadataBuilder.build` returns."""

from dataclasses import dataclass

from torch import Tensor

from pagefold._core import validate


@dataclass
class SparseSWAMetadata:
    """vLLM's `DeepseekSparseSWAMetadata`, less the fields that belong to other kernels' schedulers.

    Decodes come first. Index tensors are int32. The tensors of the prefill fields are None without prefills.
    """

    block_table: Tensor
    slot_mapping: Tensor
    block_size: int
    seq_lens: Tensor | None = None
    query_start_loc: Tensor | None = None
    query_start_loc_cpu: Tensor | None = None
    replay_start: Tensor | None = None  # [requests]; zeros if none was given

    is_valid_token: Tensor | None = None  # [tokens], bool
    token_to_req_indices: Tensor | None = None  # [tokens]; 0 past the last request
    num_decodes: int = 0
    num_prefills: int = 0
    num_decode_tokens: int = 0
    num_prefill_tokens: int = 0
    max_decode_query_len: int = 1

    decode_swa_indices: Tensor | None = None  # [decode tokens, 1, decode_swa_width]
    decode_swa_lens: Tensor | None = None
    decode_swa_width: int = 0

    prefill_swa_indices: Tensor | None = None  # [prefill tokens, 1, window_size + max_image_tokens]
    prefill_swa_lens: Tensor | None = None
    prefill_left_visible: Tensor | None = None  # [tokens], unwritten for decodes; None without images
    prefill_right_visible: Tensor | None = None
    prefill_seq_lens: Tensor | None = None  # this and the next three: [prefills]
    prefill_seq_lens_cpu: Tensor | None = None
    prefill_query_lens_cpu: Tensor | None = None
    prefill_gather_lens: Tensor | None = None  # the last keys of a request, which its windows cover
    prefill_window_size: int = 0
    prefill_max_model_len: int = 0
    prefill_max_num_batched_tokens: int = 0

    def get_prefill_chunk_plan(
        self, compress_ratio: int, prefill_chunk_size: int, has_compressed: bool | None = None
    ) -> list[tuple[int, int, int, int]]:
        """`(begin, end, N, M)` for runs of prefills whose workspace of `(end - begin) * M` rows fits the budget.

        The budget holds `prefill_chunk_size` requests of the largest size. `N` rows of a request are for compressed
        entries, which a layer has by default if `compress_ratio` is above 1.
        """
        ratio = validate.integer("compress_ratio", compress_ratio, 1 if has_compressed else 0)
        chunk_size = validate.integer("prefill_chunk_size", prefill_chunk_size, 1)
        if not self.num_prefills:
            return []
        if self.prefill_seq_lens_cpu is None or self.prefill_query_lens_cpu is None:
            raise ValueError("prefill_seq_lens_cpu or prefill_query_lens_cpu is None: take the metadata from build")
        compressed, window = ratio > 1 if has_compressed is None else has_compressed, self.prefill_window_size
        most_entries = -(-self.prefill_max_model_len // ratio) if compressed else 0
        budget = chunk_size * (most_entries + window + self.prefill_max_num_batched_tokens)

        chunks: list[tuple[int, int, int, int]] = []
        lengths = zip(self.prefill_seq_lens_cpu.tolist(), self.prefill_query_lens_cpu.tolist(), strict=True)
        for request, (seq_len, query_len) in enumerate(lengths):
            entries = seq_len // ratio if compressed else 0
            keys = query_len + min(max(seq_len - query_len, 0), window - 1)
            if chunks:
                begin, _, held, rows = chunks[-1]
                joined = max(held, entries)
                rows = joined + max(rows - held, keys)
                if (request + 1 - begin) * rows <= budget:
                    chunks[-1] = (begin, request + 1, joined, rows)
                    continue
            chunks.append((request, request + 1, entries, entries + keys))
        return chunks
