"""Requests as the core plans them: as they are where it can, and else cut in two or with a range for each token."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from pagefold._contract.limits import MAX_LENGTH
from pagefold._contract.schedule import Rule, Step
from pagefold._core.mask import Mask
from pagefold._core.one_shot import step_of
from pagefold._core.plan import known_rule
from pagefold.compat.flash_attn._call import Call, token_count
from pagefold.compat.flash_attn._kept import steps
from pagefold.compat.flash_attn._requests import Requests, owners
from pagefold.compat.flash_attn._window import Window, window_of

_ALL_KEYS = Mask(causal=False)


class Route(NamedTuple):
    """What a call's layouts and options decide."""

    window: Window
    ranged: bool  # each token comes with its range of keys, since the core's rule cannot give it
    renumbered: bool  # the core's requests are not the caller's
    fixed: bool  # no index tensor is given, so shapes alone decide the plan
    rule: Rule


def route_of(call: Call) -> Route:
    t, options, window = call.tensors, call.options, window_of(call)
    masked = window.mask != _ALL_KEYS or t.dynamic_causal is not None
    ranged = (options.cp_world_size > 1 and masked) or (options.chunk > 0 and t.cache_leftpad is not None)
    shifted = window.rows_lost > 0 or window.keys_lost > 0
    ranged |= shifted and (t.dynamic_causal is not None or options.chunk > 0)
    if (t.alibi_slopes is not None or t.rel_bias is not None) and shifted:
        sides = options.left, options.right
        raise ValueError(f"window_size={sides} moves the positions of alibi_slopes and rel_bias: pass no negative side")
    renumbered = not ranged and (t.seqused_q is not None or window.rows_lost > 0)
    indices = t.cu_seqlens_q, t.cu_seqlens_k, t.seqused_q, t.lengths, t.table, t.dynamic_causal, t.cp_tot_seqused_k
    fixed = not options.cached and all(each is None for each in (*indices, t.gather_kv_indices))
    rule = known_rule(_ALL_KEYS if ranged else window.mask, t.dynamic_causal is not None, False)
    return Route(window, ranged, renumbered, fixed, rule)


def step_for(call: Call, route: Route, requests: Requests) -> Step:
    (offsets, used, lengths, table, starts), t = requests, call.tensors
    first_key, causal, (_, _, _, rows_lost, keys_lost) = t.cache_leftpad, t.dynamic_causal, route.window
    if lengths is None:  # a request has no more keys than the row at which they end
        lengths = starts[1:]  # type: ignore[index]
    if route.ranged:
        _, lo, hi = _bounds(call, route.window, requests)
        first_key = lo[offsets[:-1].clamp(0, len(lo) - 1)]  # so that the pages before it need not exist
        return step_of(offsets, lengths, table, route.rule, first_key, None, starts, torch.stack((lo, hi), 1))
    if rows_lost:
        used = ((offsets.diff() if used is None else used) - rows_lost).clamp(min=0)
    if keys_lost:
        lengths = (_lengths(requests) - keys_lost).clamp(min=0)
    if used is not None:  # a request's other rows become one without keys
        offsets = pad(_in_turn(offsets[:-1] + used, offsets[1:]), (1, 0))
        lengths, starts = (
            _in_turn(lengths, torch.zeros_like(lengths)),
            None if starts is None else _in_turn(starts, starts)[1:],
        )
        table, first_key, causal = (
            None if each is None else _in_turn(each, each) for each in (table, first_key, causal)
        )
    return step_of(offsets, lengths, table, route.rule, first_key, causal, starts)


def _lengths(requests: Requests) -> Tensor:
    return requests.starts.diff() if requests.lengths is None else requests.lengths  # type: ignore[union-attr]


def _in_turn(*parts: Tensor) -> Tensor:
    return torch.stack(parts, 1).flatten(0, 1)


def _bounds(call: Call, window: Window, requests: Requests) -> tuple[Tensor, Tensor, Tensor]:
    """Each token's request, and the range `[lo, hi)` of that request's keys that it sees."""
    t, options, offsets = call.tensors, call.options, requests.offsets
    tokens, rank, world = token_count(t.q), options.cp_rank, options.cp_world_size
    owner = owners(offsets, tokens)
    index = steps(tokens, 1, offsets.device) - offsets[owner]
    rows = (offsets.diff() if requests.used is None else requests.used)[owner]
    first = torch.zeros_like(index) if t.cache_leftpad is None else t.cache_leftpad[owner]
    length = _lengths(requests)[owner] - first
    position = index - rows + (length if world == 1 or t.cp_tot_seqused_k is None else t.cp_tot_seqused_k[owner])
    lo = position - (2 * MAX_LENGTH if window.left is None else window.left)
    hi = position + 1 + (2 * MAX_LENGTH if window.right is None else window.right)
    if t.dynamic_causal is not None:
        hi = torch.where(t.dynamic_causal[owner] != 0, position + 1, hi)
    if chunk := min(options.chunk, MAX_LENGTH):
        start = position // chunk * chunk
        lo, hi = lo.maximum(start), hi.minimum(start + chunk)
    if world > 1:  # this rank's key j stands at j * world + rank
        lo, hi = ((each + (world - 1 - rank)) // world for each in (lo, hi))
    hi = hi.minimum(length).clamp(min=0) * (index < rows)
    return owner, first + lo.clamp(min=0).minimum(hi), first + hi


def listed_slots(call: Call, window: Window, requests: Requests, listed: Tensor) -> Tensor:
    """The rows of ragged keys that `gather_kv_indices` names, and -1 for those that a token does not see."""
    assert requests.starts is not None
    (owner, lo, hi), listed = _bounds(call, window, requests), listed.flatten(0, -2)
    seen = (lo[:, None] <= listed) & (listed < hi[:, None])
    if (counts := call.tensors.gather_kv_valid_length) is not None:
        seen &= steps(listed.shape[1], 1, listed.device) < counts.reshape(-1, 1)
    return torch.where(seen, listed + requests.starts[owner, None], -1)
