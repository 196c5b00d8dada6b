"""`pagefold race`, as far as it needs no engine. tests/engines/test_*_race.py run it."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import Mock

import pytest

from pagefold._tools.cli import race
from pagefold._tools.cli.main import main
from pagefold._tools.race import engine, shapes
from pagefold._tools.race.jobs import JOBS, Job, job_named


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--jobs", "chat,4x0+1"], "--jobs has '4x0+1': pass one-user, "),
        (["--set", "max_num_seqs"], "--set max_num_seqs: pass NAME=VALUE"),
        (["--stock", "fp8"], "--stock fp8: pass NAME=VALUE"),
        (["--rounds", "0"], "--rounds 0: pass at least 1"),
        (["--together"], "--set kv_cache_memory_bytes=N"),
        (["--together", "--engine", "sglang"], "--set max_total_tokens=N"),
    ],
)
def test_a_bad_option_is_refused_before_any_engine_starts(options, message, capsys):
    assert main(["race", "llama-8b", *options]) == 2
    assert message in capsys.readouterr().err


def test_prompts_share_only_their_prefix():
    first, second = Job(2, 50, 1, shared=30).prompts(random.Random(0), 1000)
    assert (len(first), first[:30] == second[:30], first[30:] == second[30:]) == (80, True, False)
    assert job_named("16x2048+128") == Job(16, 2048, 128)
    assert job_named("8x16000+200:cached") == JOBS["long-decode"]


def test_stock_may_have_settings_of_its_own(monkeypatch):
    started = {}

    def start(_, on_pagefold, arguments):
        started[on_pagefold] = arguments
        return 0

    monkeypatch.setattr(race, "ProcessPoolExecutor", lambda *_: ThreadPoolExecutor(1))
    monkeypatch.setattr(race, "engine", Mock(start=start, KINDS=engine.KINDS))
    monkeypatch.setattr(race, "importlib", Mock())  # finds vLLM
    main(["race", "mine", "--stock", "kv_cache_dtype=fp8", "--set", "kv_cache_dtype=nvfp4", "--set", "seed=1"])
    common = {"model": "mine", "seed": 1}
    assert started == {False: common | {"kv_cache_dtype": "fp8"}, True: common | {"kv_cache_dtype": "nvfp4"}}


def test_what_pagefold_refuses_is_known_before_stock_runs(monkeypatch, capsys):
    start = Mock(side_effect=ValueError("pagefold did not start"))
    monkeypatch.setattr(race, "ProcessPoolExecutor", lambda *_: ThreadPoolExecutor(1))
    monkeypatch.setattr(race, "engine", Mock(start=start, KINDS=engine.KINDS))
    monkeypatch.setattr(race, "importlib", Mock())
    assert main(["race", "sparse-mla-1b", "--engine", "sglang"]) == 2 and "did not start" in capsys.readouterr().err
    assert [call.args[1] for call in start.call_args_list] == [True]


def test_a_stream_is_timed_from_each_arrival_and_a_batch_to_its_end():
    arrivals, outputs = [0.0, 1.0, 2.0], [[0.1, 0.2], [1.2, 1.5], [2.3, 2.8]]
    assert JOBS["chat"].figures(arrivals, outputs) == {"s": 2.8}
    figures = JOBS["arrivals"].figures(arrivals, outputs)
    assert list(figures.values()) == pytest.approx([200, 298, 300, 496])


def test_a_drafting_shape_has_a_head_of_one_layer(tmp_path):
    model, (vllm, sglang) = shapes.model_named("llama-8b-eagle", tmp_path), engine.KINDS.values()
    head = vllm.arguments(model)["speculative_config"]["model"]
    assert head == sglang.arguments(model)["speculative_draft_model_path"]
    assert json.loads(Path(head, "config.json").read_text())["num_hidden_layers"] == 1
    assert sglang.arguments(shapes.model_named("mine", tmp_path)) == {"model_path": "mine"}
