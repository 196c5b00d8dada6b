"""SGLang as a race drives it. Its scheduler is a child of this process."""

import asyncio
import os
import tempfile
import time
from typing import Any, ClassVar

from pagefold._tools.race.jobs import Job
from pagefold._tools.race.shapes import ACCEPTED, DRAFTS, LONGEST, Model


class Sglang:
    NAME = "SGLang"
    ENVIRONMENT: ClassVar = {"SGLANG_HOST_IP": "127.0.0.1"}
    CACHE_SIZE = "max_total_tokens"
    BESIDE_OTHERS: ClassVar = {"sleep_on_idle": True}  # or each that waits would spin on a core

    @staticmethod
    def arguments(model: Model) -> dict[str, Any]:
        arguments: dict[str, Any] = {"model_path": model.path}
        if model.is_random:
            arguments |= {"load_format": "dummy", "dtype": "bfloat16", "skip_tokenizer_init": True}
            arguments["context_length"] = LONGEST
        if model.drafter:
            arguments |= {"speculative_algorithm": "EAGLE", "speculative_draft_model_path": model.drafter}
            arguments |= {"speculative_num_steps": DRAFTS, "speculative_num_draft_tokens": DRAFTS + 1}
            arguments["speculative_eagle_topk"] = 1
        return arguments

    def __init__(self, on_pagefold: bool, arguments: dict[str, Any]) -> None:
        if arguments.get("load_format") == "dummy" and "speculative_algorithm" in arguments:
            os.environ.setdefault("SGLANG_SIMULATE_ACC_LEN", str(ACCEPTED))
        self._folder = tempfile.TemporaryDirectory()  # where the ranks meet, or torch would listen on every interface
        os.environ.setdefault("SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE", f"file://{self._folder.name}/store")
        from sglang import Engine

        self._engine = Engine(**arguments | ({"attention_backend": "pagefold"} if on_pagefold else {}))
        manager = self._engine.tokenizer_manager
        self.longest, self.vocabulary = manager.max_req_input_len, manager.model_config.vocab_size

    def serve(self, job: Job, prompts: list[list[int]], arrivals: list[float]) -> list[list[float]]:
        """The moments of each request's outputs: of all in a stream, and otherwise of the last request's last."""
        greedy, began = {"temperature": 0, "max_new_tokens": job.new, "ignore_eos": True}, time.perf_counter()

        async def streamed(prompt: list[int], arrival: float) -> list[float]:
            await asyncio.sleep(began + arrival - time.perf_counter())
            outputs = await self._engine.async_generate(input_ids=prompt, sampling_params=greedy, stream=True)
            return [time.perf_counter() - began async for _ in outputs]

        async def streams() -> list[list[float]]:
            return await asyncio.gather(*map(streamed, prompts, arrivals))

        if job.rate:
            return self._engine.loop.run_until_complete(streams())
        answers = self._engine.generate(input_ids=prompts, sampling_params=greedy)
        ended = time.perf_counter() - began
        for facts in (answer["meta_info"] for answer in answers):  # it shortens or ends what its cache cannot hold
            if facts["completion_tokens"] < job.new:
                raise ValueError(f"SGLang ended a request early ({facts['finish_reason']}): raise {self.CACHE_SIZE}")
        return [[ended]] * len(prompts)

    def stop(self) -> None:
        self._engine.shutdown()
        self._folder.cleanup()
