"""`serve_sglang.py FOLDER` gives FOLDER/job.json to SGLang's engine, and writes FOLDER/answers.json.

The scheduler, a process of its own, notes each attention layer's call and each of pagefold's in FOLDER/calls.
"""

import json
import sys
from pathlib import Path

FOLDER = Path(sys.argv[1])


def watched_scheduler(*arguments, **keywords):
    from sglang.srt.layers.radix_attention import RadixAttention
    from sglang.srt.managers.scheduler import run_scheduler_process

    import pagefold as pf

    log = (FOLDER / "calls").open("a", buffering=1)

    def watch(owner, name, words):
        function = getattr(owner, name)

        def watched(*arguments, **keywords):
            print(*words(*arguments, **keywords), file=log)
            return function(*arguments, **keywords)

        setattr(owner, name, watched)

    def of_layer(layer, q, k, v, forward_batch, *_, **__):
        return "layer", forward_batch.forward_mode.name

    def of_plan(q, cache, batch, mask, invariant, **_):
        features = {"tree": batch.tree, "spans": batch.spans, "window": mask.window, "chunk": mask.chunk}
        features |= {"invariant": invariant or None, "ragged" if batch.page_table is None else "paged": True}
        return "plan", *(name for name, value in features.items() if value is not None), cache.k.dtype

    def of_attention(*_, sink_logits, softcap, **__):
        return "attention", *["sinks"] * (sink_logits is not None), *["softcap"] * (softcap is not None)

    watch(RadixAttention, "forward", of_layer)
    watch(pf, "plan", of_plan)
    watch(pf, "attention", of_attention)
    from pagefold.engines.sglang import _tables

    watch(_tables, "window_table", lambda *_: ["window_pool"])
    run_scheduler_process(*arguments, **keywords)


def main():
    from sglang.srt.entrypoints.engine import Engine

    job = json.loads((FOLDER / "job.json").read_text())
    Engine.run_scheduler_process_func = staticmethod(watched_scheduler)
    engine = Engine(**job["options"])
    sampling = {"temperature": 0, "max_new_tokens": job["new_tokens"], "ignore_eos": True}
    answers = [engine.generate(**each, sampling_params=sampling, return_logprob=True) for each in job["rounds"]]
    (FOLDER / "answers.json").write_text(json.dumps(answers, default=str))
    engine.shutdown()


if __name__ == "__main__":
    main()
