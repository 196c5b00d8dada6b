"""Random calls over shapes, strides, masks and bad index values. Each gives the reference's answer or a clear error.

Every tensor that a call is given, or that it allocates, lies between guard bytes.
"""

import contextlib
import copy
import math
import random
import re
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import torch
from selections.test_compressor import Stream
from support.cases import FP8, Guarded, assert_same_bits, make_case, pending_fault, random_step
from support.choices import check_mass, with_bias, with_blocks
from support.codings import NAMED, mapped, pair_of, quantised_cache, stored_in
from support.entry_points import ENTRIES
from support.fuzz_changes import change_between_calls
from support.indexer_cases import PACKED, make_index_case
from support.radix import random_paths, tree_case
from support.sparse_cases import FORMATS_OF, KEY_DIMS, make_sparse, packed_pages, quantise
from support.writes import rotated
from torch.overrides import TorchFunctionMode

import pagefold as pf
from pagefold._backends import dispatch, faults, scratch
from pagefold._contract import settings
from pagefold._torch import allocate

FLOATS = [torch.float16, torch.bfloat16, torch.float32]
INVARIANT = ENTRIES["invariant"]
_WILD = [-(2**31), -2, -1, 0, 1, 64, 1000, 2**30, 2**30 + 1, 2**31 - 1]
_WILD_64 = [-(2**63), -(2**32), 2**31, 2**32, 2**32 + 1, 2**63 - 1]
_CLEAR_ERROR = re.compile(r"[a-z_]+\b.*\d.*: [a-z]")  # an argument, a value and a remedy
_MARGIN = 256  # bytes, which keep the allocator's alignment


class GuardedAllocations(TorchFunctionMode):
    """Puts what pagefold allocates (results, plans and scratch) between guards, and fills it with their bytes."""

    def __init__(self):
        super().__init__()
        self.blocks = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        new = function(*args, **(kwargs or {}))
        if function not in (torch.empty, torch.empty_like, torch.empty_strided, torch.Tensor.new_empty) or new.is_meta:
            return new
        block = torch.full((new.nbytes + 2 * _MARGIN,), 255, dtype=torch.uint8, device=new.device)
        self.blocks.append(block)
        return block[_MARGIN:-_MARGIN].view(new.dtype).as_strided(new.shape, new.stride())

    def assert_intact(self):
        for block in self.blocks:
            assert (block[:_MARGIN] == 255).all() and (block[-_MARGIN:] == 255).all(), "written past an allocation"


_VISIBLE_ALLOCATORS = SimpleNamespace(  # to a mode, which the quick ones are not
    _empty_strided_cpu=lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype),
    _empty_strided_cuda=lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cuda"),
)


