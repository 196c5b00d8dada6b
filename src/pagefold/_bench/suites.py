"""What `pagefold bench --suite` offers besides attention, whose rows come from a workload file."""

from pagefold._bench import indexer, indices, long_context
from pagefold._bench.contest import Suite

SUITES: dict[str, Suite] = {"indexer": indexer.SUITE, "indices": indices.SUITE, "long-context": long_context.SUITE}
