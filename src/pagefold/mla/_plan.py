"""Which requests of a step are absorbed and which expanded."""

import copy
import itertools
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from pagefold._contract.limits import MAX_TREE_TOKENS
from pagefold._core import validate
from pagefold._core.batch import Batch
from pagefold._core.cache import Cache
from pagefold._core.mask import CAUSAL, Mask
from pagefold._core.plan import Plan as KernelPlan
from pagefold._core.plan import Snapshot, check_batch, step_of
from pagefold._core.plan import plan as plan_kernel
from pagefold._torch import tracing
from pagefold._torch.private import graph_break
from pagefold.mla import _absorbed
from pagefold.mla._expanded import Expansion, Workspace, upload
from pagefold.mla._guard import Guard
from pagefold.mla._host import host_view
from pagefold.mla._layer import Layer, Weights, layer_of
from pagefold.mla._mixed import Mixed, key_of
from pagefold.mla._pieces import Cutter, Piece, Request


@dataclass(eq=False, repr=False)
class Plan(Snapshot):
    """What `mla.plan` returns and `mla.attention` takes: a snapshot of the step, for any threads and streams."""

    _layer: Layer
    _device: torch.device
    _rows: tuple[int, int]  # the fewest and the most that q may have
    _step: KernelPlan | Mixed  # the first if all requests are absorbed
    _key: Tensor | None = None  # of the second, for a compiled graph

    def explain(self) -> str:
        """A line for each form that the step uses."""
        step = self._step
        absorbed = step if isinstance(step, KernelPlan) else step.absorbed and step.absorbed[0]
        lines = ["absorbed: " + absorbed.explain().partition("\n")[0]] if absorbed else []
        return "\n".join([*lines, f"expanded: {step.expansion.explain()}"] if isinstance(step, Mixed) else lines)

    def __copy__(self) -> Self:
        """Only a plan of absorbed requests can be refilled, so copies of any other share its step."""
        return replace(self, _step=copy.copy(self._step) if isinstance(self._step, KernelPlan) else self._step)

    def __repr__(self) -> str:
        return f"mla.Plan(device={self._device}, {self._layer})"


def plan(
    q: Tensor,
    cache: Cache,
    weights: Weights,
    batch: Batch,
    mask: Mask = CAUSAL,
    *,
    query_offsets_cpu: Tensor | None = None,
    seq_lens_cpu: Tensor | None = None,
    form: Literal["absorbed", "expanded"] | None = None,
    workspace_bytes: int = 256 * 2**20,
    reuse: Plan | None = None,
) -> Plan:
    """Prepares a step for every MLA layer of these dimensions.

    Args:
        q: As for `mla.attention`. Of `q`, `cache` and `weights`, only shapes and dtypes are read.
        cache: Likewise.
        weights: Likewise.
        batch: The requests. The plan copies all that it needs, page numbers too, so its tensors may then change.
        mask: The layers' visibility rule.
        query_offsets_cpu: The batch's `query_offsets`, on the host.
        seq_lens_cpu: Its `seq_lens`, or upper bounds of them. Without these two, a batch on a GPU is read back, which
            waits for the device, unless `form` is "absorbed".
        form: The default chooses for each request the form with fewer multiply-adds.
        workspace_bytes: The most memory for gathered latents and expanded keys and values.
        reuse: A plan to refill in place and return, as for `pagefold.plan`. It needs `form="absorbed"`.
    """
    layer = layer_of(q, cache, weights)
    check_batch(batch, cache, mask)
    if not (compiling := is_dynamo_compiling()):
        tracing.refuse_tracers("mla.plan", vars(batch))
    workspace_bytes = validate.integer("workspace_bytes", workspace_bytes, 0)
    _check_form(form, reuse, layer)
    if form == "absorbed" and query_offsets_cpu is None and seq_lens_cpu is None:
        return _all_absorbed(layer, q.shape[0], cache, batch, mask, [], reuse)
    if compiling:
        graph_break('mla.plan reads lengths: plan outside, or pass form="absorbed" and no host copies')
    hosts = query_offsets_cpu, seq_lens_cpu
    return _by_lengths(layer, q.shape[0], cache, batch, mask, hosts, form, workspace_bytes, reuse)


