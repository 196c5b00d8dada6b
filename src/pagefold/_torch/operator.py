"""A call's record as a torch operator, for calls that a compiler or a dispatch mode must see.

The schema is the record's fields, with nested records laid out flat. A field of `_VIEWS` may be a view, so a second
argument follows it, as one follows each memory of a cache: see `placement`.
"""

import types
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode

from pagefold._contract.calls import quick
from pagefold._contract.formats import FORMATS, KvFormat
from pagefold._contract.geometry import Pool
from pagefold._torch.gate import admit, mark_written
from pagefold._torch.graph_inputs import note_writes
from pagefold._torch.placement import PlacedPool, cut, rebase

_library = torch.library.Library("pagefold", "DEF")
_TYPES = {Tensor: "Tensor", int: "int", float: "float", bool: "bool", str: "str", torch.dtype: "ScalarType"}
_VIEWS = ("out", "rotated_q")
_USERS_NAMES = {
    "k_memory": "cache.k",
    "v_memory": "cache.v",
    "k_scales_memory": "the tensor of the scales of cache.k",
    "v_scales_memory": "the tensor of the scales of cache.v",
    "memories": "a cache's tensor",
    "rotated_q": "q",
    "q_rope": "q[1]",
    "ids": "blocks.ids",
    "values": "bias.values",
    "tensors": "a selection's tensor",
}

Arguments = dict[str, Any]  # by their names in the schema


class _Parameter(NamedTuple):
    name: str  # the path of its field, joined by underscores
    field: str
    type: str
    written: bool


def define(
    name: str,
    run: Callable[..., Any],
    *tags: torch.Tag,
    stand_ins: Mapping[Any, type] | None = None,
    apart: Callable[[Arguments], list[Arguments]] | None = None,
    returns: str | None = None,
) -> Callable[[Any], Any]:
    """`run`, which takes one record, as a function that calls it through the operator `pagefold::name`.

    If `run` has a parameter `layouts`, it gets the operator's name and the `layouts_of` its arguments.

    Args:
        stand_ins: By a field's type, the record that a traced call holds in its place, and whose `restored` gives the
            field. A `PlacedPool` always stands in for a `Pool`.
        apart: Cuts a call that is being functionalised into several.
        returns: The schema's results, for an operator that reads only shapes: `run` then takes fake tensors too.
    """
    hints = typing.get_type_hints(run)
    record, takes_layouts = next(iter(hints.values())), "layouts" in hints
    parameters, read = _reader(record, {Pool: PlacedPool, **(stand_ins or {})})
    declared = [
        f"{each.type.replace('Tensor', f'Tensor(a{place}!)' if each.written else 'Tensor')} {each.name}"
        for place, each in enumerate(parameters)
    ]
    # Exact strides keep a compiler from laying an argument out anew, which for a cache would be a copy.
    tags = (*tags, torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag)
    _library.define(f"{name}({', '.join(declared)}) -> {returns or '()'}", tags=tags)
    operator = getattr(torch.ops.pagefold, name)
    schema = operator.default._schema

    def run_flat(*arguments: Any) -> Any:
        call = read(*arguments)
        return run(call, (name, *layouts_of(arguments))) if takes_layouts else run(call)

    _library.impl(name, run_flat if returns else _behind_gate(run_flat, parameters), "CompositeExplicitAutograd")
    fake = run_flat if returns else lambda *fakes: note_writes(schema, fakes)
    torch.library.register_fake(schema.name, fake, lib=_library)
    if apart or any(each.written and each.field.endswith("_view") for each in parameters):
        torch.library.register_torch_dispatch(
            schema.name, FunctionalTensorMode, _rebaser(parameters, apart or (lambda whole: [whole])), lib=_library
        )
    return lambda call: operator(*flatten(call))


def flatten(record: Any) -> list[Any]:
    """An operator's arguments. torch.compile traces this."""
    arguments: list[Any] = []
    for name, value in zip(record._fields, record, strict=True):
        if isinstance(value, KvFormat):
            arguments.append(value.name)
        elif isinstance(value, tuple) and hasattr(value, "_fields"):
            arguments += flatten(value)
        else:
            arguments += (value, ()) if name in _VIEWS else (value,)
    return arguments


