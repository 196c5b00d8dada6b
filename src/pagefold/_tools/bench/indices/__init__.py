"""`pagefold bench --suite indices`: the index builders beside upstream's kernels, plain torch and a copy."""

import torch

from pagefold._tools.bench.contest import Suite
from pagefold._tools.bench.indices import deepseek, lists
from pagefold._tools.bench.indices.row import PEERS

SUITE = Suite(lambda device: [*lists.ROWS, *deepseek.ROWS], PEERS, [torch.int32])
