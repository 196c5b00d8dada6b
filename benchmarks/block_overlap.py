"""Measures how alike neighbouring tokens' chosen blocks are in a real model, which `bench --suite choices` imitates.

    python benchmarks/block_overlap.py

Each of SmolLM2's KV heads chooses a 32nd of 4,096 keys by Quest's bounds, in Python's documentation
(`pydoc_data.topics`, Python Software Foundation). A figure is the blocks that 8 neighbours choose between them, over
those of one: the mean of all layers, for the last 512 tokens.
"""

from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from torch import Tensor

import pagefold as pf

MODEL, KEYS, LAST, NEIGHBOURS, PAGE_SIZE = "HuggingFaceTB/SmolLM2-135M-Instruct", 4096, 512, 8, 64
unions: dict[int, list[float]] = {4: [], 8: [], 16: []}  # by the size of a block


def measuring(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: None, **options: Any) -> Any:
    keys = k[0].transpose(0, 1).contiguous().unflatten(0, (-1, PAGE_SIZE))
    table, queries = torch.arange(len(keys))[None], q[0, :, -LAST:].transpose(0, 1)
    prompt, last = (pf.Batch(torch.tensor([0, new]), torch.tensor([KEYS]), table) for new in (KEYS, LAST))
    for size, found in unions.items():
        bounds = pf.Cache.zeros((len(keys), PAGE_SIZE // size, *keys.shape[2:]), torch.float32)
        pf.indexer.update_bounds(bounds, pf.Cache(keys, keys), prompt, block_size=size, tokens=KEYS)
        ids = pf.indexer.top_blocks(queries, bounds, last, KEYS // 32 // size, block_size=size, score="bounds")
        joined = ids.unflatten(0, (-1, NEIGHBOURS)).transpose(1, 2).flatten(2).sort().values
        found.append(float((joined.diff().ne(0).sum(2) + 1.0).mean()) / ids.shape[2])
    return transformers.AttentionInterface()["sdpa"](module, q, k, v, mask, **options)


def main() -> None:
    transformers.AttentionInterface.register("measuring", measuring)
    model = transformers.AutoModel.from_pretrained(MODEL, dtype=torch.float32, attn_implementation="measuring")
    text = transformers.AutoTokenizer.from_pretrained(MODEL)(topics["types"], return_tensors="pt").input_ids
    with torch.no_grad():
        model(text[:, :KEYS])
    for size, found in unions.items():
        print(f"blocks of {size}: {sum(found) / len(found):.2f}")


if __name__ == "__main__":
    main()
