"""Cutting a request into pieces that hold only keys which their tokens may see, so that work follows the mask.

A piece is some consecutive new tokens, as a short request of their own. It ends at the last of them, and it leaves out
a gap between the sink tokens and the keys that the first looks back to. The host needs only an upper bound of the
request's length to size a piece, and the device places the gap.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from pagefold._contract.limits import MAX_LENGTH, MAX_TREE_TOKENS
from pagefold._contract.schedule import Step


class Request(NamedTuple):
    """What the host knows of one. The defaults are for values that stay on the device."""

    start: int  # its first row of q
    queries: int
    keys: int  # an upper bound, but exact beside a `first_key`
    first_key: int = 0
    causal: int = 0  # by the batch's own flag
    sink_tokens: int = MAX_LENGTH  # likewise
    longest_span: int = MAX_LENGTH  # of those that hold a new token


class Piece(NamedTuple):
    request: int
    start: int  # rows of q. Any last ones that the next piece has too only bring their keys, for tokens that look ahead
    stop: int
    later: int  # the request's tokens from `stop` on
    back: int  # the keys before the first token that must stay
    pages: int  # of the workspace


class Cutter:
    """For a workspace of `pages` of `page_size`."""

    def __init__(self, step: Step, requests: list[Request], page_size: int, pages: int) -> None:
        self._step, self._page_size = step, page_size
        self.round = page_size * step.shard[1]  # the positions from one of the shard's pages to its next
        self._room = pages * self.round
        # A gap starts after `sinks`, and is a multiple of `unit`: later keys keep their places in pages and chunks.
        most = min(step.rule.sink_tokens, max((each.sink_tokens for each in requests), default=0))
        self.sinks = -(-most // self.round) * self.round
        self._unit = min(math.lcm(self.round, step.rule.chunk or 1), 2 * MAX_LENGTH)

    def pages_of(self, keys: int) -> int:
        rank, world = self._step.shard
        return len(range(rank, -(-keys // self._page_size), world))

    def keys_seen(self, request: Request) -> float:
        """By the average token in this shard, roughly."""
        (back, ahead), keys = self._reach(request, 0), max(request.keys - request.first_key, 0)
        to_its_end = keys - (min(request.queries, keys) - 1) / 2 + ahead
        sinks = min(self._step.rule.sink_tokens, request.sink_tokens)
        return min(keys, to_its_end, sinks + back + 1 + ahead) / self._step.shard[1]

    def cut(self, index: int, request: Request) -> list[Piece]:
        first_row, queries, keys, first_key, _, _, longest_span = request
        back, ahead = self._reach(request, 0 if self._step.spans is None else longest_span)
        back = min(back, max(keys - first_key, 0))
        spare = self.sinks + self._unit - 1  # the most keys that a piece holds besides
        # As many tokens as fill the workspace, but enough that neighbours share at most a third of their keys.
        overlap = spare + back + ahead
        may_be_tree = self._step.tree is not None and queries <= MAX_TREE_TOKENS
        size = queries if may_be_tree else max(self._room - overlap, 2 * overlap, 1)
        pieces: list[Piece] = []
        stop = 0
        while stop < queries:
            start = len(pieces) * size
            stop = min(start + size + ahead, queries)
            kept = min(back, max(keys - queries + start - first_key, 0))
            pages = self.pages_of(min(keys - (queries - stop), spare + kept + stop - start))
            pieces.append(Piece(index, first_row + start, first_row + stop, queries - stop, kept, max(pages, 1)))
        return pieces

    def gaps(self, first_seen: Tensor) -> Tensor:
        """For pieces whose tokens see no key between the sink tokens and this position."""
        return torch.div((first_seen - self.sinks).clamp(min=0), self._unit, rounding_mode="floor") * self._unit

    def _reach(self, request: Request, longest_span: int) -> tuple[int, int]:
        """How far a token may look back and ahead."""
        rule = self._step.rule
        in_chunk, in_span = (rule.chunk or MAX_LENGTH) - 1, longest_span - 1
        back = max(min(rule.back, in_chunk), min(rule.span_back, in_span))
        return back, max(min(0 if request.causal else rule.ahead, in_chunk), min(rule.span_ahead, in_span))
