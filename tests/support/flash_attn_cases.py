"""FlashAttention's documented meanings by brute force, a request at a time and with nothing of the core."""

import contextlib
import itertools
import math

import torch
from support.cases import assert_earned, indices


def cumulative(lengths, device="cpu", start=0):
    return indices([*itertools.accumulate(lengths, initial=start)], device)


def brute_force(q, k, v, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, **more):
    """`(out, lse, magnitude)` in float64, for `q [s_q, heads, dim]` and one request's keys and values.

    `sees` and `terms` are functions of the queries' positions `[s_q, 1]` and the keys', which hide and add.
    """
    q, k, v = (each.cpu().double() for each in (q, k, v))
    k, v = (side.repeat_interleave(q.shape[1] // k.shape[1], 1) for side in (k, v))
    i, j = torch.arange(len(q))[:, None] + len(k) - len(q), torch.arange(len(k))
    scores = torch.einsum("qhd,khd->hqk", q, k) * (q.shape[2] ** -0.5 if softmax_scale is None else softmax_scale)
    if softcap > 0:
        scores = softcap * torch.tanh(scores / softcap)
    if (slopes := more.pop("alibi_slopes", None)) is not None:
        scores -= slopes.cpu().double()[:, None, None] * (i - j).abs()
    if (terms := more.pop("terms", None)) is not None:
        scores += terms(i, j)
    left, right = window_size[0], 0 if causal else window_size[1]
    hidden = ((j < i - left) & (left >= 0)) | ((j > i + right) & (right >= 0))
    if (sees := more.pop("sees", None)) is not None:
        hidden = hidden | ~sees(i, j)
    if chunk := more.pop("attention_chunk", 0):
        hidden |= i // chunk != j // chunk
    scores = scores.masked_fill(hidden, -math.inf)
    lse = scores.logsumexp(2)
    if (sinks := more.pop("s_aux", None)) is not None:
        lse = torch.logaddexp(lse, sinks.cpu().double()[:, None])
    assert not more
    weights = (scores - lse[..., None]).exp().masked_fill(hidden, 0)
    return torch.einsum("hqk,khd->qhd", weights, v), lse.T, torch.einsum("hqk,khd->qhd", weights, v.abs())


def check(out, lse, requests, **options):
    """Results in upstream's layouts against `requests`, whose rows lie one after another.

    Each is `(q, k, v)`, and then perhaps options of its own.
    """
    assert lse.is_contiguous() and lse.shape == (*out.shape[:-3], out.shape[-2], out.shape[-3])
    results = (brute_force(q, k, v, **options, **(own[0] if own else {})) for q, k, v, *own in requests)
    expected = (torch.cat(parts) for parts in zip(*results, strict=True))
    assert_earned(out.flatten(0, -3).cpu(), lse.mT.flatten(0, -2).cpu(), *expected, out.dtype)


def rotated(x, cos, sin, positions, interleaved):
    """`x [s, heads, dim]` with each pair as a complex number, turned in float64."""
    pairs = cos.shape[1]
    real, imaginary = torch.arange(2 * pairs).view(-1, 2).T if interleaved else torch.arange(2 * pairs).view(2, -1)
    result, turn = x.cpu().double().clone(), torch.complex(cos.cpu().double(), sin.cpu().double())[positions, None]
    turned = torch.complex(result[..., real], result[..., imaginary]) * turn
    result[..., real], result[..., imaginary] = turned.real, turned.imag
    return result.to(x.dtype)


def maker(device="cpu", dtype=torch.float16, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return lambda *shape: torch.randn(shape, generator=generator).to(device, dtype)


def angles(positions, pairs, device="cpu", dtype=torch.float16):
    """Cosines and sines in sixteenths, so that a float32 rotation of 16-bit values is all but exact."""
    angle = 3 * torch.randn(positions, pairs, generator=torch.Generator().manual_seed(1))
    return [((16 * each).round() / 16).to(device, dtype) for each in (angle.cos(), angle.sin())]


@contextlib.contextmanager
def threads(count):
    """With one, the CPU has no reason to split keys."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
