"""Prints the variants that Triton would compile in a warm-up, and those that serving then adds, with no GPU.

A process of its own, as for compile_triton.py.
"""

import json
from dataclasses import replace

from programs.compile_triton import MODELS, compile_instead_of_launching, make_case, pf, torch, triton
from support.radix import with_room_to_share

STEPS = [
    *([(1, seq_len)] * requests for requests in (1, 3, 16, 17) for seq_len in (1, 16, 100)),
    *([(tokens, 64)] for tokens in (2, 16, 64)),
    [(1, 5), (40, 40)],
]


def serve(model):
    def case_of(requests):
        case = make_case(requests, **MODELS[model])
        spans = torch.zeros(len(requests), 1, 2, dtype=torch.int32) if model == "extras" else None
        return replace(case, batch=replace(case.batch, spans=spans))

    first = case_of([(1, 1)])
    pf.warm_up(first.q.to("meta"), first.cache, first.batch, **first.options)
    yield
    for requests in STEPS:
        case = case_of(requests)
        k, v = (case.q.new_zeros(len(case.q), *side.shape[-2:]) for side in (case.cache.k, case.cache.v))
        pf.append(case.cache, k, None if model == "latent" else v, torch.full((len(k),), -1))
        case.run()
        case.options["sink_logits"] = torch.zeros(case.q.shape[1])
        case.run(replace(case, mask=pf.Mask(window=16)).plan(max_query_len=max(requests)[0]))
    with_room_to_share(case_of([(1, 1)] * 3)).run()
    yield


if __name__ == "__main__":
    compile_instead_of_launching(90)
    variants, report = [], {}
    triton.JITFunction._do_compile = lambda function, key, *_: variants.append((function.__name__, key))
    for name in ("llama", "extras", "ragged", "latent"):
        warm, served = ({*variants} for _ in serve(name))
        report[name] = [sorted(kernel for kernel, _ in each) for each in (warm, served - warm)]
        variants.clear()
    print(json.dumps(report))
