"""vLLM as a race drives it. It steps in this process."""

import os
import sys
import time
from typing import Any, ClassVar

from pagefold._tools.race.jobs import Job
from pagefold._tools.race.shapes import ACCEPTED, DRAFTS, LONGEST, Model


class Vllm:
    NAME = "vLLM"
    ENVIRONMENT: ClassVar = {
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_LOGGING_LEVEL": "ERROR",
    }
    CACHE_SIZE = "kv_cache_memory_bytes"
    BESIDE_OTHERS: ClassVar = {"gpu_memory_utilization": 0.01}  # which vLLM then only compares with what is free

    @staticmethod
    def arguments(model: Model) -> dict[str, Any]:
        arguments: dict[str, Any] = {"model": model.path}
        if model.is_random:
            arguments |= {"load_format": "dummy", "dtype": "bfloat16", "skip_tokenizer_init": True}
            arguments["max_model_len"] = LONGEST
        if model.drafter:
            drafts = {"method": "eagle", "model": model.drafter, "num_speculative_tokens": DRAFTS}
            accepted = {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": ACCEPTED}
            arguments["speculative_config"] = drafts | accepted
        return arguments

    def __init__(self, on_pagefold: bool, arguments: dict[str, Any]) -> None:
        os.environ["PAGEFOLD_VLLM"] = str(int(on_pagefold))
        from vllm import LLM

        if on_pagefold:  # a backend is chosen only for stock
            arguments = {name: value for name, value in arguments.items() if name != "attention_backend"}
        self._engine = LLM(**arguments).llm_engine
        if on_pagefold and "pagefold.engines.vllm._plugin" not in sys.modules:
            raise ValueError("vLLM did not load the plugin: install it with pip, and name it in VLLM_PLUGINS if set")
        model = self._engine.model_config
        if arguments.get("load_format") == "dummy" and hasattr(model.hf_text_config, "index_topk"):
            self._engine.apply_model(_spread_scores)
        self.longest, self.vocabulary = model.max_model_len, model.get_vocab_size()

    def serve(self, job: Job, prompts: list[list[int]], arrivals: list[float]) -> list[list[float]]:
        """The moments of each request's outputs: of all in a stream, and otherwise of the last."""
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        engine, kind = self._engine, RequestOutputKind.DELTA if job.rate else RequestOutputKind.FINAL_ONLY
        greedy = SamplingParams(temperature=0, max_tokens=job.new, ignore_eos=True, detokenize=False, output_kind=kind)
        outputs: list[list[float]] = [[] for _ in prompts]
        began, sent = time.perf_counter(), 0
        while sent < len(prompts) or engine.has_unfinished_requests():
            while sent < len(prompts) and arrivals[sent] <= time.perf_counter() - began:
                (prompt,) = engine.renderer.render_cmpl([{"prompt_token_ids": prompts[sent]}])
                engine.add_request(str(sent), prompt, greedy)
                sent += 1
            if engine.has_unfinished_requests():
                answers, now = engine.step(), time.perf_counter() - began
                for answer in answers:
                    outputs[int(answer.request_id)].append(now)
        return outputs

    def stop(self) -> None:
        self._engine.engine_core.shutdown()


def _spread_scores(model: Any) -> None:
    """Dummy weights are so small that an indexer's scores would all tie as float16, which changes a top-k's work."""
    for name, parameter in model.named_parameters():
        if name.endswith("norm.weight"):
            parameter.data.fill_(1)
        elif ".indexer." in name and parameter.dtype.itemsize > 1:
            parameter.data *= 64
