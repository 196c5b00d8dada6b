"""`pagefold bench --suite top-blocks`: each block-sparse model's choice of blocks, beside its kernels in vLLM."""

import torch

from pagefold._tools.bench.contest import Suite
from pagefold._tools.bench.top_blocks import engines, plain, row

SUITE = Suite(row.rows, [*engines.PEERS, *plain.PEERS], [torch.bfloat16])
