"""When and how a request is cut into tiles."""

import os
import re
from dataclasses import dataclass
from typing import Self

from pagefold._core import validate

# Each field's environment variable and least value.
_FIELDS = {
    "threshold": ("VLLM_FUSEDSDPA_QKV_SLICE_SEQ_LEN_THLD", 0),
    "q_chunk": ("VLLM_FUSEDSDPA_Q_SLICE_CHUNK_SIZE", 1),
    "kv_chunk": ("VLLM_FUSEDSDPA_KV_SLICE_CHUNK_SIZE", 1),
    "causal_chunk": ("VLLM_FUSEDSDPA_CAUSAL_QKV_SLICE_CHUNK_SIZE", 1),
}


@dataclass(frozen=True)
class Slicing:
    """How `sliced_attention` cuts a request.

    Args:
        threshold: A request is sliced if its new tokens, or its cached keys, number more than this. 0 never slices.
        q_chunk: The queries of a tile over cached keys.
        kv_chunk: The keys of such a tile.
        causal_chunk: The queries, and the keys, of a tile over new keys.
    """

    threshold: int = 8192
    q_chunk: int = 4096
    kv_chunk: int = 4096
    causal_chunk: int = 4096

    def __post_init__(self) -> None:
        for name, (_, least) in _FIELDS.items():
            object.__setattr__(self, name, validate.integer(name, getattr(self, name), least))

    @classmethod
    def from_env(cls) -> Self:
        """From the four `VLLM_FUSEDSDPA_*` variables as they are now. One that is unset or blank has its default."""
        values = {}
        for name, (variable, least) in _FIELDS.items():
            if text := os.environ.get(variable, "").strip():
                if not re.fullmatch(r"[+-]?[0-9]{1,30}", text) or int(text) < least:
                    raise ValueError(f"{variable}={text!r}: set it to an integer of at least {least}, or unset it")
                values[name] = int(text)
        return cls(**values)
