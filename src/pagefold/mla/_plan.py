"""Which requests of a step are absorbed and which expanded."""

import operator
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from pagefold import _eager, _validate
from pagefold._backends import cpu, dispatch
from pagefold._batch import Batch
from pagefold._cache import Cache
from pagefold._mask import CAUSAL, Mask
from pagefold._plan import Plan as KernelPlan
from pagefold._plan import check_batch, step_of
from pagefold._plan import plan as plan_kernel
from pagefold._validate import INDEX_DTYPES
from pagefold.mla import _absorbed
from pagefold.mla._expanded import Expansion, Workspace, upload
from pagefold.mla._layer import Layer, Weights, layer_of
from pagefold.mla._mixed import Mixed, key_of


class _Request(NamedTuple):
    queries: int
    keys: int


@dataclass(eq=False, repr=False)
class Plan:
    """What `mla.plan` returns and `mla.attention` takes. It serves one stream at a time."""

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
        batch: The requests, with their page table filled.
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
        _eager.refuse_tracers("mla.plan", vars(batch))
    workspace_bytes = _validate.integer("workspace_bytes", workspace_bytes, 0)
    _check_form(form, reuse, layer)
    if form == "absorbed" and query_offsets_cpu is None and seq_lens_cpu is None:
        return _all_absorbed(layer, q.shape[0], cache, batch, mask, [], reuse)
    if compiling:
        torch._dynamo.graph_break(
            msg='mla.plan reads lengths: plan outside, or pass form="absorbed" and no host copies'
        )
    hosts = query_offsets_cpu, seq_lens_cpu
    return _by_lengths(layer, q.shape[0], cache, batch, mask, hosts, form, workspace_bytes, reuse)


@_eager.outside_graphs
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
    offsets, seq_lens = _host_lengths(batch, mask, tokens, layer, *hosts)
    requests, page_counts = [*map(_Request, map(operator.sub, offsets[1:], offsets), seq_lens)], []
    if form != "absorbed":
        workspace = Workspace.within(workspace_bytes, layer, world)
        page_counts = [_expanded_pages(layer, batch, mask, form, workspace.page_size, *each) for each in requests]
    if not any(page_counts):
        return _all_absorbed(layer, tokens, cache, batch, mask, requests, reuse)

    whole = _plan_absorbed(layer, tokens, cache, batch, mask, requests) if dispatch.checks_values(device) else None
    step = Mixed(offsets[-1], Expansion(layer, batch, mask, workspace, offsets, page_counts), whole, None)
    absorbed = [_Request(0, 0) if pages else each for each, pages in zip(requests, page_counts, strict=True)]
    if any(each.queries for each in absorbed):
        part, rows = _without_other_tokens(batch, offsets, [each.queries for each in absorbed])
        step.absorbed = _plan_absorbed(layer, len(rows), cache, part, mask, absorbed), rows
    return Plan(layer, device, (offsets[-1], tokens), step, key_of(step))


def _all_absorbed(
    layer: Layer, tokens: int, cache: Cache, batch: Batch, mask: Mask, requests: list[_Request], reuse: Plan | None
) -> Plan:
    step = _plan_absorbed(layer, tokens, cache, batch, mask, requests, None if reuse is None else reuse._step)
    return Plan(layer, batch.seq_lens.device, (0, tokens), step) if reuse is None else reuse


def _plan_absorbed(
    layer: Layer, tokens: int, cache: Cache, batch: Batch, mask: Mask, requests: list[_Request], reuse: Any = None
) -> KernelPlan:
    """`requests` give the hints, and may be left empty."""
    queries, keys = map(max, zip(*requests, strict=True)) if requests else (None, None)
    q = _absorbed.query_like(layer, tokens)
    return plan_kernel(q, cache, batch, mask, max_query_len=queries, max_seq_len=keys, reuse=reuse)


def _without_other_tokens(batch: Batch, offsets: list[int], query_lens: list[int]) -> tuple[Batch, Tensor]:
    """The batch in which only the requests with `query_lens` above 0 have tokens, and which rows of q those were."""
    device, kept = batch.seq_lens.device, torch.tensor([0, *query_lens], device="cpu")
    is_kept = torch.repeat_interleave(kept[1:] > 0, torch.tensor(offsets, device="cpu").diff())
    rows = upload(is_kept.nonzero()[:, 0], device)
    # A tree may end before the tokens of requests without keys, which read no word.
    tree = None if batch.tree is None else torch.cat([batch.tree, rows.new_zeros(offsets[-1])])[rows]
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


def _host_lengths(
    batch: Batch, mask: Mask, tokens: int, layer: Layer, offsets: Tensor | None, seq_lens: Tensor | None
) -> tuple[list[int], list[int]]:
    """Checked, since they decide what is read and written."""
    if offsets is None and seq_lens is None:
        both = torch.cat([batch.query_offsets, batch.seq_lens]).cpu()
        offsets, seq_lens = both[: len(batch.query_offsets)], both[len(batch.query_offsets) :]
    elif offsets is None or seq_lens is None:
        raise ValueError("only one of query_offsets_cpu and seq_lens_cpu is given: pass both, or neither")
    else:
        for name, copy, original, differs, relation in (
            ("query_offsets", offsets, batch.query_offsets, torch.ne, "equal"),
            ("seq_lens", seq_lens, batch.seq_lens, torch.lt, "at least"),
        ):
            _validate.tensor(f"{name}_cpu", copy, INDEX_DTYPES)
            _validate.shape(f"{name}_cpu", copy, original.shape, f"as the batch's {name} has")
            if not copy.is_cpu:
                raise ValueError(f"{name}_cpu is on {copy.device}: pass a tensor on the CPU")
            if dispatch.checks_values(original.device) and differs(copy, original.cpu()).any():
                raise ValueError(f"{name}_cpu is {copy} but the batch has {original}: make it {relation} that")
    # Of the table, this reads only the shape.
    step = step_of(batch, mask)._replace(spans=None, first_key=None, tree=None)
    cpu.check_step(step._replace(query_offsets=offsets, seq_lens=seq_lens), tokens, layer.page_size)
    return offsets.tolist(), seq_lens.tolist()


def _expanded_pages(
    layer: Layer, batch: Batch, mask: Mask, form: str | None, page_size: int, queries: int, keys: int
) -> int:
    """How many pages of the workspace a request takes: 0 if it is absorbed, or has nothing to attend to."""
    rank, world = batch.shard or (0, 1)
    pages = len(range(rank, -(-keys // page_size), world)) if queries else 0
    if form is not None:
        return pages if form == "expanded" else 0
    seen: float = keys  # by the average query
    if mask.causal:
        reach = min(mask.window or keys, mask.chunk or keys) + mask.sink_tokens
        seen = min(keys - (min(queries, keys) - 1) / 2, reach)
    return pages if layer.expanding_is_cheaper(queries, pages * page_size, queries * seen / world) else 0
