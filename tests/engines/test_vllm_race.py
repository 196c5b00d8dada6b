"""`pagefold race` in the real engine."""

import json
import subprocess
import sys

import pytest
import torch

pytest.importorskip("vllm")

CONFIG = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 256,
}


def race(folder, *settings):
    (folder / "config.json").write_text(json.dumps(CONFIG))
    settings += "load_format=dummy", "skip_tokenizer_init=True", "enforce_eager=True", "kv_cache_memory_bytes=100000000"
    options = ["--jobs", "2x50+3,long", "--together", *(f"--set={each}" for each in settings)]
    return subprocess.run([sys.executable, "-m", "pagefold", "race", folder, *options], capture_output=True, text=True)


def test_a_race_prints_a_row_for_each_job_that_fits(tmp_path):
    result = race(tmp_path, "attention_backend=" + ("FLASH_ATTN" if torch.cuda.is_available() else "CPU_ATTN"))
    assert result.returncode == 0, result.stderr
    _, _, row = result.stdout.splitlines()
    _, job, stock, ours, lead = (cell.strip() for cell in row.strip("|").split("|"))
    assert job == "2x50+3, s"
    assert float(lead.removesuffix("x")) == pytest.approx(float(stock) / float(ours), rel=0.03)
    assert "too short for long" in result.stderr


def test_a_setting_that_vllm_refuses_is_named(tmp_path):
    result = race(tmp_path, "max_model_len=100000")
    assert result.returncode == 2 and not result.stdout and "Traceback" not in result.stderr
    assert "pagefold did not start" in result.stderr and "max_model_len (100000)" in result.stderr
