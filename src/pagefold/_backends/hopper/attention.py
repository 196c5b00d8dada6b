"""Launches the dense and the latent attention kernel."""

import functools
import math
import struct
from collections.abc import Callable
from typing import TYPE_CHECKING

from torch import Tensor

from pagefold._backends import hopper
from pagefold._backends.hopper import arguments, compiler, sparse, structs, variant
from pagefold._backends.hopper.arguments import Layout
from pagefold._backends.hopper.lists import Lister
from pagefold._backends.hopper.variant import Variant
from pagefold._backends.scratch import for_launch
from pagefold._contract.calls import NO_ADDRESSES, AttentionCall, Launch, Source, SparseCall
from pagefold._contract.limits import LARGEST_RATE, SMALLEST_RATE
from pagefold._torch.private import cuda_stream

if TYPE_CHECKING:
    from pagefold._backends.hopper.driver import Kernel

_UNALIGNED = "the rows of its q or out do not start at multiples of 16 bytes"

_Launcher = tuple["Kernel", bytes, bytes]  # and its description of the cache, and of any second half


@functools.cache
def _attender(chosen: Variant, device: int) -> "Kernel":
    from pagefold._backends.hopper.driver import Kernel

    source = "mla/attend.cu" if chosen.geometry.latent else "dense/attend.cu"
    return Kernel(compiler.cubin_of(source, chosen.header(), chosen.invariant), "attend", device, variant.SHARED_BYTES)


@functools.lru_cache(64)
def _launchers(chosen: Variant, device: int, *layouts: Layout | None) -> Callable[..., _Launcher | None]:
    """By the addresses of K, V and their tokens' scales, which have `layouts`. None if no kernel can address them."""

    @functools.lru_cache(1024)
    def launcher(*addresses: int) -> _Launcher | None:
        k, v, *scales = (layout and (address, *layout) for address, layout in zip(addresses, layouts, strict=True))
        # vLLM keeps a token's scales between its codes, which leaves those aligned to only 4 bytes.
        for own in [chosen, chosen._replace(skewed=True)] if all(scales) and not chosen.list_unit else [chosen]:
            halves = range(variant.halves(own.geometry))
            caches = [arguments.pack_cache(device, own, (k, v), scales, half) for half in halves]  # type: ignore[arg-type]
            if None not in caches:
                kernel = _attender(own, device)
                first, *second = (cache + struct.pack("=q", kernel.code_bytes) for cache in caches if cache)
                return kernel, first, b"".join(second)
        return None

    return launcher


