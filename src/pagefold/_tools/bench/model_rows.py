"""The rows of `--model`: each of a model's kinds of layer in each kind of step, as one rank sees them."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from pagefold._tools.bench.model_layers import Layer, Model
from pagefold._tools.bench.sparse import SparseWorkload
from pagefold._tools.bench.workload import PAGE_SIZE, CacheFormat, Group, Heads, Workload
from pagefold._tools.bench.workload_file import Row

_STEPS = {
    "gpu": {
        "decode": (Group(64, 1, 8192),),
        "drafts": (Group(32, 4, 4096),),
        "prefill": (Group(1, 4096, 8192),),
        "mixed": (Group(63, 1, 4096), Group(1, 2048, 8192)),
    },
    "cpu": {
        "decode": (Group(8, 1, 4096),),
        "drafts": (Group(4, 4, 4096),),
        "prefill": (Group(1, 512, 1024),),
        "mixed": (Group(7, 1, 4096), Group(1, 256, 1024)),
    },
}
_ABSORBED_TOKENS = 128  # engines expand a longer request, in a call of its own
_DECODE_ROWS = 16  # up to which `fp8_arithmetic` changes nothing
_LATENT_PAGE_SIZE = 64  # the only one that FlashMLA takes
_PACKED = {576: "fp8_656", 512: "fp8_584"}  # what an FP8 cache is in a sparse layer, by the width of keys


def rows_of(model: Model, section: str, ranks: int, kv_dtype: CacheFormat | None) -> tuple[list[Row], list[str]]:
    """Also returns the types of layer that have no rows."""
    steps, left_out = _STEPS[section], [*model.unknown]
    longest = max(group.seq_len for groups in steps.values() for group in groups)
    if any(layer.chunk and layer.chunk < longest for layer in model.layers):
        left_out.append("chunked_attention")
    # Within its first chunk a chunked layer is a full one.
    layers = [layer._replace(chunk=None) for layer in model.layers if not layer.chunk or layer.chunk >= longest]
    rows = [_row(layer, step, groups, ranks, kv_dtype) for layer in layers for step, groups in steps.items()]
    if section == "gpu":  # where peers round q to FP8
        rounded = [row for row in rows if isinstance(row, Workload) and row.kv_dtype and not row.latent]
        rounded = [row for row in rounded if row.max_query_len * row.heads.query > _DECODE_ROWS * row.heads.kv]
        rows += [replace(row, name=f"{row.name}-arithmetic", fp8_arithmetic=True) for row in rounded]
    return list({row.name: row for row in rows}.values()), left_out


def _row(layer: Layer, step: str, groups: tuple[Group, ...], ranks: int, kv_dtype: CacheFormat | None) -> Row:
    expanded = layer.expanded if step == "prefill" else None
    heads, window = _share(expanded or layer.heads, ranks), layer.window
    name = "-".join(_words(step, heads, layer))
    if expanded:
        return Workload(name, heads, groups, page_size=None, window=window)
    if layer.ratio:
        if kv_dtype and (kv_dtype != torch.float8_e4m3fn or heads.key_dim not in _PACKED):
            raise ValueError(f"--kv-dtype: {name} is sparse, and has no packed format in {kv_dtype}, so leave it out")
        top_k = layer.top_k or max(group.seq_len for group in groups) // layer.ratio
        format = _PACKED[heads.key_dim] if kv_dtype else None
        return SparseWorkload(name, heads, groups, _LATENT_PAGE_SIZE, window, max(top_k, 1), layer.ratio, format)
    if layer.latent and layer.expanded:
        groups = tuple(group._replace(query_len=min(group.query_len, _ABSORBED_TOKENS)) for group in groups)
    page_size = _LATENT_PAGE_SIZE if layer.latent else PAGE_SIZE
    row = Workload(name, heads, groups, page_size, window, kv_dtype=kv_dtype, latent=layer.latent)
    if remedy := row.why_no_cache():
        raise ValueError(f"--kv-dtype: in {name}, {remedy}")
    return row


def _share(heads: Heads, ranks: int) -> Heads:
    """Ranks beyond the KV heads hold copies of them."""
    if heads.query % ranks or max(heads.kv, ranks) % min(heads.kv, ranks):
        raise ValueError(
            f"--tp {ranks}: {heads.query} query and {heads.kv} KV heads do not divide evenly, so pass another"
        )
    return heads._replace(query=heads.query // ranks, kv=max(heads.kv // ranks, 1))


def _words(step: str, heads: Heads, layer: Layer) -> Iterator[str]:
    """Of a row's name, which tells its shape, since the tables do not."""
    yield step
    if layer.latent:
        yield "sparse" if layer.ratio else "mla"
    yield f"{heads.query}/{heads.kv}x{heads.key_dim}" + (f"v{heads.value_dim}" * (heads.value_dim != heads.key_dim))
    for word, number in (("window", layer.window), ("ratio", layer.ratio != 1 and layer.ratio), ("top", layer.top_k)):
        if number:
            yield f"{word}{number}"
