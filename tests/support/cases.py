"""Hostile batches and an earned tolerance, for all tests."""

import itertools
import math
import random
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import pytest
import torch
from support.codings import quantised_cache

import pagefold as pf
from pagefold import reference
from pagefold._backends import cpu, faults
from pagefold.reference._caches import read_slots
from pagefold.reference._masks import drafts_seen, visibility

FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)


class Target(NamedTuple):
    name: str
    backend: str
    device: str
    isa: str | None = None

    @property
    def interpreted(self):
        return self.backend == "triton" and self.device == "cpu"


X86_ISAS, ARM_ISAS = ("amx", "avx512_bf16", "avx512", "avx2"), ("neon_bf16", "neon")  # newest first
ISAS = (*(ARM_ISAS if "neon" in cpu.supported_isas() else X86_ISAS), "portable")

TARGETS = [
    *(Target(isa, "cpu", "cpu", isa) for isa in ISAS),
    Target("interpreter", "triton", "cpu"),
    Target("triton", "triton", "cuda"),
    Target("hopper", "hopper", "cuda"),  # with Triton for what it declines
]


@dataclass
class Case:
    q: torch.Tensor
    cache: pf.Cache
    batch: pf.Batch
    mask: pf.Mask
    options: dict = field(default_factory=dict)

    def plan(self, **keywords):
        return pf.plan(self.q, self.cache, self.batch, self.mask, **keywords)

    def run(self, plan=None):
        """`(out, lse)`, written over NaN so that an unwritten row shows."""
        out = self.q.new_full((*self.q.shape[:2], self.cache._pool.widths()[1]), math.nan)
        return pf.attention(self.q, self.cache, plan or self.plan(), out=out, return_lse=True, **self.options)

    def exact(self):
        return reference.attention(self.q, self.cache, self.batch, self.mask, return_lse=True, **self.options)

    def check(self, result=None, roundings=2):
        """Compares `result`, by default a fresh run, with the reference, element by element.

        A kernel may round each softmax weight and the result to the dtype of q, which moves an element by at most
        half an epsilon of the weighted mean of |v| each time. A merge makes that three `roundings`. Scores are float32
        sums, whose error grows with their terms and passes into the weights.
        """
        out, lse = result or self.run()
        exact, exact_lse = self.exact()
        if self.cache._pool.format.is_uniform:
            absolute = replace(self.cache, v=self.cache.v.float().abs().to(self.cache.v.dtype))  # no longer latent
            magnitude, _ = replace(self, cache=absolute).exact()
        else:
            k, v = (side.float().unflatten(0, self.cache.k.shape[:-2]) for side in decoded(self.cache))
            magnitude, _ = replace(self, q=self.q.float(), cache=pf.Cache(k, v.abs())).exact()
        assert_earned(out, lse, exact, exact_lse, magnitude, self.q.dtype, roundings)


def decoded(cache):
    """K and V as float64 `[slots, kv_heads, dim]`."""
    return read_slots(cache, torch.arange(cache.k.shape[:-2].numel(), device=cache.k.device))


def assert_earned(out, lse, exact, exact_lse, magnitude, dtype, roundings=2):
    """`magnitude` is the exact result with |v| for v. See `Case.check`."""
    score_error = 2**-20 * (8 + exact_lse.abs().nan_to_num(posinf=0.0))
    info = torch.finfo(dtype)
    underflow = 4 * info.tiny * info.eps  # float16 loses weights and results below its smallest subnormal
    allowed = magnitude * (roundings * info.eps / 2 + score_error[..., None]) + underflow
    assert out.dtype == dtype and lse.dtype == torch.float32
    excess = (out.double() - exact).abs() / allowed
    assert (excess <= 1).all(), f"{excess.max():.3g} times the allowed error, first at {first(~(excess <= 1))}"
    empty = exact_lse == -math.inf
    assert (out[empty] == 0).all() and (lse[empty] == -math.inf).all()
    wrong = ~((lse.double() - exact_lse).abs() <= score_error) & ~empty
    assert not wrong.any(), f"LSE {lse[wrong][0]} should be {exact_lse[wrong][0]}, first at {first(wrong)}"


