"""`compat.flash_attn` beside the same call of FlashAttention 3, with each side's planning timed.

A built-in row of attention has up to three forms: vLLM's call on its cache, version 3's on contiguous copies, and for
decodes of one length the call that appends. The peer "one-split" is our own call with `num_splits=1`.

A timed step has at least `_LAYERS` calls. As in a model, the first of ours meets new lengths and plans in full.
"""

import importlib
from typing import Any, NamedTuple

import torch

from pagefold._tools.bench import check, workload_file
from pagefold._tools.bench.contest import Contest, Suite
from pagefold._tools.bench.peers import fa3, vllm_fa
from pagefold._tools.bench.peers.interface import Call, Peer
from pagefold._tools.bench.problem import Problem
from pagefold._tools.bench.workload import Workload

_SPLITS = {"auto": 0, "unsplit": 1}
_LAYERS = 16


class Form(NamedTuple):
    workload: Workload
    kind: str  # "paged", "contiguous" or "append"

    @property
    def name(self) -> str:
        return f"{self.workload.name}-{self.kind}"

    def contest(self, dtype: torch.dtype, device: torch.device) -> Contest:
        problem = Problem(self.workload, dtype, device)
        error, tolerance = check.Expected(problem).error, check.TOLERANCE[dtype]
        if self.workload.kv_dtype:  # this call has its queries in FP8 too
            tolerance = check.FP8_PEER_TOLERANCE
        ours, held = _ours(0, (self, problem)), len(problem.layers)
        layers = -(-_LAYERS // held) * held if device.type == "cuda" else held
        return Contest(problem.work, ours, error, tolerance, (self, problem), layers, times_host=True)

    def call(self, library: Any, splits: int, problem: Problem) -> Call:
        call, held = self._call(library, splits, problem), len(problem.layers)
        return call._replace(run=lambda layer: call.run(layer % held))

    def _call(self, library: Any, splits: int, problem: Problem) -> Call:
        if self.kind == "paged":
            return vllm_fa.on_cache(library, 3, splits, problem, plans_ahead=False)
        if self.kind == "contiguous":
            return fa3.on_copies(library, {"num_splits": splits}, problem)
        return _appending(library, splits, problem)


def _appending(library: Any, splits: int, problem: Problem) -> Call:
    """Each call writes the last key again."""
    lengths, copies = problem.once(fa3.visible_keys)
    cached, layers = problem.indices(lengths) - 1, []
    for layer, sides in zip(problem.layers, copies, strict=True):
        caches = [side.unflatten(0, (len(lengths), -1)) for side in sides]
        layers.append((layer.q[:, None], *caches, *(side[:, -1:].clone() for side in caches)))
    options = {"cache_seqlens": cached, "causal": True, "num_splits": splits}
    return Call(lambda layer: library.flash_attn_with_kvcache(*layers[layer], **options), lambda out: out[:, 0])


def _ours(splits: int, given: tuple[Form, Problem]) -> Call:
    from pagefold.compat.flash_attn import v3, vllm

    form, problem = given
    return form.call(vllm if form.kind == "paged" else v3, splits, problem)


def forms_of(workload: Workload) -> list[Form]:
    """Those that FlashAttention 3 has."""
    if workload.warm or workload.alibi or workload.fp8_arithmetic or not workload.is_uniform:
        return []
    paged = not vllm_fa.FA3_PEER.declines("auto", workload, torch.bfloat16)
    contiguous = not workload.latent and not fa3.PEER.declines("split", workload, torch.bfloat16)
    appends = contiguous and workload.max_query_len == 1 and len(workload.groups) == 1
    kinds = {"paged": paged, "contiguous": contiguous, "append": appends}
    return [Form(workload, kind) for kind, exists in kinds.items() if exists]


def _rows(device: torch.device) -> list[Form]:
    rows = workload_file.load(workload_file.BUILT_IN)[workload_file.section_for(device)]
    return [form for row in rows if isinstance(row, Workload) for form in forms_of(row)]


def _upstream(peer: Peer, *kinds: str) -> Peer:
    def declines(path: str, form: Form, dtype: torch.dtype) -> str | None:
        if form.kind not in kinds:
            return f"is not run on the {form.kind} form"
        return peer.declines(peer.paths[0], form.workload, dtype)

    def prepare(path: str, given: tuple[Form, Problem]) -> Call:
        return given[0].call(importlib.import_module(peer.module), _SPLITS[path], given[1])

    return peer._replace(paged=None, paths=tuple(_SPLITS), declines=declines, prepare=prepare)


def _one_split(device_type: str) -> Peer:
    name, source = "one-split", ("pagefold", ("pagefold",))
    return Peer(name, device_type, None, *source, (name,), lambda *_: None, lambda _, given: _ours(1, given))


SUITE = Suite(
    _rows,
    [
        _upstream(vllm_fa.FA3_PEER, "paged"),
        _upstream(fa3.PEER, "contiguous", "append"),
        *map(_one_split, ("cpu", "cuda")),
    ],
    [torch.bfloat16, torch.float16],
)
