"""The manual's examples run, its commands and signatures exist, and its links lead somewhere."""

import re
import shlex

import pytest
import torch
import torch.distributed as dist
from support import ROOT
from support.docs import PAGES, blocks, needs_vllm
from support.models import smollm2_tokenizer

import pagefold as pf
from pagefold._tools.bench import workload_file
from pagefold._tools.cli.main import parser

# The shape of the `out` that a page's examples leave. Most also assert their own results.
RESULTS = {
    "README.md": (25, 8, 128),
    "docs/guides/flash-attn.md": (2, 10, 8, 64),
    "docs/guides/long-contexts.md": (3, 4, 16),
    "docs/guides/mla.md": (201, 16, 128),
    "docs/guides/moving.md": (6, 8, 64),
    "docs/guides/sparse.md": (3, 16, 512),
}


def pages_with(language):
    return [page for page in PAGES if blocks(page, language)]


def engines_step():
    """What an engine would have at hand, for the one example that is a fragment."""
    cache, table = pf.Cache(*torch.randn(2, 2, 4, 2, 16)), torch.tensor([[1, 0]])
    lengths = {"query_offsets": torch.tensor([0, 3]), "seq_lens": torch.tensor([6]), "page_size": 4}
    tensors = {"q": torch.randn(3, 4, 16), "k": torch.randn(3, 2, 16), "v": torch.randn(3, 2, 16)}
    return {"cache": cache, "own_pages": table, **lengths, **tensors}


@pytest.fixture
def one_rank(monkeypatch, tmp_path):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    yield {"rank": 0, "world": 1, "mask": pf.Mask(), "sinks": torch.zeros(4)}
    dist.destroy_process_group()


@pytest.mark.parametrize("page", pages_with("python"))
def test_a_pages_examples_run_in_order(request, page):
    """But for those of vLLM, which tests/engines/test_vllm_docs.py runs."""
    names = {}
    for example in blocks(page, "python"):
        if needs_vllm(example):
            continue
        if "from_pretrained" in example:
            smollm2_tokenizer()  # skips where the model cannot be had
        if "pf.distributed." in example:
            names |= engines_step() | request.getfixturevalue("one_rank")
        exec(compile(example, page, "exec"), names)
    if page in RESULTS:
        assert names["out"].shape == RESULTS[page] and names["out"].isfinite().all()


def test_the_tutorials_engine_generates_what_plain_torch_does():
    names = {}
    exec("".join(blocks("docs/tutorial.md", "python")), names)
    heads = [names["HEADS"], names["KV_HEADS"], names["KV_HEADS"]]
    for prompt, text in zip(names["prompts"], names["texts"], strict=True):
        hidden = names["embedding"][text[:-1]]
        for projection in names["projections"]:
            q, k, v = (hidden @ projection).unflatten(1, (sum(heads), -1)).transpose(0, 1)[None].split(heads, 1)
            out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
            hidden = hidden + out[0].transpose(0, 1).flatten(1)
        assert len(text) > len(prompt)
        assert (hidden @ names["unembedding"]).argmax(-1)[len(prompt) - 1 :].tolist() == text[len(prompt) :]


@pytest.mark.parametrize("page", pages_with("toml"))
def test_workload_files_load(tmp_path, page):
    for example in blocks(page, "toml"):
        (tmp_path / "rows.toml").write_text(example)
        assert any(workload_file.load(tmp_path / "rows.toml").values())


@pytest.mark.parametrize("page", pages_with("sh"))
def test_commands_and_their_options_exist(page):
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    for line in "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines():
        program, *arguments = [word for word in shlex.split(line, comments=True) if not re.match("[A-Z_]+=", word)] or [
            ""
        ]
        if program == "pagefold":
            parser().parse_args(arguments)
        elif program == "make":
            assert set(arguments) <= set(targets)


def pinned_signatures():
    return (ROOT / "tests/project/public_api.txt").read_text().splitlines()


@pytest.mark.parametrize("page", pages_with("text"))
def test_signatures_are_the_pinned_ones(page):
    """A signature is a line of a `text` block that begins with `pf.`, and the indented lines after it."""
    shown = re.findall(r"^pf(\..*)", re.sub(r"\n +", " ", "".join(blocks(page, "text"))), re.MULTILINE)
    assert not {f"pagefold{signature}" for signature in shown} - set(pinned_signatures())


def test_users_pages_name_every_public_call():
    """Methods aside, since most are those of another library's interface."""
    text = "".join(path.read_text() for page, path in PAGES.items() if re.match("docs/(?!internals)", page))
    calls = re.findall(r"^[a-z_.\d]+\.(\w+)[(\[]", "\n".join(pinned_signatures()), re.MULTILINE)
    assert calls and [name for name in calls if not re.search(rf"\b{name}\b", text)] == []


def anchors(page):
    headings = re.findall("^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_files_and_headings(page):
    prose = re.sub("```.*?```|`[^`]*`", "", PAGES[page].read_text(), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = PAGES[page].parent / file if file else PAGES[page]
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{file}#{anchor}"


def test_every_page_is_listed():
    """In the README, or in the internals' own."""
    for page in (page for page in PAGES if page.startswith("docs/")):
        internal = PAGES[page].parent.name == "internals" and PAGES[page].name != "README.md"
        index = PAGES["docs/internals/README.md" if internal else "README.md"]
        assert f"({PAGES[page].relative_to(index.parent)})" in index.read_text(), page
