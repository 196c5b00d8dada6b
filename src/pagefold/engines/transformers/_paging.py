"""Whether a call's cache can be paged, and paging it."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin, DynamicCache, DynamicLayer

from pagefold.engines.transformers._format import Format
from pagefold.engines.transformers._layers import STAYS_DENSE, Paged, can_page, page
from pagefold.engines.transformers._layout import Layout
from pagefold.engines.transformers._masks import LayerMask
from pagefold.engines.transformers._padded import PaddedStep
from pagefold.engines.transformers._requests import real_tokens

COPIES = "_pagefold_copies"  # on an empty cache: `generate` is about to repeat each prompt this often
IN_PLACE = "_pagefold_in_place"  # likewise: why its first call must not page it


def own_keys(cache: Any) -> Any:
    """An encoder-decoder's cache also holds the encoder's keys, which never grow."""
    return getattr(cache, "self_attention_cache", cache)


def may_page(cache: Any) -> bool:
    """Judged without reading any tensor."""
    return cache is None or (isinstance(cache, DynamicCache) and not cache.offloading)


def paged_step(
    tokens: Tensor, attention_mask: Any, cache: Any, format: Format | None, latents: frozenset[int], indexed: bool
) -> PaddedStep | str:
    """The step, with the cache's layers taken, or else why the call must attend to transformers' own tensors.

    `latents` are the layers that cache latents. With `indexed`, forward calls of ours keep more than keys in pages.
    """
    copies = 1 if cache is None else vars(cache).pop(COPIES, 1)
    if cache is not None and (reason := vars(cache).pop(IN_PLACE, None)):
        return reason
    if not may_page(cache):
        return f"the cache is {'offloaded' if isinstance(cache, DynamicCache) else f'a {type(cache).__name__}'}"
    found = (
        {} if cache is None else {i: each for i, each in enumerate(cache.layers) if isinstance(each, CacheLayerMixin)}
    )
    layers = {
        i: each for i, each in found.items() if can_page(each, indexed) and (format or STAYS_DENSE not in vars(each))
    }
    if any(isinstance(layer, Paged) and layer.step is not None for layer in layers.values()):
        raise ValueError("the cache is in use, or a call on it failed midway: start a new cache")
    if indexed:  # where a filled layer that has left its pages stays so
        layers = {index: each for index, each in layers.items() if isinstance(each, Paged) or not each.get_seq_length()}
    filled = {index: layer for index, layer in layers.items() if layer.get_seq_length()}
    others = [layer for index, layer in found.items() if index not in layers]
    if others and (format or not layers or (not filled and any(layer.get_seq_length() for layer in others))):
        return "the cache has layers of its own making"
    if len(lengths := {layer.get_seq_length() for layer in filled.values()}) > 1:
        return "the cache's layers differ in length"

    (rows, columns), cached = tokens.shape[:2], max(lengths, default=0)
    if (real := real_tokens(_padding_in(attention_mask), rows, cached + columns)) is None:
        return f"attention_mask is no padding mask of shape {[rows, cached + columns]}"
    before = _shared_layout(filled, real[:, :cached], format) if filled else Layout.empty(rows, format, copies)
    if before is None and not indexed:
        before = _page_again(filled, real[:, :cached], format, latents)
    if before is None:
        return "the cache holds other tensors than a call on this batch leaves"
    if (copies := before.copies) > 1:
        first = np.arange(rows) // copies * copies
        if rows % copies or not (np.array_equal(real, real[first]) and torch.equal(tokens, tokens[first])):
            before.copies = 1

    padding = ~real & np.logical_or.accumulate(real, 1) if not real.all() else ~real
    recording = any(getattr(layer, "record_past", False) for layer in layers.values())
    step = PaddedStep(before, real[:, cached:], padding[:, cached:], recording)
    if cache is not None:
        step.begin(cache, layers)
    return step


def _padding_in(attention_mask: Any) -> Any:
    """A multimodal wrapper has described the masks already."""
    masks = list(attention_mask.values()) if isinstance(attention_mask, dict) else [attention_mask]
    described = [mask for mask in masks if isinstance(mask, LayerMask)]
    return described[0].padding if described else attention_mask


def _shared_layout(layers: dict[int, Any], real: np.ndarray, format: Format | None) -> Layout | None:
    """That of all the layers, if it suits the call."""
    layouts = []
    for layer in layers.values():
        if isinstance(layer, Paged):
            layer.take_back()
        layouts.append(layer.layout if isinstance(layer, Paged) else None)
    first = layouts[0]
    if first and first.format == format and layouts.count(first) == len(layouts) and np.array_equal(first.real, real):
        return first
    for layout in set(layouts):
        if layout and len(layout.real) != len(real):
            raise ValueError(f"the batch has {len(real)} rows but the cache has {len(layout.real)}: start a new cache")
        if layout and (real & ~layout.real & ~layout.padding).any():
            raise ValueError(
                "attention_mask shows cached tokens that were left padding, whose keys mean nothing and were not kept: "
                "pass the earlier mask with the new columns added, or start a new cache"
            )
    return None


def _page_again(
    layers: dict[int, Any], real: np.ndarray, format: Format | None, latents: frozenset[int]
) -> Layout | None:
    """Moves the layers' tensors to pages, and returns their layout. None if they do not fit one."""
    (rows, columns), trimmed = real.shape, False
    for layer in layers.values():
        k, v, window = layer.keys, layer.values, getattr(layer, "sliding_window", columns + 1)
        if not isinstance(layer, DynamicLayer) or k.ndim != 4 or k.shape[:3] != v.shape[:3] or len(k) != rows:
            return None
        if k.shape[2] not in (columns, min(columns, window - 1)) or k.requires_grad or k.dtype == torch.float64:
            return None
        trimmed |= k.shape[2] < columns
    step = PaddedStep(Layout.empty(rows, format), real, ~real)  # a later mask may show any of these again
    step.after.settled = step.after.floor = columns * trimmed
    if format:  # before anything changes
        format.check_peaks([peak for layer in layers.values() for peak in format.peaks(layer.keys, layer.values)])
    for index, layer in layers.items():
        k, v = layer.keys, layer.values
        dtype, gone = torch.promote_types(k.dtype, v.dtype), (0, 0, columns - k.shape[2], 0)
        k, v = (step.pack(torch.nn.functional.pad(side.to(dtype), gone).transpose(1, 2)) for side in (k, v))
        if format:
            k, v = format.cast(k), format.cast(v)
        latent = index in latents and k.shape[1] == 1
        stored = (torch.cat([k, v], -1), k.shape[-1]) if latent else (k.contiguous(), v.contiguous())
        step.store(paged := page(layer, index), paged.site, *stored)
    return step.after
