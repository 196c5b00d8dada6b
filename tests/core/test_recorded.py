"""Every kernel on q, k and v recorded from a real model, whose outliers random data lacks. See models.py."""

import itertools
import math

import pytest
import torch
from support.cases import FP8, Case
from support.models import RECORDED_LAYERS, load_recording

import pagefold as pf

PAGE = 16
FORMATS = {
    "bf16": (torch.bfloat16, torch.bfloat16),
    "fp16": (torch.float16, torch.float16),
    "fp32": (torch.float32, torch.float32),
    "e4m3": (torch.bfloat16, torch.float8_e4m3fn),
    "e5m2": (torch.float16, torch.float8_e5m2),
}


@pytest.fixture(scope="module")
def recording():
    return load_recording()


def recorded_case(states, requests, device, dtype, kv_dtype):
    """`(query_len, seq_len)` requests that are all prefixes of the recording, and so share its shuffled pages."""
    q, k, v = (side.to(device, dtype) for side in states)
    pages = torch.randperm(len(k) // PAGE + 1, generator=torch.Generator().manual_seed(0)).to(device)
    pool = torch.full((2, len(pages), PAGE, *k.shape[1:]), math.nan).to(kv_dtype).to(device)
    scales = {}
    if kv_dtype in FP8:  # each head's largest value gets the largest code
        largest = torch.finfo(kv_dtype).max
        scales = {name: side.float().abs().amax((0, 2)) / largest for name, side in (("k_scale", k), ("v_scale", v))}
    cache = pf.Cache(*pool, **scales)
    keys = torch.arange(max(seq_len for _, seq_len in requests), device=device)
    slots = pages[keys // PAGE] * PAGE + keys % PAGE
    pf.append(cache, k[keys], v[keys], slots)
    for stored, given, name in ((cache.k, k, "k_scale"), (cache.v, v, "v_scale")):
        scale, info = scales[name][:, None] if scales else 1.0, torch.finfo(kv_dtype)
        error = (stored.float().flatten(0, 1)[slots] * scale - given[keys].float()).abs()
        assert (error <= 0.501 * info.eps * (given[keys].float().abs() + info.tiny * scale) * bool(scales)).all()

    offsets = torch.tensor([0, *itertools.accumulate(query_len for query_len, _ in requests)], device=device)
    seq_lens = torch.tensor([seq_len for _, seq_len in requests], device=device)
    queries = torch.cat([q[seq_len - query_len : seq_len] for query_len, seq_len in requests])
    return Case(queries, cache, pf.Batch(offsets, seq_lens, pages.repeat(len(requests), 1)), pf.Mask())


def test_the_recording_has_outliers(recording):
    """Among this many normal values, none lies six standard deviations out."""
    for side in range(3):
        assert max(states[side].abs().max() / states[side].std() for states in recording.values()) > 6


@pytest.mark.parametrize("phase", ["prefill", "decode"])
@pytest.mark.parametrize("kind", FORMATS)
def test_matches_the_reference(target, recording, kind, phase, force_splits):
    length = 40 if target.interpreted else len(recording[0][0])
    decodes = [(1, length)] if target.interpreted else [(1, seq_len) for seq_len in range(length, 0, -23)]
    requests = decodes if phase == "decode" else [(length, length), (7, length - 3)]
    for layer in RECORDED_LAYERS[2:3] if target.interpreted else RECORDED_LAYERS:
        case = recorded_case(recording[layer], requests, target.device, *FORMATS[kind])
        for splits in (None, 3) if phase == "decode" else (None,):
            force_splits(splits)
            try:
                case.check(case.run(case.plan(max_query_len=requests[0][0])))
            except AssertionError as error:
                error.add_note(f"layer {layer}, splits {splits}")
                raise
