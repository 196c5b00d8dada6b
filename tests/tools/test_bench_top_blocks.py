"""The benchmark's rows for `top_blocks`, at a small size."""

import math

import pytest
import torch

from pagefold._tools.bench.top_blocks import plain
from pagefold._tools.bench.top_blocks.row import MODELS, Row


@pytest.mark.parametrize("model", MODELS, ids=lambda model: model.name)
def test_right_answers_pass_and_wrong_ones_do_not(model):
    model = model._replace(k=5, page_size=8)
    contest = Row("", model, 2, 3, 24 * model.block_size).contest(torch.bfloat16, torch.device("cpu"))
    for call in (plain.PEERS[0].prepare("torch", contest.problem), contest.ours):
        ids = call.answer(call.run(0))
        assert contest.error(ids) < contest.tolerance < contest.error(ids.roll(3, 0))
    for column, block in [(0, -1), (-1, 24), (0, ids[..., 1])]:
        wrong = ids.clone()
        wrong[..., column] = block
        assert contest.error(wrong) == math.inf
