"""Images whose tokens see each other both ways. SGLang's models tell only its own backends, so this one looks."""

import enum
from typing import Any

import torch
from torch import Tensor

from pagefold.engines._tensors import spans_of
from pagefold.engines.sglang._refusals import refuse


class Images(enum.Enum):
    """Which layers see them so. None sees further back than its window."""

    EVERYWHERE = enum.auto()  # Gemma 3
    IN_WINDOWS = enum.auto()  # Gemma 4


def images_of(model: Any) -> Images | None:
    """`model` is a `ModelConfig`."""
    if not model.is_multimodal:
        return None
    if model.hf_config.architectures[0] == "Gemma3ForConditionalGeneration":
        return Images.EVERYWHERE
    return Images.IN_WINDOWS if getattr(model.hf_text_config, "use_bidirectional_attention", None) == "vision" else None


def image_spans(batch: Any, device: torch.device) -> Tensor | None:
    """Of a prefill's `ForwardBatch`, before the model has run, since that drops `mm_inputs`."""
    if not batch.mm_inputs:
        return None
    ranges = [
        [each for item in (inputs.mm_items if inputs else ()) if item.is_image() for each in item.offsets]
        for inputs in batch.mm_inputs
    ]
    ends = map(sum, zip(batch.extend_prefix_lens_cpu, batch.extend_seq_lens_cpu, strict=True))
    is_cut = any(first < end <= last for row, end in zip(ranges, ends, strict=True) for first, last in row)
    refuse({"a prefill that ends inside an image that is seen both ways": is_cut})
    return spans_of(ranges, device)
