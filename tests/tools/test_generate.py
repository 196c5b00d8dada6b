"""The generate command."""

import io
import os
import re
import subprocess
import sys

import pytest
import torch
from support.models import smollm2_tokenizer

from pagefold._tools.cli import generate
from pagefold._tools.cli.main import main


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    """The folder of a random model with a context of 32, and a byte tokenizer with no chat template."""
    transformers = pytest.importorskip("transformers")
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    folder = tmp_path_factory.mktemp("model")
    vocabulary = {piece: index for index, piece in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 64, "max_position_embeddings": 32}
    config = transformers.LlamaConfig(
        **sizes, num_hidden_layers=2, num_attention_heads=2, initializer_range=0.2, eos_token_id=None
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return str(folder)


@pytest.fixture
def run(capsys):
    def run(*arguments, status=0):
        capsys.readouterr()
        assert main(["generate", *arguments]) == status
        return capsys.readouterr()

    return run


def test_smollm2_answers_prompts_in_order(run):
    smollm2_tokenizer()
    first, second = "What is the capital of France?", "What is the capital of Japan? Answer briefly."
    out, err = run(first, second, "--max-new-tokens", "12", "--dtype", "float32")
    assert re.fullmatch(
        rf"==> {re.escape(first)} <==\n.*Paris.*\n\n==> {re.escape(second)} <==\n.*Tokyo.*\n", out, re.S
    )
    assert re.search(r"prefill: \d+ tokens .* tokens/s\ndecode: +\d+ tokens .* tokens/s\nkernel: +(cpu|triton): ", err)


def test_the_text_is_the_models_own(run, tiny_model, device):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer, model = AutoTokenizer.from_pretrained(tiny_model), AutoModelForCausalLM.from_pretrained(tiny_model)

    def answer(prompt):
        tokens = model.generate(torch.tensor([tokenizer.encode(prompt)]), max_new_tokens=20)
        return tokenizer.decode(tokens[0, -20:])

    options = ("--model", tiny_model, "--device", device, "--max-new-tokens", "20")
    out, err = run("hello", *options)
    assert out == answer("hello") + "\n"
    assert "prefill: 5 tokens" in err and "decode:  19 tokens" in err
    assert f"kernel:  {'cpu' if device == 'cpu' else 'triton'}: " in err
    assert run("a", "and more", *options).out == f"==> a <==\n{answer('a')}\n\n==> and more <==\n{answer('and more')}\n"


@pytest.mark.parametrize(
    ("name", "format"),
    [("FP8_e4m3", "float8_e4m3fn"), ("bfloat16/nvfp4", "bfloat16/nvfp4"), ("nvfp4", "nvfp4"), (None, "float32")],
)
def test_the_cache_has_the_format_asked_for(run, tiny_model, on_call, name, format):
    seen = set()
    on_call(lambda call: hasattr(call, "pool") and seen.add(call.pool.format.name))
    run("hi", "--model", tiny_model, "--max-new-tokens", "2", *(("--cache-format", name) if name else ()))
    assert seen == {format}


def test_a_character_is_streamed_once_it_is_whole(tiny_model, capsys):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    printer, pieces = generate._Printer(tokenizer, ["prompt"], stops=[]), []
    printer.put(torch.zeros(1, 1))
    for token in tokenizer.encode("a€b"):
        printer.put(torch.tensor([token]))
        pieces.append(capsys.readouterr().out)
    assert pieces == ["a", "", "", "€", "b"]


def test_a_seed_repeats_sampling(run, tiny_model):
    first, again, other = (run("hi", "--model", tiny_model, "--temperature", "1", "--seed", s).out for s in "112")
    assert first == again != other


def test_the_context_bounds_prompt_and_answer(run, tiny_model):
    assert "32 tokens but the model's context holds 32" in run("x" * 32, "--model", tiny_model, status=2).err
    err = run("x" * 31, "--model", tiny_model).err
    assert "room for 1 new" in err and "decode:" not in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["hi", " "], "prompt 2 is empty"),
        (["hi", "caf\udce9"], "prompt 2 is not valid"),
        (["hi", "--max-new-tokens", "0"], "--max-new-tokens 0"),
        (["hi", "--temperature", "-1"], "--temperature -1"),
        (["hi", "--temperature", "nan"], "--temperature nan"),
        (["hi", "--seed", "-1"], "--seed -1"),
        (["hi", "--cache-format", "int4"], "--cache-format int4: pass one of"),
        (["hi", "--cache-format", "nvfp4/nvfp4/nvfp4"], "or two of them as K/V"),
        (["hi", "--cache-format", "float16/bfloat16"], "--cache-format="),
        (["hi", "--device", "cuda:99"], "--device cuda:99"),
    ],
)
def test_bad_options_are_named(run, arguments, message):
    out, err = run(*arguments, status=2)
    assert not out and message in err


def test_no_character_is_lost_to_the_locale(tiny_model, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), encoding="ascii"))
    assert main(["generate", "café", "hi", "--model", tiny_model, "--max-new-tokens", "2"]) == 0
    assert sys.stdout.buffer.getvalue().startswith("==> café <==\n".encode())


def test_a_reader_that_leaves_ends_the_command_quietly(run, tiny_model, monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe)
        assert "pipe" not in run("a", "b", "--model", tiny_model, status=141).err


def test_a_missing_model_is_named(run, tiny_model, tmp_path):
    for folder in (tmp_path, tmp_path / "absent"):
        err = run("hi", "--model", str(folder), status=2).err
        assert f"--model {folder} cannot be loaded" in err and err.count("\n") == 1


def test_without_transformers_the_extra_is_named():
    program = (
        "import sys; sys.modules['transformers'] = None; from pagefold._tools.cli.main import main; sys.exit(main())"
    )
    result = subprocess.run([sys.executable, "-c", program, "generate", "hi"], capture_output=True, text=True)
    assert result.returncode == 2 and "pagefold[transformers]" in result.stderr
