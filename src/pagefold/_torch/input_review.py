"""The inputs of a graph, at the end of torch.compile's trace.

If a graph writes inputs that overlap, torch replaces them by views of their common base, at the offsets of the first
call. If they lie apart, it takes them to do so for ever. Neither its guards nor its caches look again. So no input
that shares written memory with pagefold's is left to torch: it is cut from a cache's memory inside the graph, or
refused. `prologue` holds later calls to that.
"""

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import SymInt, Tensor, UntypedStorage, fx
from torch._C._dynamo.guards import compute_overlapping_tensors  # type: ignore[attr-defined]
from torch._dynamo.bytecode_transformation import create_instruction
from torch._dynamo.codegen import PyCodegen
from torch._dynamo.exc import TorchRuntimeError
from torch._dynamo.guards import GuardBuilder, _get_closure_vars, install_guard
from torch._dynamo.source import AttrSource
from torch._guards import ChainedSource, Guard, Source, TracingContext
from torch.fx.experimental.symbolic_shapes import has_free_symbols
from torch.fx.proxy import GraphAppendingTracer
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from pagefold._torch import prologue
from pagefold._torch.gate import runs_own_operators
from pagefold._torch.overlap import reach
from pagefold._torch.placement import fills_storage


class RefusedInputError(TorchRuntimeError, ValueError):
    """torch would report a plain `ValueError` as an internal error of its own."""


class _Input(NamedTuple):
    source: Source
    fake: Tensor
    real: Tensor


class Review:
    """Of one trace. It stands in for the step that drops unused inputs, after which torch cannot say which it wrote."""

    def __init__(self, output: Any) -> None:
        self._output = output
        self._writers: dict[UntypedStorage, str | None] = {}  # an operator of ours, or None for one of torch's
        self._read: set[UntypedStorage] = set()  # by pagefold's calls
        self._caches: dict[Source, None] = {}  # in order
        self._memories: dict[int, Tensor] = {}  # of those caches, by id

    @classmethod
    def of(cls, output: Any) -> Self:
        if not isinstance(output.remove_unused_graphargs, cls):
            output.remove_unused_graphargs = cls(output)
        # A `nested_compile_region` without side effects is traced once, and its other calls would go unnoted.
        for region in output.tracers[1:]:
            region.side_effect_stack = TracingContext.extract_stack()
        return output.remove_unused_graphargs

    def add_write(self, operator: str, fake: Tensor) -> None:
        self._writers.setdefault(fake.untyped_storage(), operator)

    def add_read(self, fake: Tensor) -> None:
        self._read.add(fake.untyped_storage())

    def add_cache(self, source: Source, cache: prologue.OutsideCache) -> None:
        try:
            if cache._watch is not None:  # a check would give it one, and a trace may not change what it has read
                cache._check_placements()
        except ValueError as error:
            raise RefusedInputError(str(error)) from None
        self._caches[source] = None
        self._memories |= {id(memory): memory for memory, _ in cache._placements}
        for node in _reassigned_inputs(self._output.graph):
            if self._is_memory(node) or any(_real(node) is tensor for tensor in cache._given.values()):
                raise RefusedInputError(
                    f"{_source(node).name} was changed in place, by an assignment to its data, and a Cache holds it: "
                    "make a new Cache of it"
                )

    def __call__(self) -> None:
        output = self._output
        del output.remove_unused_graphargs
        if self._caches:
            for node, version in zip(self._tensors(), output.root_tracer._input_versions_at_beginning, strict=True):
                if _has_memory(node) and _fake(node)._version != version:
                    self._writers.setdefault(_fake(node).untyped_storage(), None)
        output.remove_unused_graphargs()
        sharing = defaultdict(list)
        for node in filter(_has_memory, self._tensors()):
            sharing[_fake(node).untyped_storage()].append(node)
        for storage, nodes in sharing.items():
            if len(nodes) > 1 and storage in self._writers:
                self._separate(nodes, self._writers[storage])
        output.remove_unused_graphargs()
        if not output.export:  # which keeps the graph alone
            self._emit_prologue()

    def _tensors(self) -> list[fx.Node]:
        return [node for node in self._output.placeholders if isinstance(node.meta.get("example_value"), Tensor)]

    def _is_memory(self, node: fx.Node) -> bool:
        return id(_real(node)) in self._memories

    def _separate(self, nodes: list[fx.Node], writer: str | None) -> None:
        """For the inputs in one written storage."""
        memory = next((node for node in nodes if self._is_memory(node) and fills_storage(_real(node))), None)
        if memory is not None:
            for node in nodes:
                stands_in = _gives_only_sizes(node) and _fake(node).itemsize >= _fake(memory).itemsize
                alike = (_fake(node).dtype == _fake(memory).dtype or stands_in) and not _fake(node).requires_grad
                # Each offset of a part takes a compilation, so a part that an operator of ours writes is refused.
                wanted = writer is None or fills_storage(_real(node)) or _gives_only_sizes(node)
                if node is not memory and alike and wanted:
                    _cut_in_graph(node, memory)
        left = [node for node in nodes if node.users]
        if writer is not None and len(left) > 1:
            with self._output.shape_env.suppress_guards():
                overlapping = sorted(compute_overlapping_tensors([*map(_fake, left)], symbolic=True))
            if overlapping:
                raise RefusedInputError(prologue.overlap_message(writer, [_source(left[i]).name for i in overlapping]))

    def _emit_prologue(self) -> None:
        guarded = {guard.originating_source for guard in self._output.guards}
        nodes = filter(_has_memory, self._tensors())
        inputs = [each for node in nodes for each in _plain(_Input(_source(node), _fake(node), _real(node)), guarded)]
        if not any(each.fake.untyped_storage() in self._writers for each in inputs):
            inputs = [each for each in inputs if each.fake.untyped_storage() in self._read]
        if not inputs and not self._caches:
            return
        inputs.sort(key=lambda each: each.real.data_ptr())  # most will stay in this order, which is quick to sort
        storages = [each.fake.untyped_storage() for each in inputs]
        layout: prologue.Layout = (
            tuple(each.source.name for each in inputs),
            tuple(reach(each.real) for each in inputs),
            tuple(index for index, each in enumerate(inputs) if has_free_symbols(each.fake)),
            tuple((index, self._writers[each]) for index, each in enumerate(storages) if each in self._writers),
            tuple(index for index, each in enumerate(storages) if each in self._read or self._writers.get(each)),
            tuple(index for index, each in enumerate(inputs) if id(each.real) in self._memories),
        )
        code = PyCodegen(self._output.root_tx)
        code.add_push_null(lambda: code.load_import_from(prologue.__name__, prologue.check.__name__))
        _load_tuples(code, [*self._caches], [each.source for each in inputs])
        code.append_output(code.create_load_const_unchecked(layout))
        code.call_function(3, False)
        code.pop_top()
        self._output.add_output_instructions(code.get_instructions())


