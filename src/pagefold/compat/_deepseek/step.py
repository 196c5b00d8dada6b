"""The kernels' part of `SparseSWAMetadataBuilder.build`: each token's facts, and then its row."""

from typing import Any

from torch import Tensor

from pagefold._contract.index_calls import NO_VECTOR, Call, SlotRows, TokenFacts, Vector
from pagefold.indices._arguments import FLAGS, Arguments, Ran
from pagefold.indices._remembered import remembered

BUILD = "SparseSWAMetadataBuilder.build"


@remembered(BUILD)
def write_step(
    query_start_loc: Tensor,
    seq_lens: Tensor,
    block_table: Tensor,
    slot_mapping: Tensor,
    replay_start: Tensor | None,
    host_offsets: Tensor | None,
    host_lens: Tensor | None,
    decodes: int,
    window: int,
    page_size: int,
    max_image_tokens: int,
    causal: bool,
    *tensors: Any,
) -> Ran:
    """`tensors` are the metadata's three facts of tokens and prefills, then the rows and lengths of the decodes, and
    those of the prefills, or None. With images there follow the left and the right, and the spans' offsets, starts and
    ends.
    """
    facts_out, decode_out, prefill_out, images = tensors[:3], tensors[3:5], tensors[5:7], tensors[7:]
    arguments = Arguments(BUILD, "seq_lens", seq_lens)
    offsets, lengths = arguments.vector("query_start_loc", query_start_loc), arguments.vector("seq_lens", seq_lens)
    table = arguments.matrix("block_table", block_table, lengths[3])
    own_slots = arguments.vector("slot_mapping", slot_mapping)
    first_key = arguments.optional("replay_start", replay_start, lengths[3])
    copies = arguments.optional("query_start_loc_cpu", host_offsets), arguments.optional("seq_lens_cpu", host_lens)
    decode_tokens = decode_out[1].shape[0]

    def output(name: str, value: Tensor | None) -> Vector:
        return NO_VECTOR if value is None else arguments.written(arguments.vector(name, value, 0, FLAGS))

    owners, valid, covered = map(output, ("token_to_req_indices", "is_valid_token", "prefill_gather_lens"), facts_out)
    facts = TokenFacts(
        offsets,
        lengths,
        own_slots[3],
        own_slots=own_slots,
        out_requests=owners,
        out_valid=valid,
        first_prefill=decodes,
        first_prefill_token=decode_tokens,
        first_key=first_key,
        out_covered=covered,
        window=window,
        host_offsets=copies[0],
        host_lens=copies[1],
    )
    if images:
        left, right, span_offsets, span_starts, span_ends = images
        facts = facts._replace(
            span_offsets=arguments.vector("mm_req_doc_ranges", span_offsets),
            span_starts=arguments.vector("mm_req_doc_ranges", span_starts),
            span_ends=arguments.vector("mm_req_doc_ranges", span_ends),
            out_left=output("prefill_left_visible", left),
            out_right=output("prefill_right_visible", right),
            span_reach=max_image_tokens,
        )

    def rows(phase: str, indices: Tensor, lens: Tensor, **visibility: Any) -> SlotRows:
        count, _, width = indices.shape
        return SlotRows(
            arguments.written(arguments.matrix(f"{phase}_swa_indices", indices.squeeze(1))),
            output(f"{phase}_swa_lens", lens),
            count,
            owners,
            offsets,
            lengths,
            window_table=table,
            window_page_size=page_size,
            window_pitch=page_size,
            window=window,
            window_columns=width,
            most_keys=width,
            valid=valid,
            **visibility,
        )

    calls: list[Call] = [
        facts,
        rows("decode", *decode_out, first_key=first_key if causal else NO_VECTOR, blocks=not causal),
    ]
    if prefill_out[0] is not None:
        sides: dict[str, Any] = {"left": facts.out_left, "right": facts.out_right}
        calls.append(rows("prefill", *prefill_out, first_token=decode_tokens, first_key=first_key, **sides))
    return arguments.run(*calls)
