"""From a call's arguments, by their names in any build, to its record and its results. torch.compile traces this."""

import functools
import inspect
import itertools
import math
import numbers
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor
from torch.compiler import is_compiling

from pagefold._contract.calls import quick
from pagefold._core import validate
from pagefold._core.memo import checked_calls
from pagefold._core.validate import FP8_DTYPES
from pagefold.compat.flash_attn import _run
from pagefold.compat.flash_attn._call import Call, Names, Options, Sizes, Tensors

Given = dict[str, Any]  # None stands for absent
WindowSize = Sequence[int | None] | Tensor | None
_Function = TypeVar("_Function", bound=Callable[..., Any])

_CALLBACK = "pagefold runs no CuTe callbacks; see pagefold.Mask, Batch, Blocks and Bias for its own masks and biases"
_MX = "pagefold has no MXFP8 block scales; see pagefold.Cache for its own formats"
# Upstream's arguments that have no counterpart here: the value that asks for nothing, and why.
_UNSERVED: dict[str, tuple[object, str]] = {
    "dropout_p": (0, "pagefold is for inference. Version 3's order of arguments is in compat.flash_attn.v3"),
    "rel_bias_presheared": (False, "pagefold reads rel_bias as it is before shearing"),
    **dict.fromkeys(("score_mod", "score_mod_bwd", "mask_mod"), (None, _CALLBACK)),
    **dict.fromkeys(("aux_tensors", "aux_scalars", "aux_tensor_leading_dims"), (None, _CALLBACK)),
    **dict.fromkeys(("block_sparse_tensors", "block_sparse_tensors_bwd"), (None, _CALLBACK)),
    **dict.fromkeys(("sfq", "sfk", "sfv"), (None, _MX)),
}
# These tune upstream's kernels, or its gradients, and mean nothing for a result.
_HINTS = frozenset(
    {"deterministic", "pack_gqa", "sm_margin", "scheduler_metadata", "disable_scheduler_metadata", "min_seqlen_k"}
    | {"rel_bias_prep_cache"}
)
_PLAIN, _TENSOR_OR_NONE = (type(None), bool, int, float), (Tensor, type(None))
_DESCALES = Tensors._fields.index("q_descale")
_FIRSTS = [*map(Tensors._fields.index, ("cu_seqlens_q", "seqused_q", "cache_batch_idx")), None]
_COMMON, _UNCACHED, _CACHED = (Tensors._fields[first:end] for first, end in itertools.pairwise(_FIRSTS))


def served_by(serve: Callable[[Given], Any]) -> Callable[[_Function], _Function]:
    """Gives a function that only declares a build's parameters its body: `serve`, of the arguments by name."""

    def decorate(declared: _Function) -> _Function:
        parameters = inspect.signature(declared).parameters.values()
        names = tuple(each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD)
        defaults = {each.name: each.default for each in parameters if each.default not in (None, each.empty)}

        def call(*args: Any, **kwargs: Any) -> Any:
            declared(*args, **kwargs)  # for Python's own errors
            return serve({**defaults, **dict(zip(names, args, strict=False)), **kwargs})

        call.__code__ = call.__code__.replace(co_name=declared.__name__)  # torch.compile has a cache for each code
        return cast(_Function, functools.update_wrapper(call, declared))

    return decorate


def flag(given: Given, name: str) -> bool:
    if type(value := given.pop(name, False)) is not bool:
        validate.flag(name, value)
    return value


def version_of(name: str, value: Any, oldest: int = 2) -> int:
    return value if type(value) is int and oldest <= value <= 4 else validate.integer(name, value, oldest, 4)


def unpacked(given: Given, name: str, axes: tuple[str, ...]) -> Given:
    """With the argument "qkv" or "kv" cut into its parts. `axes` come before that of the parts."""
    packed, parts = given.pop(name), len(name)
    validate.tensor(name, packed, validate.FLOAT_DTYPES + FP8_DTYPES, (*axes, str(parts), "heads", "dim"))
    validate.shape(name, packed, (*packed.shape[:-3], parts, *packed.shape[-2:]), f"with {', '.join(name)} in turn")
    validate.no_gradient(**{name: packed})
    return given | dict(zip(name, packed.unbind(-3), strict=True))


