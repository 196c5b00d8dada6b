"""The kernels' argument structs. The compiler asserts each field's offset and size, so C++ cannot drift from these."""

import struct
from collections.abc import Iterator

from pagefold._contract.calls import NUMBERS, WEIGHTS, Scoring

Fields = dict[str, "str | Fields"]  # names in order, and the code in `struct` of each, or its own fields; _ is padding

_INDICES: Fields = {"address entry_bytes stride": "q"}
_STEP: Fields = {
    "offsets seq_lens first_key tree tree_offsets causal own_sinks key_offsets": _INDICES,
    "given_spans spans": {"values": _INDICES, "span_stride end_stride": "q"},
    "table token_ranges": {"values": _INDICES, "column_stride": "q"},
    "rows work demands own_table own_width fault_word arrivals last_note note code_bytes": "q",
    "tokens requests span_count tree_len key_limit back ahead chunk sink_tokens span_back span_ahead": "i",
    "rank world forced_splits": "i",
}
_SIDE: Fields = {"boxes tails": "128s", "address page_stride slot_stride head_stride": "q"}
_SIDE["scales scales_page_stride scales_slot_stride scales_head_stride"] = "q"
_CACHE: Fields = {"keys values": _SIDE, "pages slots code_bytes": "q"}
_SHARED: Fields = {
    "q_token_stride q_head_stride q_rope_token_stride q_rope_head_stride out_token_stride out_head_stride": "q",
    "k_scales_stride v_scales_stride fault_word": "q",
    "tokens planned_tokens": "i",
    " ".join(Scoring._fields[:NUMBERS]): "f",
    "_": f"{NUMBERS % 2 * 4}x",
    "table.width": "q",
}
_OWN: Fields = {
    f"table.entries rows demands work counters scratch q q_rope out lse {' '.join(WEIGHTS)} k_scales v_scales": "q",
    "bias.values bias.token_stride bias.head_stride bias.count": "q",
}
_CHOICE: Fields = {
    "ids token_stride head_stride column_stride id_bytes token_bytes table.width table.entries": "q",
    "rows demands counter fault_word work lists": "q",
    "tokens planned_tokens pages heads count size tail tile_tokens most_splits most_stripes": "i",
}
_SOURCE: Fields = {
    "cache": "q",
    "page_stride slot_stride pages width slots_fault lens_fault": "I",
    "slots token_stride column_stride lens lens_stride lens_bytes demands table.width table.entries": "q",
}
_SOURCES: Fields = {"sources[0] sources[1]": _SOURCE}
_CALL: Fields = {
    "q q_token_stride q_head_stride out out_token_stride out_head_stride": "q",
    "q_rope q_rope_token_stride q_rope_head_stride": "q",
    "lse max_logits sink_logits partials runs fault_word": "q",
    "tokens whole splits jobs": "I",
    "scale": "f",
    "_": "4x",
}


def _flat(fields: Fields, prefix: str = "") -> Iterator[tuple[str, str]]:
    for names, code in fields.items():
        for name in names.split():
            yield from [(prefix + name, code)] if isinstance(code, str) else _flat(code, f"{prefix}{name}.")


def _packer(*groups: Fields) -> struct.Struct:
    """It takes each group but the last as bytes that were packed before."""
    packed = [f"{_packer(group).size}s" for group in groups[:-1]]
    return struct.Struct("=" + "".join(packed + [code for _, code in _flat(groups[-1])]))


def _assertions(name: str, fields: Fields) -> str:
    offset, macro = 0, f"#define ASSERT_PACKED_{name.upper()} "
    for field, code in _flat(fields):
        size = struct.calcsize("=" + code)
        if not field.endswith("_"):  # NVRTC has no offsetof, and __INTADDR__ is its front end's way to one
            holds = f"__INTADDR__(&(({name}*)0)->{field}) == {offset} && sizeof({name}::{field}) == {size}"
            macro += f'static_assert({holds}, "{name}::{field} differs from structs.py"); '
        offset += size
    return f'{macro}static_assert(sizeof({name}) == {offset}, "the size of {name} differs from structs.py")\n'


OWN_ADDRESSES, STEP_FIELDS = ([name for name, _ in _flat(fields)] for fields in (_OWN, _STEP))
_OWN["end_"] = f"{-_packer(_CACHE | _SHARED | _OWN).size % 64}x"  # a tensor map aligns the struct
STEP, SIDE, SHARED, SOURCE, CHOICE = map(_packer, (_STEP, _SIDE, _SHARED, _SOURCE, _CHOICE))
LAYER, CALL = _packer(_CACHE, _SHARED, _OWN), _packer(_SOURCES, _CALL)
_STRUCTS = {"Step": _STEP, "Layer": _CACHE | _SHARED | _OWN, "Call": _SOURCES | _CALL, "Choice": _CHOICE}
HEADER = "".join(map(_assertions, _STRUCTS, _STRUCTS.values()))
HEADER += f"#define SCORING_NUMBERS {', '.join(Scoring._fields[:NUMBERS])}\n"
HEADER += f"#define SCORING_WEIGHTS *{', *'.join(WEIGHTS)}\n"