def layouts_of(arguments: Sequence[Any]) -> list[Any]:
    """All that an operator's arguments hold but their tensors' addresses and values."""
    layouts = []
    for each in arguments:
        if isinstance(each, Tensor):
            each = each.shape, each.stride(), each.dtype, each.get_device()
        elif type(each) in (list, tuple):
            each = tuple(layouts_of(each) if each and type(each[0]) is not int else each)
        layouts.append(each)
    return layouts


def _reader(record: Any, stand_ins: Mapping[Any, Any]) -> tuple[list[_Parameter], Callable[..., Any]]:
    """An operator's parameters, and the inverse of `flatten`. That is one expression, since it runs at every call."""
    parameters: list[_Parameter] = []
    scope: dict[str, Any] = {"quick": quick, "cut": cut, "FORMATS": FORMATS}

    def expression(kind: Any, path: tuple[str, ...], written: bool) -> str:
        def add(field: str, declared: str) -> str:
            is_scale = field.endswith("_scale")  # of a cache that is written
            parameters.append(_Parameter("_".join((*path[:-1], field)), field, declared, written and not is_scale))
            return parameters[-1].name

        if typing.get_origin(kind) is Annotated and "written" in kind.__metadata__:
            return expression(kind.__origin__, path, True)
        if kind in stand_ins:
            return f"{expression(stand_ins[kind], path, written)}.restored()"
        if kind is KvFormat:
            return f"FORMATS[{add(path[-1], 'str')}]"
        if hasattr(kind, "_fields"):
            scope[kind.__name__], fields = kind, typing.get_type_hints(kind, include_extras=True).items()
            members = [expression(each, (*path, name), written) for name, each in fields]
            return f"quick({kind.__name__}, ({', '.join(members)},))"
        name = add(path[-1], _declared(kind))
        if path[-1] in _VIEWS:
            return f"cut({name}, {add(path[-1] + '_view', 'SymInt[]')})"
        return f"tuple({name})" if typing.get_origin(kind) is tuple else name

    body = expression(record, (), False)
    return parameters, eval(f"lambda {', '.join(each.name for each in parameters)}: {body}", scope)


def _declared(kind: Any) -> str:
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin is Annotated:
        return "SymInt"
    if origin in (types.UnionType, typing.Union):
        return _declared(parts[0]) + "?"
    return _declared(parts[0]) + "[]" if origin in (tuple, Sequence) else _TYPES[kind]


def _behind_gate(run: Callable[..., None], parameters: Sequence[_Parameter]) -> Callable[..., None]:
    """A graph has checked its layouts as it was traced, but knows nothing of the memory behind them."""
    gated = [
        (place, _USERS_NAMES.get(each.field, each.field), each.written)
        for place, each in enumerate(parameters)
        if each.type.startswith("Tensor")
    ]

    def run_gated(*arguments: Any) -> None:
        written = []
        for place, name, is_written in gated:
            given = arguments[place]
            for tensor in given if type(given) is list else () if given is None else (given,):
                admit(name, tensor)
                if is_written:
                    written.append(tensor)
        mark_written(written)
        run(*arguments)

    return run_gated


def _rebaser(parameters: Sequence[_Parameter], apart: Callable[[Arguments], list[Arguments]]) -> Callable[..., None]:
    """Functionalisation is where a compiler learns what an operator writes. Each written view is shown as its base."""
    names = [each.name for each in parameters]
    views = [place for place, each in enumerate(parameters) if each.written and each.field.endswith("_view")]

    def functionalize(mode: Any, operator: Any, types: Any, given: tuple[Any, ...], kwargs: Any) -> None:
        arguments = [*given]
        for place in views:
            arguments[place - 1 : place + 1] = rebase(*arguments[place - 1 : place + 1])
        for each in apart(dict(zip(names, arguments, strict=True))):
            mode.__torch_dispatch__(operator, types, tuple(each.values()), kwargs)

    return functionalize


def are_distinct_aliases(a: Any, b: Any) -> bool:
    """Whether two inputs of a graph are parts of one storage."""
    if a is b or not isinstance(a, FunctionalTensor) or not isinstance(b, FunctionalTensor):
        return False
    return a.from_functional().untyped_storage()._cdata == b.from_functional().untyped_storage()._cdata
