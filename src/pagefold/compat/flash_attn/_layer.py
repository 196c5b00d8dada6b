"""What the three calls share: FlashAttention's options as the core's cache, mask and scoring."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pagefold._backends import dispatch
from pagefold._backends.cpu.checks import check_reads
from pagefold._core import validate
from pagefold._core.attention import attention
from pagefold._core.batch import Batch
from pagefold._core.cache import Cache
from pagefold._core.mask import Mask
from pagefold._core.plan import Plan, plan
from pagefold._core.validate import FLOAT_DTYPES, FP8_DTYPES

_FLEX = "pagefold has no programmable masks; see pagefold.Mask and pagefold.Batch for those that it has"
_SHARDS = "pagefold shards a context by pages, with pagefold.distributed"
# Upstream's arguments that have no counterpart here: the values that ask for nothing, and why.
_UNSERVED: dict[str, tuple[tuple[object, ...], str]] = {
    "dropout_p": ((0,), "pagefold is for inference. Pass FlashAttention 3's arguments by name, as their order differs"),
    "num_splits": ((0,), "the planner chooses the splits"),
    "pack_gqa": ((None, True), "the query heads of a KV head always share its loads"),
    "sm_margin": ((0,), "the kernels use every processor"),
    "scheduler_metadata": ((None,), "each call plans for itself"),
    "output_scale": ((None,), "results are not quantised"),
    "cp_world_size": ((1,), _SHARDS),
    "cp_rank": ((0,), _SHARDS),
    "cp_tot_seqused_k": ((None,), _SHARDS),
    "mask_mod": ((None,), _FLEX),
    "block_sparse_tensors": ((None,), _FLEX),
    "aux_tensors": ((None,), _FLEX),
    "aux_tensor_leading_dims": ((None,), _FLEX),
    "dynamic_causal": ((None,), "only pagefold.plan takes causality by request, as Batch.causal"),
}


def refuse_unserved(call: str, arguments: Mapping[str, object]) -> None:
    for name, value in arguments.items():
        if name not in _UNSERVED:
            raise TypeError(f"{call}() got an unexpected keyword argument {name!r}")
        harmless, reason = _UNSERVED[name]
        plain = value is None or isinstance(value, (int, float))
        if not plain or value not in harmless:
            given = f"{name}={value}" if plain else f"{name} is a {type(value).__name__}"
            raise ValueError(f"{given}: pass {harmless[0]}, since {reason}")


def mask_of(causal: bool, window_size: Sequence[int] | None, attention_chunk: int) -> Mask:
    """Upstream's window counts the keys on either side of the query's own, and a negative side has no limit."""
    if window_size is None:
        window_size = (-1, -1)
    if not isinstance(window_size, (tuple, list)) or len(window_size) != 2:
        raise TypeError(f"window_size={window_size!r}: pass a pair (left, right), with -1 for no limit")
    left, right = (validate.integer("window_size", side, -(2**63)) for side in window_size)
    chunk = validate.integer("attention_chunk", attention_chunk, 0)
    validate.flag("causal", causal)
    return Mask(
        causal, left + 1 if left >= 0 else None, lookahead=None if causal or right < 0 else right, chunk=chunk or None
    )


def check_tensors(q: Tensor, q_axes: tuple[str, ...], axes: tuple[str, ...], **sides: Tensor) -> None:
    """`sides` are the keys and then the values. Axes are those before the heads."""
    validate.tensor("q", q, FLOAT_DTYPES + FP8_DTYPES, (*q_axes, "heads", "dim"))
    (k_name, k), (v_name, v) = sides.items()
    validate.tensor(
        k_name, k, (q.dtype,) if q.dtype in FP8_DTYPES else (q.dtype, *FP8_DTYPES), (*axes, "kv_heads", "dim")
    )
    validate.tensor(v_name, v, (k.dtype,), (*axes, "kv_heads", "v_dim"))
    validate.shape(k_name, k, (*k.shape[:-1], q.shape[-1]), "with the head size of q")
    validate.shape(v_name, v, (*k.shape[:-1], v.shape[-1]), f"to match {k_name}")
    for name, side in sides.items():
        validate.on_device(name, side, q.device, "q")
    validate.no_gradient(q=q, **sides)


def as_rows(tensor: Tensor) -> Tensor:
    """`[tokens, heads, dim]`. FP8 becomes bfloat16, which holds every code and is the dtype of upstream's result."""
    rows = tensor.flatten(0, -3)
    return rows.bfloat16() if rows.dtype in FP8_DTYPES else rows


class Options(NamedTuple):
    """As the caller gave them."""

    softmax_scale: float | None
    softcap: float
    alibi_slopes: Tensor | None
    qv: Tensor | None
    q_descale: Tensor | None
    k_descale: Tensor | None
    v_descale: Tensor | None
    s_aux: Tensor | None = None


