"""Workload files, and the work that their rows are credited with."""

from dataclasses import replace

import pytest
import torch
from support.cases import decoded

from pagefold._tools.bench import workload_file
from pagefold._tools.bench.problem import Problem
from pagefold._tools.bench.workload import Group, Heads, Workload

TEXT = """# Größen
[cpu.chat]
heads = [8, 2, 64, 32]
requests = [[3, 1, 700], [1, 20, 400]]
page_size = 32
window = 200
spans = [2, 50, 300]
kv_dtype = "fp8_e4m3"
shared_prefix = 64

[gpu."llama-3.1"]
kind = "ragged"
layout = "head-major"
heads = [1, 1, 8, 8]
requests = [[1, 2, 3]]
"""
CHAT_GROUPS, CHAT_SPANS = (Group(3, 1, 700), Group(1, 20, 400)), ((100, 150), (400, 450))
SUITE = {
    "cpu": [Workload("chat", Heads(8, 2, 64, 32), CHAT_GROUPS, 32, 200, CHAT_SPANS, torch.float8_e4m3fn, 64)],
    "gpu": [Workload("llama-3.1", Heads(1, 1, 8, 8), (Group(1, 2, 3),), page_size=None, head_major=True)],
}


def load(tmp_path, content):
    path = tmp_path / "rows.toml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return workload_file.load(path)


@pytest.mark.parametrize(
    "content",
    [
        TEXT,
        TEXT.upper(),
        TEXT.replace("\n", "\r\n"),
        TEXT.replace("\n", "\r"),
        TEXT.replace(" ", "\N{NO-BREAK SPACE}"),
        TEXT.encode("utf-8-sig"),
    ],
    ids=["plain", "upper-case", "crlf", "cr", "pasted-spaces", "bom"],
)
def test_every_spelling_gives_the_same_rows(tmp_path, content):
    assert load(tmp_path, content) == SUITE


@pytest.mark.parametrize(("encoding", "place"), [("cp1252", "0xe9 in line 2"), ("utf-16", "0xff in line 1")])
def test_a_name_is_read_from_utf_8_and_never_garbled(tmp_path, encoding, place):
    text = '# mine\r\n[cpu."café"]\r\nheads = [1, 1, 8, 8]\r\nrequests = [[1, 2, 3]]'
    assert load(tmp_path, text)["cpu"][0].name == "café"
    with pytest.raises(ValueError, match=rf"rows\.toml is not UTF-8 \(byte {place}\): save it as UTF-8"):
        load(tmp_path, text.encode(encoding))


