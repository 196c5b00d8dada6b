"""SGLang's masks of draft trees, as the words of `Batch(tree=)`."""

from typing import Any

import torch
from torch import Tensor

from pagefold import indices


class Trees:
    """A lasting buffer of masks, `[requests, drafts, drafts]`, which CUDA graphs read and EAGLE's worker writes."""

    def __init__(self, requests: int, drafts: int, device: torch.device) -> None:
        self.masks = torch.zeros(requests, drafts, drafts, dtype=torch.bool, device=device)
        self._own = torch.arange(drafts, device=device)
        self._earlier = (self._own + 1).expand(drafts, -1).tril(-1)

    def load(self, drafts: Any, cached: Tensor) -> None:
        """A mask that lies elsewhere is flat, and on a GPU each of its rows starts with its request's `cached` keys.

        It lacks the requests that pad a CUDA graph, which come last and get some tree.
        """
        mask, own = drafts.custom_mask, self._own
        if mask.data_ptr() == self.masks.data_ptr():
            return
        widths = cached.long() * cached.is_cuda + len(own)
        firsts = (widths.cumsum(0) - widths) * len(own) + widths - len(own)
        places = (firsts[:, None] + widths[:, None] * own)[..., None] + own
        self.masks[: len(cached)] = mask[places.clamp_(max=len(mask) - 1)]

    def words(self, query_offsets: Tensor) -> Tensor:
        """A token's parent is the last of the earlier ones that it sees."""
        parents = (self.masks[: len(query_offsets) - 1] * self._earlier).amax(2) - 1
        return indices.tree(parents.flatten(), query_offsets)
