"""`pagefold race` in the real SGLang."""

import json
import subprocess
import sys

import pytest
from support.sglang_engine import OPTIONS, environment, needs_sglang
from support.vllm_models import TINY

pytestmark = needs_sglang


def race(folder, **settings):
    (folder / "config.json").write_text(
        json.dumps(TINY | {"model_type": "llama", "architectures": ["LlamaForCausalLM"]})
    )
    settings = OPTIONS | {"load_format": "dummy", "skip_tokenizer_init": True, "context_length": 128} | settings
    settings["attention_backend"] = "torch_native"  # which pagefold's engine replaces
    options = ["--jobs", "2x50+3,long", "--together", *(f"--set={name}={value}" for name, value in settings.items())]
    variables = environment(folder)
    del variables["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"]  # each engine makes its own
    command = [sys.executable, "-m", "pagefold", "race", folder, "--engine", "sglang", *options]
    return subprocess.run(command, capture_output=True, text=True, env=variables, start_new_session=True)


def test_a_race_prints_a_row_for_each_job_that_fits(tmp_path):
    result = race(tmp_path, log_level="info")
    assert result.returncode == 0, result.stderr[-4000:]
    _, _, row = result.stdout.splitlines()
    _, job, stock, ours, lead = (cell.strip() for cell in row.strip("|").split("|"))
    assert job == "2x50+3, s"
    assert float(lead.removesuffix("x")) == pytest.approx(float(stock) / float(ours), abs=0.01, rel=0.03)
    assert "too short for long" in result.stderr and result.stderr.count("pagefold runs decode") == 1


def test_a_setting_that_sglang_refuses_is_named(tmp_path):
    result = race(tmp_path, context_length=100000)
    assert result.returncode == 2 and not result.stdout
    assert "pagefold did not start" in result.stderr and "context_length (100000)" in result.stderr
