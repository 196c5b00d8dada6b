"""Times the calls that an engine would write by hand, beside the same in plain torch. On a GPU, in CUDA graphs.

    python benchmarks/engine_calls.py

The step is 64 trees of 8 drafts, and the model has 32 layers of 32 query and 8 KV heads of 128, in bfloat16.
"""

import functools
import statistics
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

import pagefold as pf
from pagefold._tools.bench import timing

REQUESTS, PARENTS, DEPTH, LENGTH, PAGE_SIZE = 64, [-1, 0, 1, 2, 0, 4, 1, 0], 4, 256, 16
LAYERS, HEADS, KV_HEADS, DIM = 32, 32, 8, 128
TOKENS, PAGES = REQUESTS * len(PARENTS), REQUESTS * LENGTH // PAGE_SIZE
REPEATS = 16  # in one graph, to outweigh its launch

Row = tuple[str, Callable[[], object], Callable[[], object]]  # its name, ours, and plain torch


def index_rows(batch: pf.Batch, parents: Tensor) -> Iterator[Row]:
    offsets, rows = batch.query_offsets, torch.arange(TOKENS, device=parents.device)
    bits = torch.arange(len(PARENTS), device=parents.device)

    def owners() -> tuple[Tensor, Tensor]:
        return torch.searchsorted(offsets[1:-1], rows, right=True), rows < offsets[-1]

    def positions() -> Tensor:
        (owner, real), depth = owners(), (batch.tree[:, None] >> bits & 1).sum(1) - 1
        return ((batch.seq_lens - offsets.diff())[owner] + depth).where(real, 0)

    def slots() -> Tensor:
        owner, real = owners()
        key = ((batch.seq_lens - offsets[1:])[owner] + rows).where(real, 0)
        return (batch.page_table[owner, key // PAGE_SIZE] * PAGE_SIZE + key % PAGE_SIZE).where(real, -1)

    def tree() -> Tensor:
        first = offsets[owners()[0]]
        words, above = 1 << rows - first, (first + parents).where(parents >= 0, rows)
        for _ in range(DEPTH - 1):
            words = words | words[above]
        return words

    for row in (
        ("indices.positions", lambda: pf.indices.positions(batch, tokens=TOKENS), positions),
        ("indices.slots", lambda: pf.indices.slots(batch, PAGE_SIZE, tokens=TOKENS), slots),
        ("indices.tree", lambda: pf.indices.tree(parents, offsets), tree),
    ):
        assert torch.equal(row[1](), row[2]()), row[0]
        yield row


def copy_rows(pool: Tensor, slots: Tensor) -> Iterator[Row]:
    """Each request keeps the two drafts of its second branch."""
    source, target = (slots.view(REQUESTS, -1)[:, first : first + 2].flatten() for first in (4, 1))
    caches, flat = [pf.Cache(k, v) for k, v in pool], pool.view(2 * LAYERS, -1, KV_HEADS * DIM).view(torch.int64)
    ours, expected = functools.partial(pf.copy_slots, caches, source, target), flat[:, source]
    ours()
    assert torch.equal(flat[:, target], expected)
    yield "copy_slots, of a tensor for each layer", ours, lambda: [x.index_put_((target,), x[source]) for x in flat]
    yield "copy_slots, of one pool", ours, lambda: flat.index_copy_(1, target, flat.index_select(1, source))


def rotary_row(cache: pf.Cache, slots: Tensor, positions: Tensor) -> Row:
    qkv = torch.randn(TOKENS, HEADS + 2 * KV_HEADS, DIM, device=slots.device).bfloat16()
    (q, k, v), angles = qkv.split([HEADS, KV_HEADS, KV_HEADS], 1), torch.rand(LENGTH, DIM // 2) * 2 * torch.pi
    rotary = pf.Rotary(torch.cat([angles.cos(), angles.sin()], 1).to(qkv), positions)

    def plain() -> Tensor:
        (x, y), (cos, sin) = qkv[:, :-KV_HEADS].chunk(2, 2), rotary.cos_sin[positions, None].chunk(2, 2)
        rotated = torch.cat([x * cos - y * sin, y * cos + x * sin], 2)
        pf.append(cache, rotated[:, HEADS:], v, slots)
        return rotated

    ours, expected = functools.partial(pf.append, cache, k, v, slots, rotary=rotary, q=q), plain()
    ours()
    torch.testing.assert_close(torch.cat([q, pf.read(cache, slots, dtype=q.dtype)[0]], 1), expected, rtol=0, atol=0.07)
    return "append with rotary", ours, plain


def main() -> None:
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    offsets = torch.arange(0, TOKENS + 1, len(PARENTS), device=device)
    parents, table = offsets.new_tensor(PARENTS * REQUESTS), torch.randperm(PAGES, device=device).view(REQUESTS, -1)
    batch = pf.Batch(offsets, offsets.new_full((REQUESTS,), LENGTH), table, tree=pf.indices.tree(parents, offsets))
    pool = torch.randn(LAYERS, 2, PAGES, PAGE_SIZE, KV_HEADS, DIM, dtype=torch.bfloat16, device=device)
    slots, positions = pf.indices.slots(batch, PAGE_SIZE, tokens=TOKENS), pf.indices.positions(batch, tokens=TOKENS)
    rows = [*index_rows(batch, parents), *copy_rows(pool, slots), rotary_row(pf.Cache(*pool[0]), slots, positions)]
    print("call,pagefold_us,torch_us")
    for name, *calls in rows:
        actions = [timing.replayable(lambda _, call=call: call(), REPEATS, device) for call in calls]
        seconds = map(statistics.median, timing.interleaved(actions, device, cold=False))
        print(f'"{name}"', *(f"{each / REPEATS * 1e6:.1f}" for each in seconds), sep=",", flush=True)


if __name__ == "__main__":
    main()
