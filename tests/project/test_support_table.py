"""docs/support.md against the code.

A cell of the back ends' table is a claim about each of its row's cases. The public call, run on the CPU, says whether
pagefold takes a case at all, and a back end's reasons to decline say whether that one does. The models' table is held
to the tests that run or refuse each model, which are read as text, since they are slow and some need vLLM.
"""

import ast
import itertools
import re
from functools import partial

import pytest
import torch
from support import TESTS
from support.codings import NAMED

import pagefold as pf
from pagefold._backends import choice, hopper
from pagefold._backends.hopper import sparse as hopper_sparse
from pagefold._contract.calls import Source, SparseCall
from pagefold._contract.formats import PACKINGS

BACK_ENDS = ("cpu", "triton", "hopper")
FORMATS = {name: (each.token_bytes, each.key_dim) for name, each in PACKINGS.items()}


@pytest.fixture(autouse=True)
def an_h100(monkeypatch):
    """All that Hopper asks of its device before it declines."""
    monkeypatch.setattr(hopper, "processors", lambda _: 132)
    monkeypatch.setattr(hopper_sparse.arguments, "fault_word", lambda: 0)


def takers_of(geometry):
    return {name for name in BACK_ENDS if not choice._declines_work(name, torch.device("cuda", 0), geometry)}


def takers_of_selections(q, cache, slots, count, out):
    call = SparseCall(q, [Source(cache._pool, slots)] * count, 1.0, None, out, None, None)
    return set(BACK_ENDS) - ({"hopper"} if hopper_sparse.bind(call) is hopper_sparse.decline else set())


def table(heading):
    """Its rows, without the header and the subheadings."""
    section = (TESTS.parent / "docs/support.md").read_text().partition(f"## {heading}\n")[2].partition("\n## ")[0]
    header, *rows = ([cell.strip() for cell in row.split("|")] for row in re.findall(r"^\| (.*)\|$", section, re.M))
    return {row[0]: dict(zip(header[1:], row[1:], strict=True)) for row in rows if any(row[1:])}


