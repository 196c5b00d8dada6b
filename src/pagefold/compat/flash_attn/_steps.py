"""Requests as the core plans them: as they are where it can, and else cut into several."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from pagefold._contract.limits import MAX_LENGTH
from pagefold._contract.schedule import Step
from pagefold._core.mask import Mask
from pagefold._core.one_shot import step_of
from pagefold.compat.flash_attn._call import Call, token_count
from pagefold.compat.flash_attn._kept import steps
from pagefold.compat.flash_attn._requests import Requests, owners
from pagefold.compat.flash_attn._window import Window, window_of

_ALL_KEYS = Mask(causal=False)


class Route(NamedTuple):
    """What a call's layouts and options decide."""

    window: Window
    by_token: bool  # each token is a request, since the core's rule cannot give its bounds
    renumbered: bool  # the core's paged requests are not the caller's
    by_core: bool  # see `Limits`
    fixed: bool  # no index tensor is given, so shapes alone decide the plan


def route_of(call: Call) -> Route:
    t, options, window = call.tensors, call.options, window_of(call)
    masked = window.mask != _ALL_KEYS or t.dynamic_causal is not None
    by_token = (options.cp_world_size > 1 and masked) or (options.chunk > 0 and t.cache_leftpad is not None)
    shifted = window.rows_lost > 0 or window.keys_lost > 0
    by_token |= shifted and (t.dynamic_causal is not None or options.chunk > 0)
    if (t.alibi_slopes is not None or t.rel_bias is not None) and shifted:
        sides = options.left, options.right
        raise ValueError(f"window_size={sides} moves the positions of alibi_slopes and rel_bias: pass no negative side")
    renumbered = by_token or t.seqused_q is not None or window.rows_lost > 0
    checked_here = t.cu_seqlens_k, t.seqused_q, t.cache_batch_idx, t.cache_leftpad, t.new_k, t.cp_tot_seqused_k
    simple = all(each is None for each in (*checked_here, t.gather_kv_indices)) and not by_token
    paged = options.cached or t.table is not None
    by_core = simple and paged and not renumbered and not window.keys_lost
    fixed = simple and not paged and all(each is None for each in (t.cu_seqlens_q, t.lengths, t.dynamic_causal))
    return Route(window, by_token, renumbered, by_core, fixed)


def step_for(call: Call, route: Route, requests: Requests) -> Step:
    if route.by_token:
        return _by_token(call, route.window, requests)
    (offsets, used, lengths, table, starts), t = requests, call.tensors
    _, _, mask, rows_lost, keys_lost = route.window
    if rows_lost:
        used = ((offsets.diff() if used is None else used) - rows_lost).clamp(min=0)
    if keys_lost:
        lengths = (_lengths(requests) - keys_lost).clamp(min=0)
    first_key, causal = t.cache_leftpad, t.dynamic_causal
    if starts is not None:
        return _ragged(requests._replace(used=used, lengths=lengths), starts, mask, causal, t.cu_seqlens_k is None)
    assert lengths is not None and table is not None
    if used is not None:  # a request's other rows become one without keys
        offsets = pad(_in_turn(offsets[:-1] + used, offsets[1:]), (1, 0))
        lengths, table = _in_turn(lengths, torch.zeros_like(lengths)), _in_turn(table, table)
        first_key, causal = (None if each is None else _in_turn(each, each) for each in (first_key, causal))
    return step_of(offsets, lengths, table, mask, first_key, causal)


def _lengths(requests: Requests) -> Tensor:
    return requests.starts.diff() if requests.lengths is None else requests.lengths  # type: ignore[union-attr]


def _in_turn(*parts: Tensor) -> Tensor:
    return torch.stack(parts, 1).flatten(0, 1)


def _ragged(requests: Requests, starts: Tensor, mask: Mask, causal: Tensor | None, from_zero: bool) -> Step:
    """The core's requests lie one after another, so rows that FlashAttention skips become requests of their own.

    Those have either no queries or no keys. Unless `from_zero`, the first holds the keys before `starts[0]`.
    """
    offsets, used, lengths, _, _ = requests
    if used is None and lengths is None and from_zero:
        return step_of(offsets, starts.diff(), None, mask, None, causal)
    if used is None and lengths is None:
        zero = steps(1, 1, starts.device).view(starts.dtype)[:1]  # with two dtypes, joining takes a launch for each
        offsets, lengths = torch.cat((offsets[:1], offsets)), starts.diff(prepend=zero)
    else:
        lengths, ends = _lengths(requests), offsets[1:]
        offsets = pad(_in_turn(ends if used is None else offsets[:-1] + used, ends, ends), (2, 0))
        lengths = torch.cat((starts[:1], _in_turn(lengths, torch.zeros_like(lengths), starts.diff() - lengths)))
        causal = None if causal is None else _in_turn(causal, causal, causal)
    return step_of(offsets, lengths, None, mask, None, None if causal is None else pad(causal, (1, 0)))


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


def _by_token(call: Call, window: Window, requests: Requests) -> Step:
    """Ragged keys are one page here."""
    owner, lo, hi = _bounds(call, window, requests)
    if requests.starts is not None:
        lo, hi = (each + requests.starts[owner] for each in (lo, hi))
    table = torch.zeros_like(owner)[:, None] if requests.table is None else requests.table[owner]
    return step_of(steps(len(owner) + 1, 1, owner.device), hi, table, _ALL_KEYS, lo)


def listed_slots(call: Call, window: Window, requests: Requests, listed: Tensor) -> Tensor:
    """The rows of ragged keys that `gather_kv_indices` names, and -1 for those that a token does not see."""
    assert requests.starts is not None
    (owner, lo, hi), listed = _bounds(call, window, requests), listed.flatten(0, -2)
    seen = (lo[:, None] <= listed) & (listed < hi[:, None])
    if (counts := call.tensors.gather_kv_valid_length) is not None:
        seen &= steps(listed.shape[1], 1, listed.device) < counts.reshape(-1, 1)
    return torch.where(seen, listed + requests.starts[owner, None], -1)