class Layer:
    """One call's cache and scoring, checked before anything is written. `q` is as the caller gave it."""

    def __init__(self, q: Tensor, k: Tensor, v: Tensor, requests: int, options: Options) -> None:
        heads, qv = q.shape[-2], options.qv
        softcap = validate.real("softcap", options.softcap)
        self._softcap = validate.real("softcap", softcap, positive=True) if softcap > 0 else None
        self._sinks = validate.per_head("s_aux", options.s_aux, heads, q.device)
        slopes = options.alibi_slopes
        if isinstance(slopes, Tensor) and slopes.ndim == 2:
            slopes = _common_row("alibi_slopes", slopes, requests, heads, q.device)
        self._slopes = validate.per_head("alibi_slopes", slopes, heads, q.device)
        validate.no_gradient(alibi_slopes=options.alibi_slopes, s_aux=options.s_aux)

        k_scale, v_scale = _scales(q, k, requests, options)
        if qv is None:
            self._cache, self._qv = Cache(k, v, k_scale=k_scale, v_scale=v_scale), None
        else:
            validate.tensor("qv", qv, (q.dtype,))
            validate.shape("qv", qv, (*q.shape[:-1], v.shape[-1]), "like q with the head size of the values")
            validate.on_device("qv", qv, q.device, "q")
            validate.no_gradient(qv=qv)
            self._cache, self._qv = _latent(k, v), as_rows(qv)
        scale = options.softmax_scale
        self._scale = self._cache.k.shape[-1] ** -0.5 if scale is None else validate.real("softmax_scale", scale)

    def plan(self, rows: Tensor, batch: Batch, mask: Mask, max_seqlen_q: Any, max_seqlen_k: Any) -> tuple[Tensor, Plan]:
        """The core's `q` for these rows of the caller's, and its plan."""
        q = rows if self._qv is None else torch.cat((self._qv, rows), -1)
        hints = _hint("max_seqlen_q", max_seqlen_q), _hint("max_seqlen_k", max_seqlen_k)
        return q, plan(q, self._cache, batch, mask, max_query_len=hints[0], max_seq_len=hints[1])

    def check_reads(self, q: Tensor, planned: Plan) -> None:
        """Refuses now the index values that `attend` would."""
        if dispatch.checks_values(q.device):
            check_reads(planned._schedule, len(q), self._cache._pool)

    def attend(
        self, q: Tensor, planned: Plan, with_lse: bool, out: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Unlike the core's, upstream's LSE counts the sink."""
        scoring: dict[str, Any] = {
            "scale": self._scale,
            "sink_logits": self._sinks,
            "softcap": self._softcap,
            "alibi_slopes": self._slopes,
        }
        if not with_lse:
            return attention(q, self._cache, planned, out=out, **scoring), None
        result, lse = attention(q, self._cache, planned, out=out, return_lse=True, **scoring)
        return result, lse if self._sinks is None else torch.logaddexp(lse, self._sinks.float())


def _hint(name: str, value: Any) -> int | None:
    """Upstream also takes a tensor, and synchronises to read it. The core can do without."""
    return None if value is None or isinstance(value, Tensor) else validate.integer(name, value, 0)


def _common_row(name: str, value: Tensor, requests: int, heads: int, device: torch.device) -> Tensor:
    """Of `[batch, heads]`. Only the strides can show without a sync that all rows are equal."""
    validate.tensor(name, value, (torch.float32,))
    validate.shape(name, value, (requests, heads), "one row for each request")
    validate.on_device(name, value, device, "q")
    if requests > 1 and value.stride(0):
        raise ValueError(
            f"{name} has a row of its own for each request, but here all requests share one: "
            f"pass {name}[:1].expand({requests}, {heads}), or make a call for each row"
        )
    return value[0] if requests else value.new_ones(heads)


def _scales(q: Tensor, k: Tensor, requests: int, options: Options) -> tuple[Tensor | None, Tensor | None]:
    """Of keys and values. That of the queries multiplies the same scores as that of the keys, so it joins it."""

    def scale(name: str, value: Tensor | None, owner: Tensor) -> Tensor | None:
        if value is not None and owner.dtype not in FP8_DTYPES:
            raise ValueError(f"{name} is given for a {owner.dtype} tensor: only FP8 has scales, so pass None")
        return None if value is None else _common_row(name, value, requests, k.shape[-2], q.device)

    of_q, of_k = scale("q_descale", options.q_descale, q), scale("k_descale", options.k_descale, k)
    return of_k if of_q is None else of_q if of_k is None else of_q * of_k, scale("v_descale", options.v_descale, k)


def _latent(k: Tensor, v: Tensor) -> Cache:
    """With `qv` a score is `q.k + qv.v`: absorbed MLA, if each key directly follows its value in memory."""
    width, same_storage = v.shape[-1], k.untyped_storage().data_ptr() == v.untyped_storage().data_ptr()
    follows = same_storage and k.storage_offset() == v.storage_offset() + width and k.stride()[:-2] == v.stride()[:-2]
    if not follows or k.shape[-2] != 1 or k.dtype in FP8_DTYPES or k.stride(-1) != 1 or v.stride(-1) != 1:
        raise ValueError(
            "qv is given, which needs a latent cache of one head that is not FP8: "
            f"pass latents[..., {width}:] as the keys and latents[..., :{width}] as the values"
        )
    return Cache.latent(v.as_strided((*v.shape[:-2], width + k.shape[-1]), (*v.stride()[:-2], 1)), width)