def _fake(node: fx.Node) -> Tensor:
    return node.meta["example_value"]


def _real(node: fx.Node) -> Tensor:
    return node.meta["grapharg"].example


def _source(node: fx.Node) -> Source:
    return node.meta["grapharg"].source


def _has_memory(node: fx.Node) -> bool:
    """Not so a Python number that enters as a tensor, or a sparse or nested tensor."""
    return node.meta["grapharg"].is_tensor and _fake(node).layout is torch.strided and not _fake(node).is_nested


def _plain(given: _Input, guarded: set[Source]) -> Iterator[_Input]:
    """The tensors with an address: this one, or those that it wraps, as a distributed tensor does."""
    source, fake, real = given
    if is_traceable_wrapper_subclass(real):
        for name in real.__tensor_flatten__()[0]:
            inner = _Input(AttrSource(source, name), getattr(fake, name), getattr(real, name))
            if isinstance(inner.real, Tensor) and inner.source in guarded:  # or a later call may lack it
                yield from _plain(inner, guarded)
    elif not real.is_meta and not runs_own_operators(real):
        yield given


def _reassigned_inputs(graph: fx.Graph) -> list[fx.Node]:
    """torch traces an assignment to an input's `.data`, where it breaks the graph at `set_` and `resize_`."""
    operators = Tensor.set_, getattr(torch.ops.aten, "shallow_copy_data_", Tensor.set_)  # the latter from torch 2.14
    changed = [node.args[0] for each in operators for node in graph.find_nodes(op="call_function", target=each)]
    return [node for node in changed if isinstance(node, fx.Node) and "grapharg" in node.meta]


def _gives_only_sizes(node: fx.Node) -> bool:
    """torch 2.11 keeps a Cache's own view as an input when only its shape was read."""
    return all(user.target == "size" for user in node.users)


def _cut_in_graph(node: fx.Node, memory: fx.Node) -> None:
    """Puts a view of the input `memory` in the place of the input `node`, which lies in it."""
    graph, fake, offset = node.graph, _fake(node), _offset_in(_real(memory), _real(node))
    if not _gives_only_sizes(node):
        install_guard(_source(node).make_guard(functools.partial(_guard_offset, memory=_source(memory), offset=offset)))
    tracer, placeholders = GraphAppendingTracer(graph), graph.find_nodes(op="placeholder")
    symbols = {
        value.node.expr: fx.Proxy(each, tracer)
        for each in placeholders
        if isinstance(value := each.meta.get("example_value"), SymInt)
    }

    def in_graph(size: Any) -> Any:
        return sympy_interp(PythonReferenceAnalysis, symbols, size.node.expr) if isinstance(size, SymInt) else size

    with graph.inserting_before(placeholders[-1].next):
        layout = [*map(in_graph, fake.shape)], [*map(in_graph, fake.stride())]
        view = fx.Proxy(memory, tracer).as_strided(*layout, offset).node
    view.meta["example_value"] = fake
    node.replace_all_uses_with(view)


def _offset_in(memory: Tensor, part: Tensor) -> int | None:
    inside = part.untyped_storage() is memory.untyped_storage() and fills_storage(memory)
    return int(part.storage_offset()) if inside else None


def _guard_offset(builder: GuardBuilder, guard: Guard, memory: Source, offset: int | None) -> None:
    test = f"offset_in({builder.arg_ref(memory.name)}, {builder.arg_ref(guard)}) == {offset}"
    builder.add_python_lambda_leaf_guard_to_root([test], [test], {**_get_closure_vars(), "offset_in": _offset_in})


def _load_tuples(code: PyCodegen, *groups: Sequence[Source]) -> None:
    """An object on the way to several sources, as a module is, is looked up once."""
    seen = set()
    for group in groups:
        for source in group:
            while source not in seen and isinstance(source, ChainedSource):
                seen.add(source)
                source = source.base
            if isinstance(source, ChainedSource):
                code.mark_source_temp(source)
    for group in groups:
        code.foreach(group)
        code.append_output(create_instruction("BUILD_TUPLE", arg=len(group)))
