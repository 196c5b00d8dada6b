"""examples/engine.py gives the tokens of plain greedy decoding, and uses all that it says it does."""

import collections
import random
import runpy

import pytest
import torch
from support import ROOT
from support.models import load_smollm2
from support.tiny_models import tiny

import pagefold as pf

EXAMPLE = ROOT / "examples/engine.py"


@pytest.fixture
def seen(monkeypatch, transformers_inference):
    """Counts the graphs' replays, and the accepted drafts that lay off their tree's first branch and so had to move."""
    counts, replay, copy_slots = collections.Counter(), torch.cuda.CUDAGraph.replay, pf.copy_slots

    def counted_copy(caches, source, target):
        counts["moved"] += int((source != target).sum())
        copy_slots(caches, source, target)

    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: counts.update(["replays"]) or replay(graph))
    monkeypatch.setattr(pf, "copy_slots", counted_copy)
    return counts


def assert_greedy(model, requests):
    """One pass of eager attention over each whole text chooses each token of its answer."""
    for request in requests:
        text = torch.tensor([request.prompt + request.answer[:-1]], device=model.device)
        assert model(text, logits_to_keep=len(request.answer)).logits[0].argmax(1).tolist() == request.answer
        assert model.config.eos_token_id not in request.answer[:-1]
        assert len(request.answer) == request.most or request.answer[-1] == model.config.eos_token_id


def holders_of_pages(requests):
    return collections.Counter(page for request in requests for page in request.pages)


def test_a_tiny_model_under_arrivals_and_a_short_pool(device, seen, calls):
    model, draw = tiny(device=device, vocab_size=12, eos_token_id=None), random.Random(0)
    engine, requests, steps = runpy.run_path(str(EXAMPLE))["Engine"](model), [], []
    for cache in engine.caches:
        cache.k.fill_(torch.nan), cache.v.fill_(torch.nan)
    prefix = draw.choices(range(12), k=150)
    lengths = [
        (150, 9),
        (150, 0),
        (48, 0),
        (48, 0),
        (0, 1),
        (0, 400),
        (0, 380),
        (20, 30),
    ]  # of the prefix, and the rest
    arrivals = [prefix[:shared] + draw.choices(range(12), k=own) for shared, own in lengths]
    calls.clear()
    while arrivals or engine.waiting or engine.running:
        requests += [engine.submit(arrivals.pop(0), 20) for _ in arrivals[:2]]
        engine.step()
        running, has_room = engine.running, len(engine.running) < 4 and all(each.answer for each in engine.running)
        steps.append(
            {
                "shares pages": any(count > 1 for count in holders_of_pages(running).values()),
                "mixes trees with a prompt": {bool(each.tree) for each in running} == {False, True},
                "waits for pages": bool(engine.waiting) and has_room and not engine.admit(engine.waiting[0]),
            }
        )

    assert_greedy(model, requests)
    assert all(any(step[name] for step in steps) for name in steps[0]) and seen["moved"]
    expected = (len(steps), 0) if device == "cuda" else (0, len(steps) * len(engine.caches))
    assert (seen["replays"], calls["attend"]) == expected
    with pytest.raises(ValueError, match="at most 500 tokens"):
        engine.submit(prefix, 351)


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_smollm2(device, seen, monkeypatch):
    model, _ = load_smollm2()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: device == "cuda")
    example = runpy.run_path(str(EXAMPLE), run_name="__main__")
    requests, steps = example["requests"], example["steps"]

    assert_greedy(model.to(device), requests)
    assert holders_of_pages(requests[:4]).most_common(1)[0][1] == 4  # those that ran together
    assert seen["replays"] == (steps if device == "cuda" else 0) and seen["moved"]
    assert steps < max(len(request.answer) for request in requests)


def test_it_is_short():
    assert len(EXAMPLE.read_text().splitlines()) < 200
