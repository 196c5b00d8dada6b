"""The examples run, and give what plain attention gives."""

import ast
import re
import runpy

import torch
from support import ROOT
from torch.nn.functional import scaled_dot_product_attention

EXAMPLES = ROOT / "examples"


def logits_alone(example, tokens):
    """The example's model on one whole request, with no cache."""
    model, kv_heads = example["model"], example["KV_HEADS"]
    hidden = model.token.weight[tokens] + model.position.weight[: len(tokens)]
    for layer in model.layers:
        qkv = layer(hidden).unflatten(1, (-1, example["DIM"])).transpose(0, 1)[None].double()
        q, k, v = qkv.split([example["HEADS"], kv_heads, kv_heads], dim=1)
        out = scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        hidden = hidden + out[0].transpose(0, 1).flatten(1).float()
    return model.head(hidden)


@torch.no_grad()
def test_continuous_batching_equals_each_request_alone(capsys):
    example = runpy.run_path(str(EXAMPLES / "continuous_batching.py"), run_name="__main__")

    for request, (_, prompt, answer) in zip(example["requests"], example["workload"], strict=True):
        assert len(request.tokens) == prompt + answer
        assert request.tokens[prompt:] == logits_alone(example, request.tokens[:-1]).argmax(-1)[prompt - 1 :].tolist()
    steps = [ast.literal_eval(found) for found in re.findall(r"new tokens (.*)", capsys.readouterr().out)]
    assert any(1 in step and max(step) > 1 for step in steps), "no step mixed prefill with decode"
    assert sum(len(request.pages) for request in example["requests"]) > example["PAGES"], "no page was used twice"