@tracing.outside_graphs
def _by_lengths(
    layer: Layer,
    tokens: int,
    cache: Cache,
    batch: Batch,
    mask: Mask,
    hosts: tuple[Tensor | None, Tensor | None],
    form: str | None,
    workspace_bytes: int,
    reuse: Plan | None,
) -> Plan:
    device, world = batch.seq_lens.device, (batch.shard or (0, 1))[1]
    if form != "absorbed" and device.type == "cuda":
        with torch.cuda.device(device):
            if torch.cuda.is_current_stream_capturing():
                raise ValueError(f'form={form!r} depends on lengths, which a CUDA graph would fix: pass "absorbed"')
    step = step_of(batch, mask)
    offsets, seq_lens, requests = host_view(step, tokens, layer.page_size, *hosts)
    pieces: list[list[Piece]] = []  # of each request: none if it is absorbed
    if form != "absorbed":
        workspace = Workspace.within(workspace_bytes, layer, world)
        cutter = Cutter(step, requests, workspace.page_size, workspace.pages)
        pieces = [_pieces_of(layer, cutter, workspace.page_size, form, *each) for each in enumerate(requests)]
        if batch.tree_offsets is not None:  # a piece would not keep a tree's earlier levels
            pieces = [cut if each.queries > MAX_TREE_TOKENS else [] for each, cut in zip(requests, pieces, strict=True)]
    if not any(pieces):
        return _all_absorbed(layer, tokens, cache, batch, mask, requests, reuse)

    rows = int(offsets[-1])
    whole = _plan_absorbed(layer, tokens, cache, batch, mask, requests)
    guard = Guard(whole, step, offsets, None if hosts[1] is None else seq_lens)
    expansion = Expansion(layer, batch, mask, workspace, cutter, [*itertools.chain(*pieces)], guard.sound())
    others, absorbed = [Request(0, 0, 0) if cut else each for each, cut in zip(requests, pieces, strict=True)], None
    if any(each.queries for each in others):
        part, kept = _without_other_tokens(batch, offsets, [each.queries for each in others])
        absorbed = _plan_absorbed(layer, len(kept), cache, part, mask, others), kept
    mixed = Mixed(rows, expansion, guard, absorbed)
    return Plan(layer, device, (rows, tokens), mixed, key_of(mixed))


def _all_absorbed(
    layer: Layer, tokens: int, cache: Cache, batch: Batch, mask: Mask, requests: list[Request], reuse: Plan | None
) -> Plan:
    step = _plan_absorbed(layer, tokens, cache, batch, mask, requests, None if reuse is None else reuse._step)
    return Plan(layer, batch.seq_lens.device, (0, tokens), step) if reuse is None else reuse


def _plan_absorbed(
    layer: Layer, tokens: int, cache: Cache, batch: Batch, mask: Mask, requests: list[Request], reuse: Any = None
) -> KernelPlan:
    """`requests` give the hints, and may be left empty."""
    queries = max(each.queries for each in requests) if requests else None
    keys = max(each.keys for each in requests) if requests else None
    q = _absorbed.query_like(layer, tokens)
    return plan_kernel(q, cache, batch, mask, max_query_len=queries, max_seq_len=keys, reuse=reuse)


def _without_other_tokens(batch: Batch, offsets: Tensor, query_lens: list[int]) -> tuple[Batch, Tensor]:
    """The batch in which only the requests with `query_lens` above 0 have tokens, and which rows of q those were."""
    device, kept = batch.seq_lens.device, torch.tensor([0, *query_lens], device="cpu")
    is_kept = torch.repeat_interleave(kept[1:] > 0, offsets.diff())
    rows = upload(is_kept.nonzero()[:, 0], device)
    if (tree := batch.tree) is not None and batch.tree_offsets is None:
        # It may end before the tokens of requests without keys, which read no word.
        tree = torch.cat([tree, rows.new_zeros(len(is_kept))])[rows]
    return replace(batch, query_offsets=upload(kept.cumsum(0), device), tree=tree), rows


def check_layer(name: str, planned: Plan, layer: Layer) -> None:
    if not isinstance(planned, Plan):
        raise TypeError(f"{name} is {planned!r}: pass a result of pagefold.mla.plan")
    if layer != planned._layer:
        fields = zip(Layer._fields, planned._layer, layer, strict=True)
        changes = "; ".join(f"{field}={old}, not {new}" for field, old, new in fields if old != new)
        raise ValueError(f"{name} was made for a layer of other dimensions ({changes}): make a plan for this one")


def _check_form(form: str | None, reuse: Plan | None, layer: Layer) -> None:
    if form not in (None, "absorbed", "expanded"):
        raise ValueError(f'form={form!r}: pass "absorbed", "expanded", or None to choose by cost')
    if reuse is not None:
        check_layer("reuse", reuse, layer)
        if form != "absorbed" or isinstance(reuse._step, Mixed):
            raise ValueError('reuse cannot follow a change of chunks: make both plans with form="absorbed"')


def _pieces_of(
    layer: Layer, cutter: Cutter, page_size: int, form: str | None, index: int, request: Request
) -> list[Piece]:
    """Empty if the request is absorbed, or has nothing to attend to. One query shares an expansion with no other."""
    if request.queries < (1 if form else 2) or not cutter.pages_of(request.keys):
        return []
    pieces = cutter.cut(index, request)
    keys = sum(each.pages for each in pieces) * page_size
    pairs_held = sum(each.pages * (each.stop - each.start) for each in pieces) * page_size
    pairs = request.queries * cutter.keys_seen(request)
    return pieces if form or layer.expanding_is_cheaper(request.queries, pairs, keys, pairs_held) else []