def attend(
    given: Given, with_lse: bool, *, signed: bool = False, tokens_first: bool = False
) -> tuple[Tensor, Tensor | None]:
    """`out`, and an LSE that counts the sink and has heads before tokens, unless `tokens_first`.

    vLLM's `fa_version` and `q_v`, and SGLang's `ver`, bring their meanings to every module.
    """
    out, output_scale = given.pop("out", None), given.pop("output_scale", None)
    version = version_of("fa_version", given.pop("fa_version", 3))
    if "ver" in given:
        signed |= version_of("ver", given.pop("ver"), 3) == 4
    if given.get("q_v") is not None:
        _scale_by_q_alone(given)
    call = call_of(given, signed)
    q, sinks = call.tensors.q, call.tensors.sinks
    if output_scale is None:
        out, lse = _run.attend(call, out, with_lse)
    else:
        _check_quantised(call, out, output_scale)
        result, lse = _run.attend(call, None, with_lse)
        codes = (result.float() / output_scale.reshape(())).clamp(-448, 448).to(torch.float8_e4m3fn)
        out = codes if out is None else out.copy_(codes)
    if lse is None:
        return out, None
    lse = (lse if sinks is None else torch.logaddexp(lse, sinks.float())).view(q.shape[:-1])
    lse = empty_as_infinite(lse) if version == 2 else lse
    return out, lse if tokens_first else lse.mT.contiguous()


def _scale_by_q_alone(given: Given) -> None:
    """vLLM's default, where version 3 counts the width of `qv` too."""
    if given.get("softmax_scale") is None and isinstance(q := given["q"], Tensor) and q.ndim and q.shape[-1]:
        given["softmax_scale"] = q.shape[-1] ** -0.5


def with_no_partials(out: Tensor, lse: Tensor) -> tuple[Tensor, ...]:
    """Version 3 also returns the results of its splits."""
    return out, lse, lse.new_empty(0), lse.new_empty(0)


def empty_as_infinite(lse: Tensor) -> Tensor:
    return lse.nan_to_num(nan=math.nan, posinf=math.inf, neginf=math.inf)


def _refuse_unserved(name: str, value: object) -> None:
    if name not in _UNSERVED:
        raise TypeError(f"this call got an unexpected keyword argument {name!r}: leave it out")
    harmless, reason = _UNSERVED[name]
    plain = value is None or isinstance(value, (int, float))
    if not plain or value != harmless:
        shown = f"{name}={value}" if plain else f"{name} is a {type(value).__name__}"
        raise ValueError(f"{shown}: pass {harmless}, since {reason}")


class _Form(NamedTuple):
    """Of the calls whose arguments have the same names and types. Its functions take their values, and then None."""

    tensors: Callable[[Sequence[Any]], tuple[Any, ...]]
    settings: Callable[[Sequence[Any]], tuple[Any, ...]]  # all that the options are made of


def call_of(given: Given, signed: bool) -> Call:
    if type(dropout := given.pop("dropout_p", 0.0)) is not float or dropout:
        _refuse_unserved("dropout_p", dropout)  # first, since it shows another version's order
    length = None
    if "k_cache" in given and not isinstance(given.get("cache_seqlens"), _TENSOR_OR_NONE):
        length = validate.integer("cache_seqlens", given.pop("cache_seqlens"), 0)
    sizes = _hint(given, "max_seqlen_q"), _hint(given, "max_seqlen_k"), length
    given["window_size"] = _window(given.get("window_size"))
    if is_compiling():
        tensors, options = _parsed(given, signed)
        return Call(_with_descales(tensors, options), options, Sizes(*sizes))
    tensors, options = _recalled(given, signed)
    return quick(Call, (_with_descales(tensors, options), options, quick(Sizes, sizes)))


def _recalled(given: Given, signed: bool) -> tuple[Tensors, Options]:
    """`_parsed`, which takes several times as long."""
    names, values = (*given,), (*given.values(), None)
    form = checked_calls.get(kinds := ("flash_attn's form", signed, names, *map(type, values)))
    if form is not None and (options := checked_calls.get((form, form.settings(values)))) is not None:
        return quick(Tensors, form.tensors(values)), options
    tensors, options = _parsed(given, signed)
    if options.shared:  # where a value, and not only names and types, says which tensor is which
        return tensors, options
    named = zip(options.names.of_all(), tensors, strict=True)
    of_tensors = [-1 if each is None else names.index(name) for name, each in named]
    others = [place for place, name in enumerate(names) if place not in of_tensors and name not in _HINTS]
    if all(type(values[place]) in _PLAIN or names[place] == "window_size" for place in others):
        if form is None:
            checked_calls.remember(kinds, form := _Form(itemgetter(*of_tensors), itemgetter(*others)))
        checked_calls.remember((form, form.settings(values)), options)
    return tensors, options


