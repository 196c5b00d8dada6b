"""From transformers' mask functions to a description of a layer's mask."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

import pagefold as pf
from pagefold.engines.transformers._lazy import Lazy

_JOINS = {"and_masks": " & ", "or_masks": " | "}
_CAUSAL, _WINDOW = "causal_mask_function", "(causal_mask_function & sliding_window_overlay)"
_BLOCKS_PASS_WINDOW = f"({_WINDOW} | blockwise_overlay)"
_PLAIN = {_CAUSAL, _WINDOW, "bidirectional_mask_function"}
_CAUSAL_FORMULAS = {
    _CAUSAL,
    _WINDOW,
    f"({_CAUSAL} & chunked_overlay)",
    f"({_CAUSAL} & packed_sequence_mask_function)",
    f"({_WINDOW} & packed_sequence_mask_function)",
    f"(blockwise_overlay | {_CAUSAL})",
    f"((blockwise_overlay | {_CAUSAL}) & sliding_window_overlay)",
    _BLOCKS_PASS_WINDOW,
}


class LayerMask(Lazy):
    """What a model hands its layers in place of eager attention's additive `[rows, 1, queries, keys]`.

    It counts in columns. `causal` says that `padding`, `window`, `chunk`, `blocks` and `packs` describe it whole.
    `plain` says that `seen`, `lead` and `window` do, whether it is causal or not.
    """

    def __init__(self, function: Callable[..., Any], padding: Tensor | None, sizes: dict[str, Any]) -> None:
        self.padding, self._function, self._use_vmap = padding, function, sizes.get("use_vmap", False)
        self.describe()

        self.first_column, keys = sizes.get("kv_offset", 0), sizes["kv_length"]  # that of the first key
        self.shape = torch.Size([sizes["batch_size"], 1, sizes["q_length"], keys])
        self.dtype, self.device = sizes.get("dtype", torch.float32), torch.device(sizes.get("device", "cpu"))
        # The keys before the first query. A static cache counts in a tensor, which its first layer then raises.
        self.lead = sizes.get("q_offset", 0) - self.first_column
        # [rows, keys]. Unlike `padding`, it keeps its shape from step to step over a static cache.
        self.seen = None
        if padding is not None:
            end = self.first_column + keys
            seen = torch.nn.functional.pad(padding, (0, max(0, end - padding.shape[1])))[:, self.first_column : end]
            self.seen = seen.clone(memory_format=torch.contiguous_format)

    def describe(self) -> None:
        """A compiler cannot look into closures, so a mask from a graph is described again outside it."""
        found: dict[str, Any] = {}
        formula = _formula(self._function, found)
        self.causal, self.plain = formula in _CAUSAL_FORMULAS, formula in _PLAIN
        self.window: int | None = found.get("sliding_window")
        self.chunk: int | None = found.get("chunk_size")
        # [rows, columns]. Tokens of one block see each other, unless it is -1. Tokens see only those of their pack.
        self.blocks: Tensor | None = found.get("block_sequence_ids")
        self.packs: Tensor | None = found.get("packed_sequence_mask")
        self.blocks_pass_window = formula == _BLOCKS_PASS_WINDOW

    def rule(self) -> pf.Mask:
        return pf.Mask(self.causal, self.window, span_reach=(None if self.blocks_pass_window else 0, None))

    def hides_nothing(self) -> bool:
        """With padding, this waits for the device."""
        return self.plain and not self.causal and not self.changed() and (self.seen is None or bool(self.seen.all()))

    def _make(self) -> Tensor:
        rows, _, queries, keys = self.shape
        sizes = {"batch_size": rows, "q_length": queries, "kv_length": keys, "kv_offset": self.first_column}
        return masking_utils.eager_mask(
            **sizes,
            q_offset=self.first_column + self.lead,
            mask_function=self._function,
            attention_mask=self.padding,
            dtype=self.dtype,
            use_vmap=self._use_vmap,
            device=self.device,
        )


def describe_mask(
    *, mask_function: Callable[..., Any] = masking_utils.causal_mask_function, attention_mask: Any = None, **sizes: Any
) -> LayerMask:
    """transformers calls this once a step for each kind of layer, and again with what it returned."""
    if isinstance(attention_mask, LayerMask):
        return attention_mask
    return LayerMask(mask_function, attention_mask, sizes)


def _formula(function: Any, found: dict[str, Any]) -> str:
    """Spells out how transformers' closures were joined, and adds the values that they captured to `found`."""
    if function is masking_utils.causal_mask_function or function is masking_utils.bidirectional_mask_function:
        return function.__name__
    if torch.compiler.is_compiling() or getattr(function, "__module__", None) != masking_utils.__name__:
        return "unknown"
    name = function.__qualname__.partition(".")[0]
    cells = [cell.cell_contents for cell in function.__closure__ or ()]
    if name in _JOINS:
        return f"({_JOINS[name].join(sorted(_formula(part, found) for part in cells[0]))})"
    captured = dict(zip(function.__code__.co_freevars, cells, strict=True))
    if name == "remap_positions_for_packed_sequence":  # within a pack, positions lie as far apart as columns
        return _formula(captured["mask_function"], found)
    found.update(captured)
    return name
