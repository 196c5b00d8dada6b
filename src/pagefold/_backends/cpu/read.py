"""`read` on the CPU, by torch's own operators: it only gathers and multiplies, and no step waits for it."""

import torch
from torch import Tensor

from pagefold._backends.cpu import require_served
from pagefold._backends.cpu.checks import check
from pagefold._contract.calls import Launch, ReadCall
from pagefold._contract.formats import Packing

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_SCALE_DTYPES = {"float32": torch.float32, "e4m3": torch.float8_e4m3fn, "ue8m0": torch.float8_e8m0fnu}


def bind(like: ReadCall) -> Launch[ReadCall]:
    require_served(like.pool.format)
    return _read


def _read(call: ReadCall) -> None:
    check(call)
    pool, live = call.pool, call.slots >= 0
    slots = call.slots[live].long()
    place = (slots,) if pool.k.ndim == 3 else (slots // pool.k.shape[1], slots % pool.k.shape[1])
    for out, codes, scale in ((call.k, pool.k, pool.k_scale), (call.v, pool.v, pool.v_scale)):
        if out is not None:
            packing = pool.format.packing
            values = codes[place] if packing is None else _unpack(codes, place, packing)
            out.zero_()[live] = (values if scale is None else values.float() * scale[:, None]).to(out.dtype)


def _unpack(raw: Tensor, place: tuple[Tensor, ...], packing: Packing) -> Tensor:
    """float32 `[tokens, 1, key_dim]`."""
    data_step, first_scale, scale_step = packing.places(raw)

    def gather(first: int, step: int, count: int, dtype: torch.dtype) -> Tensor:
        shape, strides = (*raw.shape[:2], count * dtype.itemsize), (raw.stride(0), step, 1)
        return raw.as_strided(shape, strides, raw.storage_offset() + first)[place].view(dtype)

    if packing.codes == "e2m1":
        pairs, sizes = gather(0, data_step, packing.code_bytes, torch.uint8).long(), torch.tensor(_E2M1, device="cpu")
        codes = torch.cat([sizes, -sizes])[torch.stack([pairs & 15, pairs >> 4], 2).flatten(1)]
    else:
        codes = gather(0, data_step, packing.code_bytes, torch.float8_e4m3fn)
    scales = gather(first_scale, scale_step, packing.coded // packing.scale_group, _SCALE_DTYPES[packing.scales])
    parts = [codes.float() * scales.float().repeat_interleave(packing.scale_group, 1)]
    if plain := packing.key_dim - packing.coded:
        parts.append(gather(packing.data_bytes - 2 * plain, data_step, plain, torch.bfloat16).float())
    return torch.cat(parts, 1)[:, None]