class Trial:
    """One case. `model` draws what a GPU compiles kernels for, and there it serves many seeds. `rng` draws the rest."""

    def __init__(self, seed, target, checked):
        self.seed, self.device, self.checked, self.small = seed, target.device, checked, target.interpreted
        self.model = random.Random(f"model {seed // 20 if target.device == 'cuda' else seed}")
        self.rng, self.generator = random.Random(seed), torch.Generator().manual_seed(seed)
        self.index_dtype = self.model.choice([torch.int32, torch.int64])
        self.guards, self.spoilt, self.notes = [], False, []
        # Hopper hands most random layouts to Triton, so three of its models in four get aligned ones.
        self.layouts = None if target.backend == "hopper" and seed // 20 % 4 else self.model

    def place(self, tensor):
        """A copy with random strides, between guards."""
        if tensor is None:
            return None
        is_index = tensor.dtype in (torch.bool, torch.int32, torch.int64)
        self.guards.append(Guarded(tensor[..., None], rng=self.rng) if is_index else Guarded(tensor, rng=self.layouts))
        return self.guards[-1].view[..., 0] if is_index else self.guards[-1].view

    def place_cache(self, cache):
        if cache._pool.format.packing:
            return cache
        if cache._pool.latent:
            return pf.Cache.latent(self.place(cache.k[..., 0, :]), cache.v.shape[-1], kv_scale=cache.k_scale)
        return mapped(cache, self.place)

    def place_batch(self, batch):
        return replace(batch, **{name: self.place(value) for name, value in tensors_of(batch).items()})

    def will_spoil(self):
        return not self.checked or self.rng.random() < 0.3

    def spoil(self, **tensors):
        """Changes one index value. It may still be valid."""
        if choices := [(name, value) for name, value in tensors.items() if value is not None and value.numel()]:
            name, tensor = self.rng.choice(choices)
            index = tuple(self.rng.randrange(self.rng.choice([size, min(size, 2)])) for size in tensor.shape)
            near = [int(tensor[index]) % 2**30 + step for step in (-17, -1, 1, 2, 17)]
            tensor[index] = self.rng.choice(self.rng.choice([near, _WILD + _WILD_64 * (tensor.itemsize == 8)]))
            self.notes.append(f"{name}{list(index)} = {int(tensor[index])}")
            self.spoilt = True

    def attempt(self, call, *written):
        """The result to compare, or None if there was a clear error.

        Unless `checked`, a call that the host refused runs again without its checks, and a kernel must report it.
        """
        before, result = [tensor.clone() for tensor in written], None
        with contextlib.ExitStack() as stack:
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(self.rng.choice([1, 2, 5]))
            stack.enter_context(mock.patch.object(settings, "forced_splits", self.rng.choice([None, None, 1, 2, 5])))
            stack.enter_context(mock.patch.object(allocate, "guards", _VISIBLE_ALLOCATORS))
            stack.enter_context(mock.patch.object(scratch, "_KEPT_ROOMS", 0))
            for arena in scratch._arenas.values():
                arena.kept.clear()
            allocations = stack.enter_context(GuardedAllocations())
            try:
                with mock.patch.object(dispatch, "checks_values", lambda _: True):
                    result = call()
            except ValueError as error:
                if not self.spoilt or not _CLEAR_ERROR.match(str(error)):
                    raise
                assert_same_bits(written, before)
                if not self.checked:
                    self.notes.append(str(error))
                    assert_loud(call)
        assert pending_fault() is None
        for guard in (allocations, *self.guards):
            guard.assert_intact()
        return result

    def heads(self):
        kv_heads = self.model.choice([1, 1, 2, 3])
        groups = [1, 2, 5] if self.small else [1, 2, 4, 8, 16, self.model.randint(1, 40)]
        return kv_heads * self.model.choice(groups), kv_heads

    def dims(self):
        usual = [(64, 64), (128, 128), (128, 128), (192, 128), (256, 256), (576, 512), (512, 512), (320, 256)]
        widest = 40 if self.small else self.model.choice([20, 100, 512])
        odd = self.model.randint(1, widest), self.model.randint(1, widest)
        if self.small or self.model.random() < 0.4:
            return odd
        return self.model.choice(usual + [tuple(16 * (width % 16 + 1) for width in odd)] * 3)

    def format(self, dtype):
        """One with scales for each token or block, or a pair of different ones, beside queries of this dtype."""
        return self.model.choice([self.model.choice(NAMED), tuple(self.model.sample([*NAMED, *FP8, dtype], 2))])

    def page_size(self):
        return self.model.choice([1, 16, 16, 64, self.model.randint(2, 70)])


def assert_loud(call):
    """No call raises meanwhile, so that the later kernels meet the bad value too."""
    with mock.patch.object(faults, "raise_pending", lambda: None):
        try:
            call()
        except ValueError as error:  # from a check that reads back in any case
            assert _CLEAR_ERROR.match(str(error))
            refused = True
        else:
            refused = False
    assert pending_fault() or refused, "no kernel reported the bad value"