@pytest.mark.parametrize(
    ("key", "value", "remedy"),
    [
        ("windwo", "4", "did you mean window?"),
        ("window", "0", "a whole number from 1"),
        ("window", "true", "a whole number from 1"),
        ("page_size", '"16"', "a whole number from 1"),
        ("warm", '"yes"', "true or false"),
        ("kind", '"dense"', '"paged" or "ragged"'),
        ("layout", '"HND"', '"token-major" or "head-major"'),
        ("layout", '"vllm"', "needs pages, and a kv_dtype of int8_per_token or fp8_per_token or nvfp4"),
        ("kv_dtype", '"int8"', '"fp8_e4m3" or "fp8_e5m2"'),
        ("kv_dtype", '"nvfp4/bf16"', 'or "nvfp4", or two of them as "K/V"'),
        ("heads", "[8, 2, 64]", "[query heads, KV heads, key width, value width]"),
        ("heads", "[8, 3, 64, 64]", "a multiple of the 3 KV heads"),
        ("heads", "[8, 2, 1024, 64]", "keep keys to 576"),
        ("requests", "[]", "[[count, query_len, seq_len], ...]"),
        ("requests", "[1, 1, 40]", "[[count, query_len, seq_len], ...]"),
        ("requests", "[[1, 1.5, 40]]", "whole numbers"),
        ("requests", "[[1, 50, 40]]", "at least 50"),
        ("spans", "[2, 50, 10]", "overlap"),
        ("spans", "[2, 50, 300]", "ends at 450"),
        ("shared_prefix", "20", "a multiple of the page size, 16"),
        ("shared_prefix", "400", "within the 399 keys"),
        ("nested_prefixes", "[1, 16]", "[[branches, keys], ...]"),
        ("nested_prefixes", "[[2, 16]]", "at most 1"),
        ("nested_prefixes", "[[1, 20]]", "a multiple of the page size, 16"),
        ("nested_prefixes", "[[1, 208], [1, 192]]", "within the 399"),
        ("consecutive_pages", "0", "a whole number from 1"),
    ],
)
def test_a_bad_value_is_named_with_its_row_and_remedy(tmp_path, key, value, remedy):
    row = {"heads": "[8, 2, 64, 64]", "requests": "[[1, 1, 400]]", key: value}
    with pytest.raises(ValueError) as error:
        load(tmp_path, "[cpu.mine]\n" + "".join(f"{name} = {text}\n" for name, text in row.items()))
    assert f"rows.toml: [cpu.mine] has {key} = {value}: " in str(error.value)
    assert remedy in str(error.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[cpu.mine\n", "not valid TOML.*line 1"),
        ("[mine]\nwindow = 4", r"start each row with \[cpu.NAME\]"),
        ("[cpu]\nwindow = 4", r"put a line \[cpu.NAME\] above"),
        ("[cpu.mine]\nrequests = [[1, 1, 4]]", "has no heads"),
        ("[cpu.llama-3.1]\nwindow = 4", "in quotes"),
        ("[cpu.mine]\nwindow = 4\nWindow = 5", "window twice"),
        ("[gpu.mine]\nrequests = [[1, 1, 4]]\nwarm = true", "warm = true: a GPU"),
        ("[cpu.mine]\n[CPU.Mine]", "mine twice"),
        ('[cpu.mine]\nkind = "ragged"\nrequests = [[1, 1, 4]]\npage_size = 4', "page_size = 4: a ragged cache"),
        ('[cpu.mine]\nkind = "latent"\nrequests = [[1, 1, 4]]\nheads = [8, 2, 64, 32]', "write 1 KV head"),
        ('[cpu.mine]\nkind = "latent"\nrequests = [[1, 1, 4]]\nheads = [8, 1, 32, 64]', "no wider than keys"),
        (
            '[cpu.a]\nkind = "latent"\nrequests = [[1, 1, 4]]\nheads = [8, 1, 32, 32]\nkv_dtype = "nvfp4"',
            "takes only fp8",
        ),
        ('[cpu.a]\nrequests = [[1, 1, 4]]\nheads = [8, 1, 32, 24]\nkv_dtype = "nvfp4"', "multiple of 16, not 24"),
    ],
)
def test_a_bad_layout_is_explained(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        load(tmp_path, text)


@pytest.mark.parametrize(
    ("name", "megabytes", "gigaflops"),
    [
        ("decode-64x4k", 1075, 4),
        ("decode-1x32k", 134, 1),
        ("decode-8x1k", 34, 0),
        ("decode-skewed", 942, 4),
        ("decode-window", 269, 1),
        ("decode-window-small", 71, 1),
        ("decode-fp8", 1075, 9),
        ("decode-int8-per-token", 2216, 17),
        ("decode-nvfp4", 1209, 17),
        ("decode-speculative", 1078, 17),
        ("decode-shared-prefix", 135, 17),
        ("decode-nested-prefixes", 690, 31),
        ("prefill-8k", 168, 550),
        ("prefill-ragged", 217, 130),
        ("prefill-cached-prefix", 138, 137),
        ("prefill-window", 336, 266),
        ("prefill-images", 201, 133),
        ("mixed", 2200, 249),
        ("mla-decode-16h", 606, 18),
        ("mla-decode-128h", 338, 146),
        ("mla-prefill", 336, 687),
    ],
)
def test_the_work_of_the_built_in_rows(name, megabytes, gigaflops):
    rows = {row.name: row for row in workload_file.load(workload_file.BUILT_IN)["gpu"]}
    work = rows[name].work(torch.bfloat16)
    assert (round(work.bytes / 1e6), round(work.flops / 1e9)) == (megabytes, gigaflops)


@pytest.mark.parametrize(
    ("layout", "format", "strides", "to_values"),
    [
        ("vllm", "int8_per_token", (16 * 2 * 264, 2 * 264, 264, 1), 132),
        ("vllm-head-major", "nvfp4", (16 * 2 * 144, 64, 16 * 64, 1), 16 * 2 * 72),
    ],
)
def test_a_row_may_lie_in_vllms_pages(tmp_path, layout, format, strides, to_values):
    text = f'[cpu.a]\nheads = [2, 2, 128, 128]\nrequests = [[1, 1, 40]]\nkv_dtype = "{format}"\nlayout = "{layout}"'
    (path := tmp_path / "rows.toml").write_text(text)
    (row,) = workload_file.load(path)["cpu"]
    cache, apart = (
        Problem(each, torch.bfloat16, torch.device("cpu")).layers[0].cache
        for each in (row, replace(row, vllm_pages=False))
    )
    assert (cache.k.stride(), cache.v.data_ptr() - cache.k.data_ptr()) == (strides, to_values)
    assert all(map(torch.equal, decoded(cache), decoded(apart)))


def test_nested_prefixes_are_a_tree_of_consecutive_pages(tmp_path):
    text = "[cpu.a]\nheads = [1, 1, 8, 8]\nrequests = [[8, 1, 20]]\npage_size = 1\nshared_prefix = 4\n"
    (row,) = load(tmp_path, text + "nested_prefixes = [[2, 8], [4, 4]]\nconsecutive_pages = 4")["cpu"]
    table = Problem(row, torch.bfloat16, torch.device("cpu")).batch.page_table
    assert [len(column.unique()) for column in table.T] == [1] * 4 + [2] * 8 + [4] * 4 + [8] * 4
    assert torch.equal(table[0, :16], table[4, :16]) and torch.equal(table[0, :12], table[2, :12])
    assert table.unique().tolist() == list(range(row.pages)) and (table.view(-1, 4).diff() == 1).all()


def test_a_shared_prefix_counts_once_and_only_where_the_window_reaches():
    """Two decodes at position 39 see keys 20 to 39, of which 20 to 31 are shared."""
    row = Workload("", Heads(1, 1, 1, 1), (Group(2, 1, 40),), window=20, shared_prefix=32)
    assert row.work(torch.float32) == ((12 + 2 * 8) * 8 + 2 * 8, 2 * 20 * 4)
