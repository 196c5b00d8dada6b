"""`pagefold bench --model`: the rows that a configuration gives, and that they run."""

import json

import pytest
import torch

from pagefold._tools.bench import ceilings, model_layers, model_rows, timing
from pagefold._tools.bench.workload import Group
from pagefold._tools.cli.main import main

transformers = pytest.importorskip("transformers")


def rows_of(name, ranks=1, kv_dtype=None):
    if name not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {name}")
    return model_rows.rows_of(model_layers.read(name), "gpu", ranks, kv_dtype)[0]


@pytest.fixture
def bench(capsys, monkeypatch):
    monkeypatch.setattr(timing, "COLD_BYTES", 4)
    monkeypatch.setattr(ceilings, "measure", lambda _, dtypes: ceilings.Ceilings(1e9, dict.fromkeys(dtypes, 1e10)))
    small = {"decode": (Group(2, 1, 300),), "prefill": (Group(1, 20, 200),)}
    monkeypatch.setitem(model_rows._STEPS, "cpu", small)
    return lambda *given: (main(["bench", "--device", "cpu", "--peers", "none", *map(str, given)]), capsys.readouterr())


@pytest.mark.parametrize(
    ("name", "ranks", "shapes"),
    [
        ("mistral", 4, ["8/2x128-window4096"]),
        ("phi3", 1, ["32/32x96"]),
        ("falcon", 1, ["71/1x64"]),
        ("gpt_neo", 1, ["16/16x128", "16/16x128-window256"]),
        ("recurrent_gemma", 1, ["10/10x256-window2048"]),
        ("jamba", 1, ["32/8x128"]),
        ("llama4", 8, ["5/1x128"]),
        ("qwen3_5", 8, ["2/1x256"]),
        ("gemma4", 1, ["8/4x256-window512", "8/4x512"]),
        ("gpt_oss", 4, ["16/2x64-window128", "16/2x64"]),
        ("mimo_v2_flash", 1, ["64/4x192v128", "64/8x192v128-window128"]),
        ("inkling_text", 1, ["64/16x128-window512", "64/8x128"]),
        ("kimi_linear", 4, ["mla-8/1x576v512"]),
        ("mistral4", 1, ["mla-32/1x320v256"]),
        ("deepseek_v32", 8, ["sparse-16/1x576v512-top2048"]),
        ("deepseek_v4", 1, ["sparse-64/1x512-window128-ratio128", "sparse-64/1x512-window128-ratio4-top512"]),
    ],
)
def test_each_kind_of_layer_has_four_rows(name, ranks, shapes):
    rows = rows_of(name, ranks)
    assert [row.name for row in rows[::4]] == [f"decode-{shape}" for shape in shapes]
    assert [row.name.partition("-")[0] for row in rows] == ["decode", "drafts", "prefill", "mixed"] * len(shapes)


def test_mla_expands_its_prompts_and_absorbs_the_rest():
    decode, _, prefill, mixed = rows_of("deepseek_v3", 8, torch.float8_e4m3fn)
    assert (decode.heads, decode.latent, decode.kv_dtype) == ((16, 1, 576, 512), True, torch.float8_e4m3fn)
    assert (prefill.heads, prefill.latent, prefill.kv_dtype, prefill.page_size) == (
        (16, 16, 192, 128),
        False,
        None,
        None,
    )
    assert mixed.latent and mixed.max_query_len == 128


def test_fp8_rows_of_several_tokens_are_also_timed_with_fp8_arithmetic():
    rounded = [row.name for row in rows_of("llama", 8, torch.float8_e4m3fn) if row.fp8_arithmetic]
    assert rounded == [f"{step}-4/4x128-arithmetic" for step in ("prefill", "mixed")]


@pytest.mark.parametrize("name", ["gpt_oss", "deepseek_v3", "deepseek_v4"])
def test_the_rows_are_checked_and_timed(bench, tmp_path, name):
    transformers.AutoConfig.for_model(name).save_pretrained(tmp_path)
    given = tmp_path / "config.json" if name == "gpt_oss" else tmp_path
    status, output = bench("--model", given, "--tp", 8, "--kv-dtype", "fp8_e4m3", "--json", tmp_path / "run.json")
    rows = json.loads((tmp_path / "run.json").read_text())["rows"]
    assert status == 0 and len(rows) == (2 if name == "deepseek_v3" else 4), output
    assert all(row["pagefold"]["status"] == "ok" and row["name"] in output.out for row in rows)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_configuration_reads_alike_in_any_encoding_and_by_its_architecture(tmp_path, encoding):
    for name, change in (
        ("nemotron_h", {}),
        ("deepseek_v3", {"model_type": "kimi_k2", "auto_map": {"AutoConfig": "a.B"}}),
    ):
        settings = json.loads(transformers.AutoConfig.for_model(name).to_json_string()) | change
        (tmp_path / "config.json").write_text(
            json.dumps(settings | {"architectures": ["DeepseekV3ForCausalLM"]}), encoding
        )
        assert model_layers.read(str(tmp_path)) == model_layers.read(name)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"model_type": "unheard_of"}, "does not know: write its shapes"),
        ({"num_attention_heads": 0}, "^--model "),
        ({"head_dim": -1}, "correct its configuration"),
        ({"num_key_value_heads": 5}, "correct its configuration"),
    ],
)
def test_a_bad_configuration_is_blamed(tmp_path, change, said):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3"} | change))
    with pytest.raises(ValueError, match=said):
        model_layers.read(str(tmp_path))


def test_layers_without_a_row_are_named(bench, tmp_path):
    transformers.Llama4TextConfig(attention_chunk_size=64).save_pretrained(tmp_path)
    status, output = bench("decode-*", "--model", tmp_path, "--tp", 8)
    assert status == 0 and "No row stands for this model's layers of chunked_attention" in output.err


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("--model llama --tp 5", "--tp 5: 32 query and 32 KV heads do not divide"),
        ("--model llama --tp 0", "--tp 0: pass at least 1"),
        ("--tp 2", "--tp 2 describes a model: add --model"),
        ("--model llama --suite indexer", "leave out --suite"),
        ("--model mamba2", "has no attention"),
        ("--model whisper", "is no decoder of text"),
        ("--model deepseek_v32 --kv-dtype fp8_e5m2", "has no packed format"),
        ("--model deepseek_v3 --kv-dtype nvfp4", "a latent cache takes only"),
        ("--model llama --kv-dtype int8", '--kv-dtype int8: pass "fp8_e4m3" or'),
        ("--model {}", "was not read"),
        ("--model {} --json {}/config.json", "names the model's configuration"),
    ],
)
def test_bad_arguments_are_named(bench, tmp_path, arguments, said):
    (tmp_path / "config.json").write_text("{")
    status, output = bench(*(word.format(tmp_path) for word in arguments.split()))
    assert status == 2 and said in output.err and (tmp_path / "config.json").read_text() == "{"