def first(flags):
    return flags.nonzero()[0].tolist()


def make_case(
    requests,
    device="cpu",
    *,
    heads=(8, 2),
    dims=(64, 64),
    dtype=torch.float16,
    kv_dtype=None,
    page_size=16,
    consecutive=None,
    latent=False,
    mask=None,
    spans=None,
    first_key=None,
    tree=None,
    tree_offsets=None,
    causal=None,
    sink_tokens=None,
    padding=0,
    index_dtype=torch.int32,
    probe=False,
    poison=math.nan,
    seed=0,
    **options,
):
    """A batch of `(query_len, seq_len)` requests on shuffled pages (ragged if `page_size` is None).

    Slots that no token sees hold `poison`, table entries with no seen slot hold garbage, and `padding` rows of NaN
    follow q. With `probe`, q is zero and V at position j is j, so a result is the mean of the visible positions.
    With `consecutive`, pages are shuffled in ranges of that many on average.
    A `latent` cache has one KV head whatever `heads` says, and the scale is that of a third of its width unless given.
    `kv_dtype` is any format of `Cache.zeros`. With a name or a pair, poison reaches the scales too.
    """
    generator = torch.Generator().manual_seed(seed)
    mask, kv_dtype, (q_heads, kv_heads) = mask or pf.Mask(), kv_dtype or dtype, heads
    if latent:
        kv_heads, options = 1, {"scale": (dims[0] / 3) ** -0.5, **options}
    offsets = [0, *itertools.accumulate(query_len for query_len, _ in requests)]
    seq_lens = [seq_len for _, seq_len in requests]

    def index_tensor(values, dtype=index_dtype):
        return None if values is None else torch.as_tensor(values, dtype=dtype)

    extras = {
        "spans": index_tensor(spans),
        "first_key": index_tensor(first_key),
        "tree": index_tensor(tree, torch.int64),
        "tree_offsets": index_tensor(tree_offsets),
        "causal": index_tensor(causal, torch.bool if causal and type(causal[0]) is bool else index_dtype),
        "sink_tokens": index_tensor(sink_tokens),
    }
    batch = pf.Batch(index_tensor(offsets), index_tensor(seq_lens), **extras)
    size = page_size or 1
    counts = [-(-seq_len // size) for seq_len in seq_lens]
    pages = sum(counts) + 2
    order = shuffled(pages, consecutive, generator) if page_size else torch.arange(pages)
    table = torch.tensor([-7, 2**31 - 1]).repeat(len(requests), max(counts, default=0) // 2 + 1)
    k, v = (torch.full((pages * size, kv_heads, dim), poison) for dim in dims)
    for request, own in enumerate(order[: sum(counts)].split(counts) if requests else []):
        tokens = range(offsets[request], offsets[request + 1])
        if not tokens or not seq_lens[request]:
            continue
        seen, _ = visibility(batch, mask, request, tokens, seq_lens[request], slice(None))
        seen = seen.any(0)
        if tree_offsets and (drafts := drafts_seen(batch, request, tokens, seq_lens[request])) is not None:
            seen[max(len(seen) - len(drafts), first_key[request] if first_key else 0) :] = True  # they count as seen
        keys = seen.nonzero()[:, 0]
        table[request, keys // size] = own[keys // size]
        slots = own[keys // size] * size + keys % size
        k[slots] = torch.randn((len(keys), kv_heads, dims[0]), generator=generator)
        v[slots] = torch.randn((len(keys), kv_heads, dims[1]), generator=generator)
        if probe:
            v[slots] = keys[:, None, None].float()

    q = torch.randn((offsets[-1] + padding, q_heads, dims[0]), generator=generator) * (not probe)
    q[offsets[-1] :] = math.nan
    if latent:
        k[..., : dims[1]] = v
    scales = {}
    if kv_dtype in FP8:
        scales = {"k_scale": (0.5 + torch.rand(kv_heads, generator=generator)).to(device), "v_scale": 0.75}
    k, v = (side.unflatten(0, (pages, size)) if page_size else side for side in (k, v))
    if not isinstance(kv_dtype, torch.dtype):
        cache = varied_cache(k, v, kv_dtype, generator, device, probe)
    elif latent:
        cache = pf.Cache.latent(k.to(kv_dtype).to(device)[..., 0, :], dims[1], kv_scale=scales.get("k_scale"))
    else:
        cache = pf.Cache(k.to(kv_dtype).to(device), v.to(kv_dtype).to(device), **scales)
    moved = {name: value.to(device) for name, value in vars(batch).items() if value is not None}
    return Case(
        q.to(device, dtype),
        cache,
        pf.Batch(**moved, page_table=table.to(device, index_dtype) if page_size else None),
        mask,
        {name: value.to(device) if torch.is_tensor(value) else value for name, value in options.items()},
    )


def shuffled(pages, consecutive, generator):
    if consecutive is None:
        return torch.randperm(pages, generator=generator)
    ranges = (torch.rand(pages, generator=generator) * consecutive < 1).cumsum(0)
    return torch.randperm(pages + 1, generator=generator)[ranges].argsort(stable=True)


def varied_cache(k, v, format, generator, device, probe=False):
    """Quantised, after each token's heads were resized, so that no scale serves for another. A probe's V is kept."""
    k_sizes, v_sizes = 2 ** (4 * torch.rand((2, *k.shape[:-1], 1), generator=generator) - 3)
    head_scales = 0.5 + torch.rand(k.shape[-2], generator=generator), 0.75
    return quantised_cache(k * k_sizes, v if probe else v * v_sizes, format, device, head_scales)


def random_tree(rng, count):
    """Ancestor words of a random forest of `count` tokens, as signed 64-bit values."""
    words = []
    for token in range(count):
        parent = rng.randrange(-1, token)
        words.append(1 << token | (words[parent] if parent >= 0 else 0))
    return [word - 2**64 if word >= 2**63 else word for word in words]


def random_step(seed, longest=150, cached_drafts=False):
    """Arguments of `make_case` that mix every kind of request under a random visibility rule.

    With `cached_drafts` there are `tree_offsets`, which some options refuse.
    """
    rng = random.Random(seed)

    def sometimes(value, chance=0.3):
        return value if rng.random() < chance else None

    def length():
        return rng.choice([rng.randint(1, longest), rng.choice([16, 32, 64, 128]) + rng.randint(-1, 1)])

    with_tree = rng.random() < 0.2 or cached_drafts
    requests, trees = [], []
    for _ in range(rng.randint(1, 4)):
        seq_len = length()
        query_len = rng.choice([1, 1, rng.randint(2, 5), seq_len, rng.randint(0, seq_len), seq_len + 3])
        if with_tree and rng.random() < 0.6:
            query_len = min(query_len, seq_len, 64)
            trees.append(random_tree(rng, rng.randint(query_len, min(seq_len, 64)) if cached_drafts else query_len))
        else:
            trees.append([0] * (rng.choice([0, query_len]) if cached_drafts else query_len))
        requests.append((query_len, 0 if rng.random() < 0.08 else seq_len))
    causal = rng.random() < 0.7
    mask = pf.Mask(
        causal,
        sometimes(rng.choice([1, 2, length()]), 0.5),
        lookahead=None if causal else sometimes(rng.randint(0, 40), 0.5),
        chunk=sometimes(rng.randint(1, longest), 0.2),
        sink_tokens=sometimes(rng.choice([1, 4, length()])) or 0,
        span_reach=(sometimes(rng.randint(0, 20)), sometimes(rng.randint(0, 20))),
    )
    starts = [[rng.randint(0, seq_len) for _ in range(3)] for _, seq_len in requests]
    step = {
        "requests": requests,
        "mask": mask,
        "spans": sometimes([[(start, start + rng.choice([0, 5, 40])) for start in row] for row in starts]),
        "first_key": sometimes([rng.randint(0, seq_len + 1) for _, seq_len in requests]),
        "tree": [*itertools.chain(*trees)] if with_tree else None,
        "padding": rng.choice([0, 0, 1, 7]),
        "seed": seed,
    }
    if cached_drafts:
        step["tree_offsets"] = [0, *itertools.accumulate(map(len, trees))]
    by_request = {  # both or neither, since Triton compiles a planner for each set of tensors
        "causal": [rng.random() < 0.5 for _ in requests],
        "sink_tokens": [rng.choice([0, 1, 4, length()]) for _ in requests],
    }
    return step | (sometimes(by_request) or dict.fromkeys(by_request))


def assert_probe(result, means, counts):
    """`(out, lse)` of a probe: every element of row i is `means[i]`, the mean of `counts[i]` visible positions."""
    out, lse = (part.double().cpu() for part in result)
    means, counts = (torch.tensor(values, dtype=torch.float64) for values in (means, counts))
    torch.testing.assert_close(out, means[:, None, None].expand_as(out), rtol=2**-10, atol=0)
    torch.testing.assert_close(lse, counts.log()[:, None].expand_as(lse), rtol=0, atol=1e-5)


def pending_fault():
    """The message that the next call would raise for a kernel's report, which this takes; or None."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    try:
        faults.raise_pending()
    except ValueError as error:
        return str(error)
    return None


def as_bytes(tensor):
    return tensor.contiguous().view(torch.uint8)


def parts_of(q, v_dim):
    """As engines have them: the transposed result of a product for each head, and the end of a wider query."""
    rope = torch.cat([torch.full_like(q[..., :16], math.nan), q[..., v_dim:]], 2)[..., 16:]
    return q[..., :v_dim].transpose(0, 1).contiguous().transpose(0, 1), rope


def check_later_pairs(case, attend, compiled):
    """`attend(latent, rope)` serves two different pairs of `case`, and then refuses one whose storage was freed."""
    attend = torch.compile(attend, fullgraph=True, backend="aot_eager") if compiled else attend
    for q in (case.q, -case.q):
        replace(case, q=q).check(attend(*(pair := parts_of(q, 512))))
    pair[1].untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=r"^(q\[1\]|L\['rope'\]) lies outside its storage"):
        attend(*pair)


def assert_same_bits(actual, expected):
    """Of two tensors, or of two sequences of them. NaN equals itself, and 0 is not -0."""
    pairs = [(actual, expected)] if torch.is_tensor(actual) else zip(actual, expected, strict=True)
    for a, b in pairs:
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        differs = as_bytes(a).cpu() != as_bytes(b).cpu()
        assert not differs.any(), f"{differs.sum()} bytes differ, first at {first(differs)}"


class Guarded:
    """A copy of a tensor as `view`, with bytes of all ones (NaN, or -1) on both sides along every axis.

    With `rng`, the axes but the last lie in memory in a random order, and only the outermost is sure to have margins.
    """

    def __init__(self, tensor, margin=64, rng=None):
        order, margins = list(range(tensor.ndim)), [2] * (tensor.ndim - 1) + [margin]
        if rng:
            order[:-1] = rng.sample(order[:-1], tensor.ndim - 1)
            margins = [1, *rng.choices([0, 0, 1], k=tensor.ndim - 2), rng.choice([0, 0, 1, 8, margin])][: tensor.ndim]
        sizes = [tensor.shape[axis] for axis in order]
        self._inside = tuple(slice(m, m + size) for m, size in zip(margins, sizes, strict=True))
        self._whole = tensor.new_empty([size + 2 * m for m, size in zip(margins, sizes, strict=True)])
        self._whole.view(torch.uint8).fill_(255)
        self.view = self._whole[self._inside].movedim(list(range(tensor.ndim)), order).copy_(tensor)

    def assert_intact(self):
        rest = self._whole.view(torch.uint8).clone().view(self._whole.dtype)  # a copy of bools would make them 1
        rest[self._inside].view(torch.uint8).fill_(255)
        assert (rest.view(torch.uint8) == 255).all(), "written outside a tensor"


def indices(values, device="cpu"):
    return torch.tensor(values, dtype=torch.int32, device=device)
