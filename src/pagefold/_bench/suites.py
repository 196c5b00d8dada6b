"""What `pagefold bench --suite` offers besides attention, whose rows come from a workload file."""

from pagefold._bench import indexer, indices, invariance, long_context
from pagefold._bench.contest import Suite

SUITES: dict[str, Suite] = {
    "indexer": indexer.SUITE,
    "indices": indices.SUITE,
    "invariance": invariance.SUITE,
    "long-context": long_context.SUITE,
}