def fitted(dims, formats):
    """Each side's width, rounded up to whole blocks if any of the formats is NVFP4 there."""
    sides = zip(*map(pair_of, formats), strict=True)
    return tuple(-(-dim // 16) * 16 if "nvfp4" in side else dim for dim, side in zip(dims, sides, strict=True))


def tensors_of(batch):
    return {name: value for name, value in vars(batch).items() if torch.is_tensor(value)}


def check_alone(trial, case, result):
    """One request's last tokens have the same bits in a step of their own, on other threads and splits."""
    offsets, tree = case.batch.query_offsets, case.batch.tree
    request = trial.rng.randrange(len(offsets) - 1)
    first, end = offsets[request : request + 2].tolist()
    if tree is None:
        first = max(first, end - trial.rng.choice([1, 3, 40, end]))
    offsets = (torch.arange(len(offsets), device=offsets.device) > request) * (end - first)
    batch = replace(case.batch, query_offsets=offsets, tree=None if tree is None else tree[first:end])
    alone = replace(case, q=case.q[first:end], batch=batch)
    expected, out = [part[first:end].clone() for part in result], result[0][first:end].fill_(math.nan)
    lse = trial.attempt(lambda: INVARIANT.attend(alone, out))  # in another layout it might get another back end
    assert_same_bits((out, lse), expected)


def attend(trial):
    model, rng = trial.model, trial.rng
    entry = model.choice([*ENTRIES.values(), *[ENTRIES["dense"]] * 4, *[INVARIANT] * 2])
    heads, dims, spoils = trial.heads(), trial.dims(), trial.will_spoil()
    longest = 20 if trial.small else rng.choice([40, 150, 150, 700 if heads[0] * sum(dims) < 2048 else 150])
    arguments = random_step(trial.seed, longest) | {"heads": heads, "dims": dims, "dtype": model.choice(FLOATS)}
    if trial.small:
        arguments |= {"requests": [(min(new, 5), length) for new, length in arguments["requests"]], "tree": None}
    elif entry is INVARIANT and rng.random() < 0.5:  # past the fixed positions at which keys are cut
        more = (1600, 4500) if trial.device == "cuda" else (600, 1700)
        most = math.inf if arguments["tree"] else 64  # a tree has a word for each token
        arguments["requests"] = [(min(new, most), length + rng.randint(*more)) for new, length in arguments["requests"]]
    arguments |= {"page_size": trial.page_size() if model.random() < 0.85 else None, "latent": model.random() < 0.15}
    arguments |= {"index_dtype": trial.index_dtype, "poison": 1.0 if spoils else rng.choice([math.nan, math.inf])}
    # The CPU flushes a weight below exp(-87) to zero, which shows where the nearer keys' values are all 0.
    steepest = min(0.25, 70 / max(1, *map(max, arguments["requests"])))
    for name, drawer, value in (
        ("kv_dtype", model, model.choice(FP8)),
        ("softcap", model, rng.choice([0.5, 30.0])),
        ("alibi_slopes", model, torch.rand(heads[0], generator=trial.generator) * steepest),
        ("sink_logits", rng, 2 * torch.randn(heads[0], generator=trial.generator)),
        ("scale", rng, rng.choice([0.02, 0.1, -0.1, 0.0])),
    ):
        arguments |= {name: value} if drawer.random() < 0.25 else {}
    if model.random() < 0.3 and not (entry.latent or "token scales" in entry.lacks):
        format = trial.format(arguments["dtype"])
        arguments |= {"kv_dtype": format, "dims": fitted(dims, [format]), "latent": False}
    trial.notes += [entry.name, str(arguments)]

    case = entry.case(device=trial.device, **arguments)
    q = case.q.nan_to_num() if spoils else case.q  # a bad value may bring padding into view
    case = replace(case, q=trial.place(q), cache=trial.place_cache(case.cache), batch=trial.place_batch(case.batch))
    out = trial.place(q.new_full((*q.shape[:2], case.cache._pool.widths()[1]), math.nan))
    if spoils:
        unread = {"query_offsets": "uneven", "page_table": "page checks"}
        unread |= {"seq_lens": "page checks"} if case.batch.page_table is None else {}
        trial.spoil(
            **{name: each for name, each in tensors_of(case.batch).items() if unread.get(name) not in entry.lacks}
        )
    if (lse := trial.attempt(lambda: entry.attend(case, out), out)) is not None:
        entry.check(case, (out, lse))
        if entry is INVARIANT and not trial.spoilt:
            check_alone(trial, case, (out, lse))


def attend_to_prefixes(trial):
    model, rng, spoils = trial.model, trial.rng, trial.will_spoil()
    dtype, dims, (heads, kv_heads) = model.choice(FLOATS), trial.dims(), trial.heads()
    format = model.choice([None, None, model.choice(FP8), trial.format(dtype)])
    arguments = {"heads": (min(heads, 16 * kv_heads), kv_heads), "dims": fitted(dims, [format]), "dtype": dtype}
    arguments |= {"kv_dtype": format, "page_size": trial.page_size(), "index_dtype": trial.index_dtype}
    arguments |= {"latent": format in (None, *FP8) and dims[0] >= dims[1] and model.random() < 0.3}
    arguments |= {"poison": 1.0 if spoils else math.nan, "padding": rng.randrange(2), "seed": trial.seed}
    arguments |= {"softcap": 30.0} if model.random() < 0.2 else {}
    paths = [(("pair", 600),)] * 2 + random_paths(trial.seed, 3)[: 2 if trial.small else 8]
    counts, mask = rng.choices([1, 1, 1, 2, 3, 0, 20], k=5), pf.Mask(window=rng.choice([None, None, 900]))
    trial.notes.append(f"{paths}, {counts}, {mask}, {arguments}")

    case = tree_case(paths, trial.device, [1, 1, *counts], rng.randint(0, 100), **arguments)
    q, batch = trial.place(case.q.nan_to_num() if spoils else case.q), trial.place_batch(case.batch)
    case = replace(case, q=q, cache=trial.place_cache(case.cache), batch=batch, mask=mask)
    if spoils:
        trial.spoil(**tensors_of(batch))
    if result := trial.attempt(lambda: case.run(case.plan(max_query_len=1))):
        case.check(result)


def attend_to_choices(trial):
    model, rng, spoils = trial.model, trial.rng, trial.will_spoil()
    longest, dtype, dims = 20 if trial.small else rng.choice([40, 150, 400]), model.choice(FLOATS), trial.dims()
    arguments = random_step(trial.seed, longest) | {"heads": trial.heads(), "dtype": dtype}
    if trial.small:
        arguments |= {"requests": [(min(new, 5), length) for new, length in arguments["requests"]], "tree": None}
    format = model.choice([None, None, model.choice(FP8), trial.format(dtype)])
    arguments |= {"kv_dtype": format, "dims": fitted(dims, [format]), "poison": 1.0 if spoils else math.nan}
    arguments |= {"page_size": trial.page_size() if model.random() < 0.85 else None, "index_dtype": trial.index_dtype}
    arguments |= {"latent": format in (None, *FP8) and dims[0] >= dims[1] and model.random() < 0.2}
    size, by = model.choice(
        [(1, None), (3, None), (4, None), (16, None), (128, None), (8, "distance"), (0, "position"), (0, "distance")]
    )
    trial.notes.append(f"blocks of {size}, bias by {by}, {arguments}")

    case = whole = make_case(device=trial.device, **arguments)
    if size:
        whole = copy.deepcopy(case) if spoils else case  # a bad value may bring unlisted keys into view
        shape = {"each_head": rng.random() < 0.7, "tail": rng.random() < 0.5, "dtype": trial.index_dtype}
        case = with_blocks(case, size, rng.choice([1, 5, longest // size + 2]), seed=trial.seed, **shape)
        case.options["blocks"] = replace(blocks := case.options["blocks"], ids=trial.place(blocks.ids))
    if by:
        shape = {"each_token": rng.random() < 0.7, "each_head": rng.random() < 0.7, "dtype": model.choice(FLOATS)}
        case = with_bias(case, by, rng.choice([1, 20, 200]), seed=trial.seed, **shape)
        values = case.options["bias"].values
        case.options["bias"] = pf.Bias(trial.place(values.nan_to_num(neginf=-math.inf) if spoils else values), by)
    q = trial.place(case.q.nan_to_num() if spoils else case.q)
    case = replace(case, q=q, cache=trial.place_cache(whole.cache), batch=trial.place_batch(case.batch))
    if spoils:
        trial.spoil(ids=case.options["blocks"].ids if size else None, page_table=case.batch.page_table)
    if result := trial.attempt(case.run):
        case.check(result)
        trial.attempt(lambda: check_mass(case, rng.randint(0, longest + 9)))


def attend_to_selections(trial):
    model, rng = trial.model, trial.rng
    kinds = model.choice([[None, *FP8], [None, *FORMATS_OF[512], FP8[0]], [None, *FORMATS_OF[576]]])
    kinds = model.choices(kinds, k=model.randint(1, 3))
    heads, kv_heads = trial.heads()
    layout = {"heads": heads, "dtype": model.choice(FLOATS), "page_size": trial.page_size(), "pages": rng.randint(2, 9)}
    if model.random() < 0.3:
        kinds = model.choices([None, trial.format(layout["dtype"]), trial.format(layout["dtype"])], k=len(kinds))
        layout |= {"dims": fitted(trial.dims(), kinds), "kv_heads": kv_heads}
    elif not any(isinstance(kind, str) for kind in kinds):
        layout |= {"dims": (dims := trial.dims()), "kv_heads": kv_heads if dims[0] < dims[1] or kv_heads > 1 else None}
    layout |= {"lens": model.random() < 0.5, "sinks": model.random() < 0.5, "index_dtype": trial.index_dtype}
    widths = [rng.choice([0, 1, 33, 64, rng.randint(1, 40 if trial.small else 400)]) for _ in kinds]
    trial.notes.append(f"{kinds} {widths} {layout}")

    pairs = list(zip(kinds, widths, strict=True))
    case = make_sparse(pairs, trial.device, tokens=rng.randint(0, 5), seed=trial.seed, **layout)
    case.q = trial.place(case.q)
    case.selections = [
        pf.Selection(trial.place_cache(each.cache), trial.place(each.slots), trial.place(each.lens))
        for each in case.selections
    ]
    out = trial.place(case.q.new_full((*case.q.shape[:2], case.selections[0].cache._pool.widths()[1]), math.nan))
    if trial.will_spoil():
        chosen = rng.choice(case.selections)
        trial.spoil(slots=chosen.slots, lens=chosen.lens)
    options = {"out": out, "return_lse": True, **case.options}
    if result := trial.attempt(lambda: pf.sparse_attention(case.q, *case.selections, **options), out):
        exact = pf.reference.sparse_attention(case.q, *case.selections, **case.options)
        if trial.spoilt and exact.isnan().any():  # a valid slot that holds NaN
            assert torch.equal(out.isnan().any(2), exact.isnan().any(2))
        else:
            case.check(result)


def append(trial):
    model, rng = trial.model, trial.rng
    dtype, kind = model.choice(FLOATS), model.choice([None, None, model.choice(FP8), model.choice([*KEY_DIMS])])
    scaled = model.random() < 0.35
    kind = trial.format(dtype) if scaled else kind
    places, packed = (rng.randint(1, 6), trial.page_size()), kind in KEY_DIMS
    heads, dims = (1, [KEY_DIMS[kind]]) if packed else (trial.heads()[1], fitted(trial.dims(), [kind]))
    trial.notes.append(f"{dtype} {kind} {places} {heads} {dims}")
    slots = rng.sample([*range(math.prod(places)), -1, -1], rng.randint(0, min(math.prod(places), 9)))
    slots = trial.place(torch.tensor(slots, dtype=trial.index_dtype, device=trial.device))
    new = [torch.randn((len(slots), heads, dim), generator=trial.generator) * 2 ** rng.randint(-9, 9) for dim in dims]
    new = [trial.place(side.to(trial.device, dtype)) for side in new]
    scale = 0.37 if kind in FP8 else None
    if packed:
        raw = packed_pages(kind, *places, trial.device, gap=model.choice([4, 64]))
        cache, written = pf.Cache.packed(raw, kind), [raw._base]
    elif scaled:
        held, head_scales = [torch.ones(*places, heads, dim) for dim in dims], (0.37, 5.0)
        cache = trial.place_cache(quantised_cache(*held, kind, trial.device, head_scales))
        written = stored_in(cache)
    else:
        written = [trial.place(torch.ones(*places, heads, dim).to(kind or dtype).to(trial.device)) for dim in dims]
        cache = pf.Cache(*written, k_scale=scale, v_scale=scale)
    expected = [side.cpu().contiguous().clone() for side in written]
    rotary = q = None
    if dims[0] > 1 and model.random() < 0.4:
        rotary, q = rotary_and_queries(trial, new[0])
    if trial.will_spoil():
        trial.spoil(slots=slots, positions=rotary and rotary.positions)
    options, queries = {"rotary": rotary, "q": q}, [] if q is None else [q]
    originals = [each.clone() for each in (new[0], *queries)]
    if not trial.attempt(lambda: pf.append(cache, *[*new, None][:2], slots, **options) is None, *written, *queries):
        return
    assert_same_bits(new[0], originals[0])
    if rotary:
        rotary = rotary if queries else replace(rotary, positions=rotary.positions * (slots != -1))
        new[0], *expected_queries = (rotated(each, rotary) for each in originals)
        assert_same_bits(queries, expected_queries)
    named = slots.cpu() != -1
    chosen = slots.cpu()[named].long()
    assert ((chosen >= 0) & (chosen < math.prod(places))).all()
    if len(chosen.unique()) < len(chosen):  # unspecified
        return
    if scaled:
        for side, values in zip(held, new, strict=True):
            side.flatten(0, 1)[chosen] = values.cpu()[named].float()
        assert_same_bits(written, stored_in(quantised_cache(*held, kind, "cpu", head_scales)))
        decoded = pf.reference.read(cache, slots)
        assert_same_bits(trial.attempt(lambda: pf.read(cache, slots)), [side.float() for side in decoded])
        return
    for side, values in zip(expected, (each.cpu()[named] for each in new), strict=True):
        if packed:
            quantise(side.as_strided(raw.shape, raw.stride()), kind, values[:, 0], chosen)
        else:
            largest = torch.finfo(side.dtype).max
            codes = (values.float() / torch.tensor([scale or 1.0])).clamp(-largest, largest).to(side.dtype)
            side.flatten(0, 1).view(torch.uint8)[chosen] = codes.contiguous().view(torch.uint8)
    assert_same_bits(written, expected)


def rotary_and_queries(trial, k):
    model, (tokens, _, dim), rows = trial.model, k.shape, trial.rng.randint(1, 40)
    angles = torch.rand(rows, model.choice([dim // 2, model.randint(1, dim // 2)]), generator=trial.generator) * 7
    cos_sin = trial.place(torch.cat([angles.cos(), angles.sin()], 1).to(trial.device, model.choice(FLOATS)))
    positions = torch.randint(rows, (tokens,), generator=trial.generator).to(trial.device, trial.index_dtype)
    rotary = pf.Rotary(cos_sin, trial.place(positions), interleaved=model.random() < 0.5, last=model.random() < 0.5)
    width = model.randint(cos_sin.shape[1], 576) if rotary.last else dim
    q = torch.randn((tokens, trial.heads()[0], width), generator=trial.generator).to(k)
    trial.notes.append(f"{rotary}, q of {list(q.shape)}")
    return rotary, trial.place(q) if model.random() < 0.7 else None


def copy_slots(trial):
    model, rng, caches, written = trial.model, trial.rng, [], []
    for _ in range(model.randint(1, 2 if trial.small else 4)):
        dtype, places = model.choice(FLOATS), (rng.randint(1, 6), trial.page_size())
        kind = model.choice([dtype, model.choice(FP8), trial.format(dtype), model.choice([*KEY_DIMS])])
        if kind in KEY_DIMS:
            raw = packed_pages(kind, *places, trial.device, gap=model.choice([4, 64]))
            cache, stored = pf.Cache.packed(raw, kind), [raw._base]
        else:
            (key_dim, value_dim), places = fitted(trial.dims(), [kind]), places[model.random() < 0.2 :]
            cache = pf.Cache.zeros((*places, trial.heads()[1], key_dim), kind, v_dim=value_dim, device=trial.device)
            stored = stored_in(cache := trial.place_cache(cache))
        for each in stored:
            data = torch.randint(256, (*each.shape[:-1], each.shape[-1] * each.itemsize), generator=trial.generator)
            each.copy_(data.byte().view(each.dtype))
        caches, written = [*caches, cache], written + stored
    trial.notes.append(str(caches))
    slots = [*range(min(cache.k.shape[:-2].numel() for cache in caches)), -1]
    target = rng.sample(slots, rng.randint(0, min(len(slots), 40 if trial.small else 200)))
    pairs = torch.tensor([rng.choices(slots, k=len(target)), target], dtype=trial.index_dtype, device=trial.device)
    source, target = map(trial.place, pairs)
    if trial.will_spoil():
        trial.spoil(source=source, target=target)
    before = [each.clone() for each in written]
    if not trial.attempt(lambda: pf.copy_slots(caches, source, target) is None, *written):
        return
    actual = [each.clone() for each in written]
    for each, values in zip(written, before, strict=True):
        each.copy_(values)
    pf.reference.copy_slots(caches, source, target)
    if len(target.unique()) == len(target):  # otherwise unspecified
        assert_same_bits(actual, written)


def pick_entries(trial):
    model, rng = trial.model, trial.rng
    format = model.choice([None, FP8[0], *PACKED])
    layout = {"format": format, "dim": 128 if format in PACKED else model.randint(1, 128), "ratio": rng.randint(1, 5)}
    layout |= {"heads": model.randint(1, 128), "dtype": model.choice(FLOATS), "page_size": trial.page_size()}
    longest = 60 if trial.small else 900
    requests = [(rng.randint(0, 3 if trial.small else 12), rng.randint(0, longest)) for _ in range(rng.randint(1, 3))]
    trial.notes.append(f"{requests} {layout}")
    case = make_index_case(requests, trial.device, index_dtype=trial.index_dtype, seed=trial.seed, **layout)
    case.q, case.weights, case.batch = trial.place(case.q), trial.place(case.weights), trial.place_batch(case.batch)
    if trial.will_spoil():
        trial.spoil(**tensors_of(case.batch))
    count = rng.choice([1, 7, 64, 512])
    picks = trial.attempt(lambda: case.top_k(count))
    if picks and not (trial.spoilt and any(scores.isnan().any() for _, scores, _ in case.exact())):
        case.check_picks(picks)


def compress(trial):
    model, rng = trial.model, trial.rng
    ratio, heads, dim = model.choice([1, 2, 4, 7]), model.randint(1, 2), model.randint(1, 150)
    length = rng.randint(ratio, 40)
    trial.notes.append(f"ratio {ratio}, {heads} heads of {dim}, {length} tokens")
    stream = Stream(trial.device, length, ratio, heads, dim, model.choice(FLOATS), biased=model.random() < 0.5)
    ends = [rng.randint(0, length) for _ in range(2)]
    if trial.will_spoil():  # it has no reference for a step alone
        step = stream.arguments([range(end, length) for end in ends])
        step |= {"batch": trial.place_batch(step["batch"]), "entry_table": trial.place(step["entry_table"])}
        trial.spoil(**tensors_of(step["batch"]), entry_table=step["entry_table"])
        if new := trial.attempt(lambda: pf.compress(**step)):
            assert (new.slots >= -1).all() and not new.values[new.slots == -1].any()
    else:
        stream.check(trial.attempt(lambda: stream.run([ends, [length] * 2])))


def run(seed, target, checked=True, kind=None):
    """Without `checked`, each case has a changed index value."""
    trial = Trial(seed, target, checked)
    kinds = [attend, attend_to_choices, attend_to_selections, append, copy_slots, pick_entries, compress]
    kind = kind or trial.model.choices([*kinds, change_between_calls], [55, 12, 13, 9, 3, 5, 3, 12 * checked])[0]
    try:
        kind(trial)
    except Exception as error:
        error.add_note(f"seed {seed}, {kind.__name__}: {'; '.join(trial.notes)}")
        raise
