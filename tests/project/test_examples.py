"""The examples run, and give what plain attention gives."""

import itertools
import runpy

import torch
from support import ROOT
from support.models import smollm2_tokenizer

import pagefold as pf

EXAMPLES = ROOT / "examples"


def evicting_attention(example, ends, kept_keys):
    """For transformers: all steps in one pass, with evicted keys masked. `kept_keys` is by layer, then by eviction."""

    def attend(module, q, k, v, *_, **__):
        q, keys, values = q[0].unflatten(0, (k.shape[1], -1)), k[0], v[0]
        positions, evictions, outs = torch.arange(keys.shape[1]), iter(kept_keys[module.layer_idx]), []
        held, scores = torch.zeros(keys.shape[:2], dtype=torch.bool), torch.zeros(keys.shape[:2])
        for start, end in itertools.pairwise(ends):
            if held[0].sum() + end - start > example["CAPACITY"]:
                places = torch.cdist(next(evictions).transpose(0, 1).cpu(), keys).argmin(2)
                kept, is_old = torch.zeros_like(held).scatter(1, places, True), positions < start - example["RECENT"]
                assert (
                    (kept.sum(1) == example["KEPT"]).all() and (kept <= held).all() and (kept == held)[:, ~is_old].all()
                )
                lightest_kept = scores.where(kept & is_old, torch.inf).amin(1)
                assert (scores.where(held & ~kept, 0).amax(1) <= 1.001 * lightest_kept).all()
                held = kept
            held[:, start:end] = True
            seen = held[:, None, None] & (positions <= positions[start:end, None])
            weights = (q[:, :, start:end] @ keys[:, None].mT * module.scaling).where(seen, -torch.inf).softmax(3)
            scores = scores * example["DECAY"] ** (end - start) + weights.sum((1, 2))
            outs.append((weights @ values[:, None]).flatten(0, 1))
        return torch.cat(outs, 1).transpose(0, 1)[None], None

    return attend


@torch.no_grad()
def test_eviction_drops_the_lightest_keys_and_the_answer_comes_from_the_rest(monkeypatch, capsys):
    smollm2_tokenizer()  # skips where the model cannot be had
    from transformers import AttentionInterface

    appended, append = [], pf.append
    monkeypatch.setattr(pf, "append", lambda cache, k, *rest: appended.append(k) or append(cache, k, *rest))
    example = runpy.run_path(str(EXAMPLES / "evict_keys.py"), run_name="__main__")
    model, prompt, answer = example["model"].cpu(), example["prompt"], example["answer"]
    assert "Margaret" in capsys.readouterr().out

    layers, tokens = model.config.num_hidden_layers, prompt + answer[:-1]
    kept_keys = [[k for k in appended[layer::layers] if len(k) == example["KEPT"]] for layer in range(layers)]
    assert len(kept_keys[0]) == 3  # two within the prompt, and one within the answer
    ends = [*range(0, len(prompt), example["CAPACITY"] - example["KEPT"]), *range(len(prompt), len(tokens) + 1)]
    AttentionInterface.register("evicting", evicting_attention(example, ends, kept_keys))
    logits = model(torch.tensor([tokens]), use_cache=False, logits_to_keep=len(answer)).logits
    assert logits[0].argmax(1).tolist() == answer
