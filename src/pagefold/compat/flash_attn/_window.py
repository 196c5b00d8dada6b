"""Each build's meaning of `causal` and `window_size`, as one."""

import functools
from typing import NamedTuple

from pagefold._contract.limits import MAX_LENGTH
from pagefold._core.mask import Mask
from pagefold.compat.flash_attn._call import Call


class Window(NamedTuple):
    """The token at `p` sees the keys from `p - left` to `p + right`. None is no limit, and one side may be negative.

    `mask` shows the same keys once a request has lost its last `rows_lost` queries, or its last `keys_lost` keys.
    """

    left: int | None
    right: int | None  # with `dynamic_causal`, of the requests that are not causal
    mask: Mask
    rows_lost: int
    keys_lost: int


def window_of(call: Call) -> Window:
    options = call.options
    causal = options.causal and call.tensors.dynamic_causal is None
    return _window(causal, options.left, options.right, options.signed, options.chunk)


@functools.lru_cache(256)
def _window(causal: bool, left: int | None, right: int | None, signed: bool, chunk: int) -> Window:
    left, right = (None if side is None else max(min(side, MAX_LENGTH), -MAX_LENGTH) for side in (left, right))
    if not signed:
        left, right = (None if side is None or side < 0 else side for side in (left, right))
    elif left is not None and (causal or right is not None) and left + (0 if causal else right or 0) < 0:
        left = right = None  # version 4 takes an empty window for none
    right = 0 if causal else right
    rows_lost, keys_lost = max(-(left or 0), 0), max(-(right or 0), 0)
    window = None if left is None else left + rows_lost - keys_lost + 1
    ahead = None if right is None else right + keys_lost - rows_lost
    return Window(left, right, Mask(False, window, lookahead=ahead, chunk=chunk or None), rows_lost, keys_lost)
