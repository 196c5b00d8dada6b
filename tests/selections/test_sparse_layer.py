"""The layers of examples/deepseek_layer.py, in chunks over paged caches, against transformers in one pass."""

import runpy

import pytest
import torch
from support import ROOT

import pagefold as pf
from pagefold.reference._masks import visibility

pytest.importorskip("transformers.models.deepseek_v4")

EXAMPLE = str(ROOT / "examples/deepseek_layer.py")
V4 = ["V4 sliding_attention", "V4 compressed_sparse_attention", "V4 heavily_compressed_attention"]
LENGTH = 48
ENDS = [(13, 0), (30, 7), (45, 29), (46, 46), (47, 47), (48, 48)]


def in_one_pass(layer, hidden, images):
    """transformers knows no images, so the window's mask comes from the reference's predicates."""
    positions, module = torch.arange(LENGTH)[None], layer.module
    if not hasattr(module, "sinks"):
        seen, rope = positions <= positions.T, layer.rope(hidden, positions)
    else:
        distance = positions.T - positions
        seen = (distance >= 0) & (distance < module.sliding_window)
        rope = {module.rope_layer_type: layer.rope(hidden, positions, module.rope_layer_type)}
    if images is not None:
        batch = pf.Batch(torch.tensor([0, LENGTH, 2 * LENGTH]), torch.tensor([LENGTH] * 2), spans=images)
        rows = [range(LENGTH), range(LENGTH, 2 * LENGTH)]
        seen = torch.stack([visibility(batch, layer.mask, r, rows[r], LENGTH, slice(None))[0] for r in (0, 1)])
    mask = torch.where(seen, 0.0, -torch.inf).expand(2, LENGTH, LENGTH)[:, None]
    return module(hidden, position_embeddings=rope, position_ids=positions.expand(2, -1), attention_mask=mask)[0]


@pytest.mark.parametrize(("name", "image"), [*((name, None) for name in [*V4, "V3.2"]), (V4[1], (15, 26))])
def test_a_layer_matches_transformers(device, name, image):
    example = runpy.run_path(EXAMPLE)
    torch.manual_seed(1)
    layer, hidden = example["tiny_layers"]("cpu")[name], torch.randn(2, LENGTH, 32)
    images = image and torch.tensor([[image], [(0, 0)]])
    expected = in_one_pass(layer, hidden, images)
    if image:
        assert (expected - in_one_pass(layer, hidden, None))[0, slice(*image)].abs().amax(1).min() > 1e-3

    layer = type(layer)(layer.module.to(device))
    out = example["serve"](layer, hidden.to(device), ENDS, image and images.to(device))
    torch.testing.assert_close(out.cpu(), expected, rtol=0, atol=2e-5 * expected.abs().max().item())


def test_the_example_runs(capsys):
    runpy.run_path(EXAMPLE, run_name="__main__")
    printed = capsys.readouterr().out
    assert printed.count("gave [2, 48, 32]") == 4 and "nan" not in printed
