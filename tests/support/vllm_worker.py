"""For `--worker-extension-cls`, by which vLLM imports this in each worker: there it counts pagefold's calls."""

import pytest
from support.vllm_engine import count_calls

_calls = count_calls(pytest.MonkeyPatch())


class Counter:
    def pagefold_calls(self):
        return dict(_calls)
