"""`serve_vllm.py JOB RESULT`, both JSON: starts an engine with the job's options, and serves its rounds in turn.

A round is a list of requests, each a prompt, its number of new tokens, and whether the prompt's logprobs are wanted.
A prompt is a list of tokens, or names a file that holds vLLM's own dictionary. An encoder answers with its states.
A model that `has_streams`, DeepSeek-V4 or V4.1, gets torch in place of its hyper-connections' kernels.
"""

import json
import operator
import os
import sys
import traceback
from pathlib import Path

import pytest
import torch
from support import vllm_cuda_models, vllm_media
from support.vllm_engine import count_calls


def serve(llm, requests):
    from vllm import PoolingParams, SamplingParams

    prompts = [
        torch.load(prompt, weights_only=False) if isinstance(prompt, str) else {"prompt_token_ids": prompt}
        for prompt, *_ in requests
    ]
    if llm.runner_type == "pooling":
        results = llm.encode(prompts, PoolingParams(use_activation=False), pooling_task="token_embed", use_tqdm=False)
        yield from ({"states": result.outputs.data.float().tolist()} for result in results)
        return
    greedy = {"temperature": 0, "ignore_eos": True, "detokenize": False, "logprobs": 0}
    sampling = [
        SamplingParams(max_tokens=new, prompt_logprobs=0 if all_ else None, **greedy) for _, new, all_ in requests
    ]
    for result in llm.generate(prompts, sampling, use_tqdm=False):
        (output,) = result.outputs
        steps = [*(result.prompt_logprobs or [])[1:], *output.logprobs]
        tokens = [*result.prompt_token_ids, *output.token_ids][-len(steps) :]
        logprobs = [step[token].logprob for step, token in zip(steps, tokens, strict=True)]
        yield {"tokens": list(output.token_ids), "logprobs": logprobs, "cached": result.num_cached_tokens}


def run(options, rounds, has_streams):
    from vllm import LLM
    from vllm.config import PoolerConfig
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda inspect: inspect()  # which saves importing vLLM twice
    patch, on_gpu = pytest.MonkeyPatch(), torch.cuda.is_available()
    if has_streams:
        (vllm_cuda_models.mix_streams_in_torch if on_gpu else vllm_cuda_models.run_on_the_cpu)(patch)
    if options.get("runner") == "pooling":
        options["pooler_config"] = PoolerConfig(task="token_embed")
    if "image" in options.get("limit_mm_per_prompt", ()):
        vllm_media.stand_in_for_gemma3s_resizer(patch)
    calls, llm = count_calls(patch), LLM(**options)
    config, served = llm.llm_engine.vllm_config, []
    for requests in rounds:
        calls.clear()
        served.append({"answers": list(serve(llm, requests)), "calls": dict(calls)})
    metrics = llm.get_metrics() if config.speculative_config else []
    return {
        "rounds": served,
        "full graphs": on_gpu and config.compilation_config.cudagraph_mode.has_full_cudagraphs(),
        "metrics": {each.name: each.value for each in metrics if hasattr(each, "value")},
        "share in use": on_gpu and 1 - operator.truediv(*torch.cuda.mem_get_info()),
    }


if __name__ == "__main__":
    job, result = map(Path, sys.argv[1:])
    try:
        result.write_text(json.dumps(run(**json.loads(job.read_text()))))
    except BaseException:
        traceback.print_exc()
    sys.stdout.flush()
    os._exit(not result.exists())  # without the engine's slow shutdown