def _parsed(given: Given, signed: bool) -> tuple[Tensors, Options]:
    pop, cached = given.pop, "k_cache" in given
    k_name, v_name, lengths_name = ("k_cache", "v_cache", "cache_seqlens") if cached else ("k", "v", "seqused_k")
    q_name, q, k, v, lengths = "q", pop("q"), pop(k_name), pop(v_name), pop(lengths_name, None)
    qv_name, qv = _either(given, "qv", "q_v")
    table_name, table = _either(given, "block_table", "page_table")
    sinks_name, sinks = _either(given, "s_aux", "sinks", "learnable_sink")
    new = (pop("k", None), pop("v", None)) if cached else (None, None)
    if shared := flag(given, "only_qv") or (q is None and qv is not None):
        if new[1] is not None:
            raise ValueError("v is given with only_qv: write the new values with pagefold.append, and leave v out")
        (q_name, q), (k_name, k), qv = (qv_name, qv), (v_name, v), None
    own = [pop(name, None) for name in (_CACHED if cached else _UNCACHED)]
    rest = [*[None] * len(_UNCACHED), *own] if cached else [*own, *[None] * len(_CACHED)]
    tensors: Any = q, k, v, qv, lengths, table, sinks, *new, *[pop(name, None) for name in _COMMON], *rest
    names = Names(q_name, k_name, v_name, qv_name, lengths_name, table_name, sinks_name)
    options = _options_of(given, names, cached, shared, signed)
    for name, value in given.items():
        if name not in _HINTS:
            _refuse_unserved(name, value)
    return Tensors(*tensors), options


def _with_descales(t: Tensors, options: Options) -> Tensors:
    """Only those of FP8 tensors, as upstream, where engines pass the scales of every layer."""
    if t.q_descale is None and t.k_descale is None and t.v_descale is None:
        return t
    owned = (t.q, t.q_descale), (t.k, t.v_descale if options.shared else t.k_descale), (t.v, t.v_descale)
    kept = [descale if isinstance(owner, Tensor) and owner.dtype in FP8_DTYPES else None for owner, descale in owned]
    return Tensors._make((*t[:_DESCALES], *kept, *t[_DESCALES + 3 :]))


def _options_of(given: Given, names: Names, cached: bool, shared: bool, signed: bool) -> Options:
    pop = given.pop
    scale, softcap, chunk = pop("softmax_scale", None), pop("softcap", None), pop("attention_chunk", None)
    capped = softcap is not None and validate.real("softcap", softcap) > 0
    splits = validate.integer("num_splits", pop("num_splits", 0), -1)
    world = validate.integer("cp_world_size", pop("cp_world_size", 1), 1)
    left, right = pop("window_size")
    return Options(
        names,
        cached,
        shared,
        None if scale is None else validate.real("softmax_scale", scale),
        validate.real("softcap", softcap, positive=True) if capped else None,
        flag(given, "causal"),
        left,
        right,
        signed,
        0 if chunk is None else validate.integer("attention_chunk", chunk, 0),
        cached and flag(given, "rotary_interleaved"),
        pop("seqlen_k_per_split", None) is not None or splits == 1,
        validate.integer("cp_rank", pop("cp_rank", 0), 0, world - 1),
        world,
    )


def _either(given: Given, *spellings: str) -> tuple[str, Any]:
    """The one of these that is given, and its name."""
    found, value = spellings[0], None
    for name in spellings:
        if (own := given.pop(name, None)) is not None:
            if value is not None:
                raise ValueError(f"{found} and {name} are both given, and say the same thing: pass only one")
            found, value = name, own
    return found, value


def _hint(given: Given, name: str) -> int | None:
    """Upstream also takes a tensor, and synchronises to read it. The core can do without."""
    value = given.pop(name, None)
    if value is None or (type(value) is int and value >= 0):
        return value
    return None if isinstance(value, Tensor) else validate.integer(name, value, 0)


def _window(window: Any) -> tuple[int | None, int | None]:
    """A tensor is read, as upstream reads it. Nothing here may compare a side, which a trace may not know."""
    if window is None:
        return None, None
    if type(window) in (tuple, list) and len(window) == 2 and type(window[0]) is type(window[1]) is int:
        return window[0], window[1]
    sides = window.tolist() if isinstance(window, Tensor) else window
    if not isinstance(sides, (tuple, list)) or len(sides) != 2:
        raise TypeError(f"window_size={window!r}: pass a pair (left, right)")
    return _side(sides[0]), _side(sides[1])


def _side(side: Any) -> Any:
    if isinstance(side, Tensor) and side.numel() == 1:
        side = side.item()
    if side is None or type(side) is int or isinstance(side, torch.SymInt):
        return side
    if isinstance(side, bool) or not isinstance(side, numbers.Integral):
        raise TypeError(f"window_size holds {side!r}: pass ints, or None for no limit")
    return int(side)


def _check_quantised(call: Call, out: Tensor | None, output_scale: Tensor) -> None:
    _run.check(call, None)
    q, v = call.tensors.q, call.tensors.v
    validate.tensor("output_scale", output_scale, (torch.float32,))
    validate.on_device("output_scale", output_scale, q.device, "q")
    validate.no_gradient(output_scale=output_scale)
    if output_scale.numel() != 1:
        raise ValueError(f"output_scale has shape {list(output_scale.shape)}: pass one element")
    if out is not None:
        validate.tensor("out", out, (torch.float8_e4m3fn,))
        validate.shape("out", out, (*q.shape[:-1], v.shape[-1]), "like q with the head size of the values")
        validate.on_device("out", out, q.device, "q")