def layer(tokens, heads=2, widths=(128, 128), dtype=torch.bfloat16, fp8=None, latent=False, format=None, page_size=16):
    """Queries, and a cache of at least 32 slots."""
    pages = (32,) if page_size is None else (32 // page_size + 1, page_size)
    k, v = (torch.zeros(*pages, 1, width, dtype=fp8 or dtype) for width in widths)
    if format:
        token_bytes, key_dim = FORMATS[format]
        cache = pf.Cache.packed(torch.zeros(*pages, token_bytes, dtype=torch.uint8), format)
        return torch.zeros(tokens, heads, key_dim, dtype=dtype), cache
    cache = pf.Cache.latent(k[..., 0, :], widths[1]) if latent else pf.Cache(k, v)
    return torch.zeros(tokens, heads, widths[0], dtype=dtype), cache


def dense(tokens=32, mask=None, step=None, invariant=False, options=None, **kind):
    """The back ends that serve such a call of `attention`."""
    try:
        q, cache = layer(tokens, **kind)
        pages = None if cache.k.ndim == 3 else torch.arange(len(cache.k))[None]
        batch = pf.Batch(torch.tensor([0, tokens]), torch.tensor([32]), pages, **step or {})
        plan = pf.plan(q, cache, batch, mask or pf.Mask(), invariant=invariant)
        pf.attention(q, cache, plan, scale=1.0, **options or {})
    except (ValueError, TypeError):
        return set()
    return takers_of(plan._geometry)


def sparse(count=1, **kind):
    """The same for `sparse_attention`."""
    try:
        q, cache = layer(1, **{"latent": True, "widths": (512, 512)} | kind)
        slots = torch.tensor([[0, 1]])
        out = pf.sparse_attention(q, *[pf.Selection(cache, slots)] * count, scale=1.0)
    except (ValueError, TypeError):
        return set()
    return takers_of_selections(q, cache, slots, count, out)


def quantised(format, is_sparse=False):
    q, cache, slots = layer(1)[0], pf.Cache.zeros((2, 16, 1, 128), format), torch.tensor([[0, 1]])
    if is_sparse:
        pf.sparse_attention(q, pf.Selection(cache, slots), scale=1.0)
        return takers_of_selections(q, cache, slots, 1, q)
    pf.plan(q, cache, pf.Batch(slots[0], slots[0, 1:], slots))
    return takers_of(cache._pool.geometry(q))


def cases(call, argument, values, **fixed):
    """By the name that the table has for each value."""
    named = values if isinstance(values, dict) else {str(value): value for value in values}
    return {name: partial(call, **{argument: value}, **fixed) for name, value in named.items()}


def both(first, second):
    return {name: lambda name=name: first[name]() & second[name]() for name in first}


E4M3 = torch.float8_e4m3fn
DTYPES = {name: getattr(torch, name) for name in ("float64", "float32", "float16", "bfloat16")}
FP8 = {name: getattr(torch, f"float8_{name}") for name in ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz")}
QUANTISED = [*NAMED, (E4M3, "nvfp4"), (torch.bfloat16, E4M3)]
SIZES = (1, 16, 72, 80, 96, 256, 272, 320, 512, 513, 576, 577)
WIDTHS = {f"{key}/{value}": (key, value) for key, value in itertools.product(SIZES, SIZES)}
LATENT_WIDTHS = {name: (key, value) for name, (key, value) in WIDTHS.items() if value <= key}
HEADS = (1, 3, 16, 17, 64, 128, 129, 256, 257)
MASKS = {
    "window": {"mask": pf.Mask(window=4, sink_tokens=2)},
    "chunk": {"mask": pf.Mask(chunk=8)},
    "lookahead": {"mask": pf.Mask(causal=False, lookahead=2)},
    "spans": {"step": {"spans": torch.tensor([[[2, 9]]]), "first_key": torch.tensor([1])}},
    "by request": {"step": {"causal": torch.tensor([False]), "sink_tokens": torch.tensor([1])}},
    "tree": {"step": {"tree": 1 << torch.arange(32)}},
    "shard": {"step": {"shard": (0, 2)}},
}
OPTIONS = {
    "sink logits": {"options": {"sink_logits": torch.zeros(2)}},
    "soft cap": {"options": {"softcap": 30.0}},
    "ALiBi": {"options": {"alibi_slopes": torch.ones(2)}},
    "bias": {"options": {"bias": pf.Bias(torch.ones(1, 1, 4), "distance")}},
    "LSE": {"options": {"return_lse": True}},
    "invariance": {"invariant": True},
}
ROWS = {
    "Dtypes of `q`": cases(dense, "dtype", DTYPES),
    "FP8 caches": cases(dense, "fp8", FP8),
    "Scales for each token, NVFP4, and K and V in different formats": cases(quantised, "format", QUANTISED),
    "Packed formats": cases(dense, "format", list(FORMATS)),
    "Page sizes, or ragged": cases(dense, "page_size", (None, 1, 7, 16, 64, 100)),
    "Widths, also in FP8": both(cases(dense, "widths", WIDTHS), cases(dense, "widths", WIDTHS, fp8=E4M3)),
    "Widths of a latent, also in FP8": both(
        cases(dense, "widths", LATENT_WIDTHS, latent=True), cases(dense, "widths", LATENT_WIDTHS, latent=True, fp8=E4M3)
    ),
    "Query heads for each KV head": cases(dense, "heads", HEADS),
    "Query heads over a latent": cases(dense, "heads", HEADS, latent=True, widths=(576, 512), tokens=1),
    "Masks, also by request, spans, trees and shards": {name: partial(dense, **each) for name, each in MASKS.items()},
    "Sink logits, soft cap, ALiBi, bias, LSE and invariance": {
        name: partial(dense, **each) for name, each in OPTIONS.items()
    },
    "Sparse: dtypes of `q`": cases(sparse, "dtype", DTYPES),
    "Sparse: caches": {
        "dense": partial(sparse, latent=False),
        "latent": sparse,
        "FP8 latent": partial(sparse, fp8=E4M3),
        "packed": lambda: set.intersection(*(sparse(format=name) for name in FORMATS if FORMATS[name][1] >= 512)),
    },
    "Sparse: scales for each token, NVFP4, and different formats": cases(
        quantised, "format", QUANTISED, is_sparse=True
    ),
    "Sparse: widths": cases(sparse, "widths", LATENT_WIDTHS),
    "Sparse: query heads": cases(sparse, "heads", HEADS),
    "Sparse: selections": cases(sparse, "count", (1, 2, 3, 5)),
}


def claimed(cell, names):
    """The cases that a cell says are served."""
    if cell in ("any", "none"):
        return set(names) if cell == "any" else set()
    if steps := re.findall(r"of (\d+) up to (\d+)", cell):
        multiples = [set(map(str, range(int(step), int(most) + 1, int(step)))) for step, most in steps]
        return {name for name in names if any(each.issuperset(name.split("/")) for each in multiples)}
    if not cell.startswith("up to "):
        return set(cell.split(", "))
    limit = cell.removeprefix("up to ")
    within = (name for name in names if all(map(int.__le__, map(int, name.split("/")), map(int, limit.split("/")))))
    return {limit, *within}


def test_every_row_has_cases():
    assert list(table("Back ends")) == list(ROWS)


@pytest.mark.parametrize("row", ROWS)
def test_a_row_says_what_each_back_end_serves(row):
    takers = {name: case() for name, case in ROWS[row].items()}
    served = {f"`{backend}`": {name for name in takers if backend in takers[name]} for backend in BACK_ENDS}
    assert {column: claimed(cell, takers) for column, cell in table("Back ends")[row].items()} == served


def family(name):
    """One spelling for "Gemma 3", "gemma3_text" and "Gemma3ForCausalLM"."""
    return re.sub(r"[\W_]", "", re.sub(r"(_text|ForCausalLM|ForConditionalGeneration|Model)$", "", name)).lower()


def listed(engine, status):
    rows = table("Models").items()
    chosen = [row for row, cells in rows for column, cell in cells.items() if engine in column and cell == status]
    return {family(name) for row in chosen for name in row.split(", ")}


def definition(file, name):
    """The syntax tree of a test or a constant."""
    for node in ast.parse((TESTS / file).read_text()).body:
        if name == (ast.unparse(node.targets[0]) if isinstance(node, ast.Assign) else getattr(node, "name", None)):
            return node
    raise LookupError(f"{file} has no {name}")


def parameters(file, test):
    return ast.literal_eval(definition(file, test).decorator_list[0].args[1])


def test_the_models_are_those_that_transformers_tests_run_or_refuse():
    file, kinds = "engines/test_transformers_models.py", "engines/test_transformers_kinds.py"
    families = [key.value for key in definition("support/tiny_models.py", "FAMILIES").value.keys]
    tested = {*families, *parameters(file, "test_other_architectures_are_right")}
    for name in "HYBRIDS", "CHOOSING", "ENCODER_DECODERS":
        tested.update(ast.literal_eval(definition(kinds, name).value))
    tested.update(re.findall(r"config = transformers\.(\w+)Config", (TESTS / kinds).read_text()))
    released_as = {
        "glm5_next": "GLM-5.3-Flash",
        "granitemoehybrid": "Granite 4",
        "minimax_m3_vl_text": "MiniMax-M3",
        "MusicgenDecoder": "MusicGen",
        "qwen4_exp_text": "Qwen3.8-Flash-Next",
    }
    assert listed("transformers", "tested") == {family(released_as.get(name, name)) for name in tested}

    refused = re.findall(
        r"enable\(transformers\.(\w+)", ast.unparse(definition(file, "test_models_are_refused_by_name"))
    )
    assert listed("transformers", "refused") == set(map(family, refused))


def test_the_models_are_those_that_vllms_tests_run_or_refuse():
    source = "".join(path.read_text() for path in TESTS.glob("engines/test_vllm*_models.py"))
    tested = re.findall(r'"([A-Z]\w+(?:ForCausalLM|ForConditionalGeneration|(?<!MTP)Model))"', source)
    assert listed("vLLM", "tested") == set(map(family, tested))

    # Sparse MLA, which vLLM announces to the plugin as `use_sparse`, is refused in all but the models above.
    assert not listed("vLLM", "refused")
    assert "'use_sparse': True}, 'sparse')" in ast.unparse(definition("engines/test_vllm_plugin.py", "TestInVllm"))


def test_the_models_are_those_that_sglangs_tests_run_or_refuse():
    models, plugin = ((TESTS / f"engines/test_sglang_{name}.py").read_text() for name in ("models", "plugin"))
    tested = re.findall(r'(?:tiny|random_model)\("(\w+)"', models)
    assert listed("SGLang", "tested") == set(map(family, tested))
    refused = re.findall(r'\("\w+", "(\w+For\w+)", "', plugin)
    assert listed("SGLang", "refused") == set(map(family, refused))
