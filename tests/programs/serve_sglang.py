"""`serve_sglang.py FOLDER` gives FOLDER/job.json to SGLang's engine, and writes FOLDER/answers.json.

The scheduler, a process of its own, notes each attention layer's call and each of pagefold's in FOLDER/calls.
"""

import itertools
import json
import multiprocessing
import sys
from pathlib import Path
from types import SimpleNamespace

FOLDER = Path(sys.argv[1])
JOB = json.loads((FOLDER / "job.json").read_text())
ON_A_CPU = JOB["options"]["device"] == "cpu"
MIXES = JOB["options"].get("enable_mixed_chunk")  # which SGLang does only for requests that ask for no logprobs


def watched_scheduler(*arguments, **keywords):
    from sglang.srt.layers.radix_attention import RadixAttention
    from sglang.srt.managers.scheduler import Scheduler, run_scheduler_process
    from sglang.srt.model_executor.forward_context import get_attn_backend

    import pagefold as pf
    from pagefold.engines.sglang import _backend, _step, _tables

    log = (FOLDER / "calls").open("a", buffering=1)

    def watch(owner, name, words):
        function = getattr(owner, name)

        def watched(*arguments, **keywords):
            print(*words(*arguments, **keywords), file=log)
            return function(*arguments, **keywords)

        setattr(owner, name, watched)

    def of_layer(layer, q, k, v, forward_batch, *_, **__):
        if ON_A_CPU and forward_batch.forward_mode.is_decode():  # a row's last key is its own, in a branch too
            backend = get_attn_backend()
            step, size = backend.forward_metadata, backend.page_size
            pages = step.table.gather(1, (step.lens[:, None] - 1) // size)[:, 0]
            assert pages.tolist() == (forward_batch.out_cache_loc // size).tolist()
        return "layer", mode_of(forward_batch)

    def mode_of(batch):
        return "MIXED" if getattr(batch, "eager_mixed_as_extend", False) else batch.forward_mode.name

    def of_replay(_, batch, in_capture=False):
        return [] if in_capture else [f"replayed_{mode_of(batch)}"]

    def of_plan(q, cache, batch, mask, invariant, **_):
        features = {"tree": batch.tree, "spans": batch.spans, "window": mask.window, "chunk": mask.chunk}
        features |= {"invariant": invariant or None, "ragged" if batch.page_table is None else "paged": True}
        return "plan", *(name for name, value in features.items() if value is not None), cache.k.dtype

    def of_attention(*_, sink_logits, softcap, **__):
        return "attention", *["sinks"] * (sink_logits is not None), *["softcap"] * (softcap is not None)

    watch(RadixAttention, "forward", of_layer)
    watch(pf, "plan", of_plan)
    watch(pf, "attention", of_attention)
    watch(_tables, "window_table", lambda *_: ["window_pool"])
    watch(_backend, "_part", lambda batch: ["at_once" if batch.mha_one_shot else "in_chunks"])
    watch(_step.kinds, "report_plan", lambda _, __, ___, plan, ____: [plan._schedule.backend])
    watch(_backend.PagefoldBackend, "init_forward_metadata", lambda _, batch: [f"step_{mode_of(batch)}"])
    watch(_backend.PagefoldBackend, "init_forward_metadata_out_graph", of_replay)
    if ON_A_CPU:
        pass_for_a_gpu()
    else:
        share_short_prefixes(watch)
    if MIXES:
        note_logprobs(Scheduler)
    run_scheduler_process(*arguments, **keywords)


def share_short_prefixes(watch):
    """A tiny model's would not pay."""
    from pagefold.engines.sglang import _latent

    _latent._WORTH_A_WAIT, _latent._WORTH_A_GRAPH, _latent._QUERIES_FOR_A_KEY = 2**18, 2**18, 64
    watch(_latent, "give_chunks", lambda *_: ["in_groups"])


def pass_for_a_gpu():
    """SGLang has neither e5m2 caches nor invariant matrix products on a CPU, for want of kernels of its own."""
    import torch
    from sglang.srt.mem_cache import kv_cache_dtype
    from sglang.srt.model_executor.model_runner import ModelRunner

    kv_cache_dtype.current_platform = SimpleNamespace(is_cpu=lambda: False)
    ModelRunner.maybe_enable_batch_invariant_mode = lambda _: None
    torch.cuda.synchronize = lambda *_: None  # DeepSeek's drafter calls it on any device


def note_logprobs(scheduler):
    """Each request's best, by its id and its length."""
    run, log = scheduler.run_batch, (FOLDER / "logprobs").open("a", buffering=1)

    def run_batch(self, batch, *arguments, **keywords):
        result = run(self, batch, *arguments, **keywords)
        best = result.logits_output.next_token_logits.log_softmax(1).amax(1)
        for request, *numbers in zip(batch.reqs, batch.seq_lens.tolist(), best.tolist(), strict=True):
            print(request.rid, *numbers, file=log)
        return result

    scheduler.run_batch = run_batch


def add_logprobs(answer):
    noted = {(rid, int(n)): float(best) for rid, n, best in map(str.split, (FOLDER / "logprobs").open())}
    facts = answer["meta_info"]
    tokens = enumerate(answer["output_ids"], facts["prompt_tokens"])
    facts["output_token_logprobs"] = [(noted[facts["id"], length], token, None) for length, token in tokens]


def main():
    from sglang.srt.entrypoints.engine import Engine

    Engine.run_scheduler_process_func = staticmethod(watched_scheduler)
    # SGLang's processes then need not import it anew, which halves a start. The server's test lets it spawn them.
    if ON_A_CPU:
        multiprocessing.set_start_method("fork")
        multiprocessing.set_start_method = lambda *_, **__: None
    engine = Engine(**JOB["options"])
    sampling = {"temperature": 0, "max_new_tokens": JOB["new_tokens"], "ignore_eos": True}
    answers = [engine.generate(**each, sampling_params=sampling, return_logprob=not MIXES) for each in JOB["rounds"]]
    for answer in itertools.chain(*answers) if MIXES else ():
        add_logprobs(answer)
    (FOLDER / "answers.json").write_text(json.dumps(answers, default=str))
    engine.shutdown()


if __name__ == "__main__":
    main()
