"""What `pagefold bench --suite` offers besides attention, whose rows come from a workload file."""

from pagefold._tools.bench import choices, flash_attn, indexer, indices, invariance, long_context, top_blocks
from pagefold._tools.bench.contest import Suite

SUITES: dict[str, Suite] = {
    "choices": choices.SUITE,
    "flash-attn": flash_attn.SUITE,
    "indexer": indexer.SUITE,
    "indices": indices.SUITE,
    "invariance": invariance.SUITE,
    "long-context": long_context.SUITE,
    "top-blocks": top_blocks.SUITE,
}
