"""One row of a suite, and the least work that it takes."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from pagefold._contract.formats import BY_DTYPE, BY_NAME, Coding
from pagefold.engines import _vllm_layouts

SideFormat = torch.dtype | str
CacheFormat = SideFormat | tuple[SideFormat, SideFormat]  # as `Cache.zeros` takes it

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
KV_DTYPES: dict[str, SideFormat] = {"fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}
KV_DTYPES |= {name: name for name in BY_NAME}
# Those, and "K's/V's" for any two of them.
CACHE_FORMATS: dict[str, CacheFormat] = {
    **KV_DTYPES,
    **{f"{k}/{v}": KV_DTYPES[k] if k == v else (KV_DTYPES[k], KV_DTYPES[v]) for k in KV_DTYPES for v in KV_DTYPES},
}
KV_DTYPE_CHOICES = " or ".join(f'"{name}"' for name in KV_DTYPES) + ', or two of them as "K/V"'
FIRST_SPAN = 100  # the position at which a row's first image starts
PAGE_SIZE = 16  # unless a row has its own


class Heads(NamedTuple):
    query: int
    kv: int
    key_dim: int
    value_dim: int

    @property
    def scale(self) -> float:
        return self.key_dim**-0.5


class Group(NamedTuple):
    """Requests of equal lengths, with `1 <= query_len <= seq_len`."""

    requests: int
    query_len: int
    seq_len: int


class Level(NamedTuple):
    """Of a tree of shared prefixes. Request `i` has the keys of branch `i % branches`."""

    branches: int
    keys: int  # of each, on whole pages


class Work(NamedTuple):
    bytes: int  # each visible key and value once, with q and out
    flops: int  # the two products of each visible pair


@dataclass(frozen=True)
class Workload:
    """Causal attention over one batch."""

    name: str
    heads: Heads
    groups: tuple[Group, ...]
    page_size: int | None = PAGE_SIZE  # None if ragged
    window: int | None = None
    spans: tuple[tuple[int, int], ...] = ()  # half-open and apart, the same in every request
    kv_dtype: CacheFormat | None = None  # None: that of q
    shared_prefix: int = 0  # leading keys, on whole pages, that all requests have in common
    nested_prefixes: tuple[Level, ...] = ()  # what follows it. A level's branches are a multiple of those before
    consecutive_pages: int = 1  # pages are shuffled in ranges of so many
    head_major: bool = False  # memory runs [page, head, slot, dim] and not [page, slot, head, dim]
    vllm_pages: bool = False  # codes and scales share their pages, as in vLLM
    latent: bool = False  # one KV head, whose value is the start of its key
    alibi: bool = False  # with slopes from 2 ** (-8 / heads) down to 2 ** -8
    fp8_arithmetic: bool = False
    warm: bool = False  # timed with its data in a CPU's caches, so that the cost of the call itself shows

    @property
    def tokens(self) -> int:
        return sum(group.requests * group.query_len for group in self.groups)

    @property
    def max_query_len(self) -> int:
        return max(group.query_len for group in self.groups)

    @property
    def equal_query_lens(self) -> bool:
        return len({group.query_len for group in self.groups}) == 1

    @property
    def max_seq_len(self) -> int:
        return max(group.seq_len for group in self.groups)

    @property
    def pages(self) -> int:
        """Of the cache. A ragged one counts as pages of one key."""
        size = self.page_size or 1
        own = sum(group.requests * -((self.shared_keys - group.seq_len) // size) for group in self.groups)
        return own + sum(level.branches * level.keys for level in self.levels) // size

    @property
    def levels(self) -> tuple[Level, ...]:
        return Level(1, self.shared_prefix), *self.nested_prefixes

    @property
    def shared_keys(self) -> int:
        """Of each request."""
        return sum(level.keys for level in self.levels)

    @property
    def is_uniform(self) -> bool:
        """Whether a dtype alone says what its cache holds."""
        return not isinstance(self.kv_dtype, (str, tuple))

    def codings(self, dtype: torch.dtype) -> list[Coding]:
        """Of K and V, beside queries of this dtype."""
        format = self.kv_dtype or dtype
        sides = format if isinstance(format, tuple) else (format, format)
        return [BY_NAME[side] if isinstance(side, str) else BY_DTYPE[side] for side in sides]

    def why_no_cache(self) -> str | None:
        """The remedy, if no cache of these heads has its format."""
        if self.latent and not self.is_uniform:
            return "a latent cache takes only fp8_e4m3 or fp8_e5m2, so choose one of those or leave it out"
        for coding, dim in zip(self.codings(torch.float32), self.heads[2:], strict=True):
            if dim % (coding.scale_group or 1):
                return f"{coding} needs a width that is a multiple of {coding.scale_group}, not {dim}: choose another"
        return None

    def why_not_vllms(self) -> str | None:
        """Why its cache cannot lie in vLLM's pages of codes and scales."""
        if self.page_size is None or self.kv_dtype not in _vllm_layouts.FORMATS.values():
            return f"needs pages, and a kv_dtype of {' or '.join(_vllm_layouts.FORMATS.values())}"
        return _vllm_layouts.declines(str(self.kv_dtype), self.heads[2:])

    def bytes_per_key(self, dtype: torch.dtype) -> int:
        (k, v), heads = self.codings(dtype), self.heads
        return heads.kv * (k.head_bytes(heads.key_dim) + (0 if self.latent else v.head_bytes(heads.value_dim)))

    def query_and_out_bytes(self, dtype: torch.dtype) -> int:
        return self.tokens * self.heads.query * (self.heads.key_dim + self.heads.value_dim) * dtype.itemsize

    def unlike_deepseek_mla(self) -> str | None:
        """Why a kernel that is written for DeepSeek's latent cache declines this row."""
        if not self.latent:
            return "is for latent rows"
        if (self.heads.key_dim, self.heads.value_dim) != (576, 512):
            return "needs latents of 576/512"
        if self.window or self.spans or self.kv_dtype or self.alibi:
            return "is run with no window, image spans, FP8 or ALiBi"
        return None

    def bounds(self, group: Group) -> tuple[Tensor, Tensor]:
        """`(lo, hi)`, each `[query_len]`: a new token of one of the group's requests sees `lo <= key < hi`."""
        position = torch.arange(group.seq_len - group.query_len, group.seq_len)
        lo, hi = (position + 1 - (self.window or group.seq_len)).clamp(min=0), position + 1
        for start, end in self.spans:
            inside = (start <= position) & (position < end)
            lo, hi = torch.where(inside, lo.clamp(max=start), lo), torch.where(inside, min(end, group.seq_len), hi)
        return lo, hi

    def first_seen(self, group: Group) -> int:
        """The new tokens of a request see, between them, every key from this one on."""
        return int(self.bounds(group)[0].min())

    def work(self, dtype: torch.dtype) -> Work:
        pairs, keys, firsts = 0, 0, []
        for group in self.groups:
            lo, hi = self.bounds(group)
            first = int(lo.min())
            pairs += group.requests * int((hi - lo).sum())
            keys += group.requests * (group.seq_len - max(first, self.shared_keys))
            firsts += [first] * group.requests
        end = 0
        for branches, length in self.levels:
            end += length
            keys += sum(min(max(end - min(firsts[branch::branches]), 0), length) for branch in range(branches))
        return Work(
            keys * self.bytes_per_key(dtype) + self.query_and_out_bytes(dtype),
            2 * pairs * self.heads.query * (self.heads.key_dim + self.heads.value_dim),
        )


def dtype_name(dtype: torch.dtype) -> str:
    names = {known: name for name, known in {**DTYPES, **KV_DTYPES}.items()}
    return names.get(dtype, str(dtype).removeprefix("torch."))