def bind(like: AttentionCall) -> Launch[AttentionCall]:
    schedule, q, pool, scoring, out, _, q_rope, blocks, bias = like
    if not q.shape[0]:
        return lambda *_: None
    if not SMALLEST_RATE < scoring.scale < LARGEST_RATE:
        return lambda *_: f"its scale is not between {SMALLEST_RATE} and {LARGEST_RATE:.0e}"
    has_rope = q_rope is not None and q_rope.numel() > 0
    if math.gcd(*q.stride()[:2], *out.stride()[:2], *(q_rope.stride()[:2] if has_rope else ())) % 8:  # type: ignore[union-attr]
        return lambda *_: _UNALIGNED
    device, geometry, invariant = q.get_device(), pool.geometry(q), schedule.invariant
    ctas, shared = hopper.processors(device), arguments.pack_shared(like)
    lister = None if blocks.ids is None else Lister(like, ctas)
    if lister and (reason := lister.declined):
        return lambda *_: reason
    if lister and geometry.latent:
        return _bind_listed_latents(like, lister)
    invariant &= not lister  # a list of one token, which is not split, has the same bits in any step
    chosen = (lister.variant if lister else Variant(geometry, ctas, invariant))._replace(
        options=variant.options_of(scoring),
        fp8_scores=bool(schedule.variant[1]),
        long_segments=invariant and bool(schedule.variant[2]),
        bias=None if bias.values is None else (bias.values.dtype, bias.by_distance),
    )
    stored = pool.k, pool.v, pool.k_token_scales, pool.v_token_scales
    launchers = _launchers(chosen, device, *(None if each is None else (each.shape, each.stride()) for each in stored))
    sizes = variant.sizes(geometry, ctas, invariant)
    work_offset = schedule.buffers[0].nbytes - sizes.workspace_for(len(schedule.rows))
    halves, pack = variant.halves(geometry), structs.LAYER.pack
    scratch_bytes = sizes.scratch_for(0 if lister else len(schedule.rows))
    words, floats, grid = halves * sizes.counter_words, halves * scratch_bytes // 4, ctas // halves * halves
    # From the first half's addresses to the second's. Half a row has as many bytes as the whole has columns.
    apart = {"counters": 4 * sizes.counter_words, "scratch": scratch_bytes, "q": q.shape[2], "out": out.shape[2]}
    has_weights, rope_offset = any(scoring.addresses()), geometry.value_dim * q.itemsize
    of_bias = (0, 0, 0) if bias.values is None else arguments.bias_layout(bias.values)

    # Spelt out, since each call of a helper would add a hundredth to the host's time.
    def launch(call: AttentionCall) -> str | None:
        schedule, pool, lse = call.schedule, call.pool, call.lse
        q_address, out_address, table = call.q.data_ptr(), call.out.data_ptr(), schedule.page_table
        rope_address = call.q_rope.data_ptr() if has_rope else q_address + rope_offset  # type: ignore[union-attr]
        if (q_address | rope_address | out_address) % 16:
            return _UNALIGNED
        launcher = launchers(
            pool.k.data_ptr(),
            pool.v.data_ptr(),
            0 if pool.k_token_scales is None else pool.k_token_scales.data_ptr(),
            0 if pool.v_token_scales is None else pool.v_token_scales.data_ptr(),
        )
        if launcher is None:
            return "TMA cannot address its cache"
        (kernel, cache, second), demands, stream = launcher, schedule.buffers[0].data_ptr(), cuda_stream(device)
        scratch = for_launch(device, stream, words, floats)  # held until the launch is made
        counters, partials = scratch.addresses
        lists, bias = None if lister is None else lister(call, stream, counters), call.bias.values
        layer = pack(
            cache,
            shared,
            0 if table is None else table.data_ptr(),
            schedule.rows.data_ptr(),
            demands,
            demands + work_offset if lists is None else lists.data_ptr(),
            counters,
            partials,
            q_address,
            rope_address,
            out_address,
            0 if lse is None else lse.data_ptr(),
            *(call.scoring.addresses() if has_weights else NO_ADDRESSES),
            0 if pool.k_scale is None else pool.k_scale.data_ptr(),
            0 if pool.v_scale is None else pool.v_scale.data_ptr(),
            0 if bias is None else bias.data_ptr(),
            *of_bias,
        )
        if second:
            own = zip(structs.OWN_ADDRESSES, structs.LAYER.unpack(layer)[2:], strict=True)
            layer += pack(second, shared, *(address + apart.get(name, 0) for name, address in own))
        kernel.launch(grid, stream, layer)
        return None

    return launch


def _bind_listed_latents(like: AttentionCall, lister: Lister) -> Launch[AttentionCall]:
    """The sparse kernel takes each token's chosen keys as its slots."""

    def as_sparse(call: AttentionCall, lists: Tensor) -> SparseCall:
        lists, (scale, _, sink_logits, _) = lists.view(len(call.q), -1), call.scoring
        source = Source(call.pool, lists[:, 1:], lists[:, 0])
        return SparseCall(call.q, [source], scale, sink_logits, call.out, call.lse, None, call.q_rope)

    attend = sparse.bind(as_sparse(like, lister.room(like)), of_blocks=True)
    if attend is sparse.decline or like.scoring.softcap is not None or like.schedule.invariant:
        return lambda *_: "its sparse kernel, which takes blocks of latents, lacks this cache, a soft cap or invariance"
    return lambda call: attend(as_sparse(call, lister(call, cuda_stream(call.q.get_device()), 0)))
