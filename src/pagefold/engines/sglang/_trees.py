"""SGLang's masks of draft trees, as the words of `Batch(tree=)`."""

import torch
from torch import Tensor


def tree_words(mask: Tensor, cached: Tensor, drafts: int, has_cached_columns: bool) -> Tensor:
    """`mask` is flat: for each request `drafts` rows, of `drafts` columns after any for its `cached` keys.

    It lacks the requests that pad a CUDA graph, which come last and get some tree.
    """
    own = torch.arange(drafts, device=mask.device)
    skipped = cached.long() if has_cached_columns else torch.zeros_like(cached, dtype=torch.int64)
    widths = skipped + drafts
    firsts = (widths.cumsum(0) - widths) * drafts + skipped
    places = (firsts[:, None] + widths[:, None] * own)[..., None] + own
    bits = 1 << own
    ancestors = mask[places.clamp_(max=len(mask) - 1)].bool().tril_(-1)
    return ((ancestors * bits).sum(2) | bits).flatten()
