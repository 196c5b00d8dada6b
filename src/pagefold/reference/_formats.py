"""The reference's reading of each format. It shares no layout or decoding with the kernels."""

import torch
from torch import Tensor

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def _pairs_of_e2m1(pairs: Tensor) -> Tensor:
    """Bytes to twice as many values along the last axis."""
    values = torch.tensor([*_E2M1, *(-size for size in _E2M1)], dtype=torch.float64, device=pairs.device)
    return values[torch.stack([pairs.long() % 16, pairs.long() // 16], -1).flatten(-2)]


def decode_side(
    codes: Tensor, block_scales: Tensor | None, scale: float | Tensor | None, place: tuple[Tensor, ...]
) -> Tensor:
    """float64 `[tokens, kv_heads, dim]` of K or V at these places, from the tensors as the caller gave them."""
    if block_scales is None:
        values = codes[place].double()
    else:
        values = _pairs_of_e2m1(codes[place]) * block_scales[place].double().repeat_interleave(16, -1)
    if scale is None:
        return values
    if not isinstance(scale, Tensor):
        scale = torch.tensor(float(scale), dtype=torch.float32, device=codes.device)
    return values * (scale[place] if scale.ndim > 1 else scale).double()[..., None]


def token_bytes(raw: Tensor, format: str, slots: Tensor) -> tuple[Tensor, ...]:
    """An index of `raw` that gives `[slots, bytes]`: each token's data, and its scales."""
    _, page_size, width = raw.shape
    data = {"fp8_584": 576, "fp8_528": 512, "nvfp4_288": 256, "fp8_132": 128, "mxfp4_68": 64}.get(format, width)
    byte, offset = torch.arange(width, device=raw.device), slots[:, None] % page_size
    in_page = torch.where(byte < data, offset * data + byte, page_size * data + offset * (width - data) + byte - data)
    return slots[:, None] // page_size, in_page // width, in_page % width


def decode(raw: Tensor, format: str, page: Tensor, offset: Tensor) -> Tensor:
    """float64 `[tokens, dim]` of the tokens at these places of `raw`."""
    _, page_size, width = raw.shape

    def read(first: Tensor, count: int, dtype: torch.dtype = torch.uint8) -> Tensor:
        """`count` elements from byte `first` of each token's page."""
        byte = first[:, None] + torch.arange(count * dtype.itemsize, device=raw.device)
        return raw[page[:, None], byte // width, byte % width].flatten().view(dtype).view(-1, count).double()

    def scaled(codes: Tensor, scales: Tensor) -> Tensor:
        return (codes.unflatten(1, (scales.shape[1], -1)) * scales[..., None]).flatten(1)

    def powers(exponents: Tensor) -> Tensor:
        return (2 ** (exponents - 127)).masked_fill(exponents == 255, torch.nan)

    def e2m1(first: Tensor, count: int) -> Tensor:
        return _pairs_of_e2m1(read(first, count // 2))

    e4m3 = torch.float8_e4m3fn
    match format:
        case "fp8_656":
            coded = scaled(read(offset * 656, 512, e4m3), read(offset * 656 + 512, 4, torch.float32))
            return torch.cat([coded, read(offset * 656 + 528, 64, torch.bfloat16)], 1)
        case "fp8_584":
            coded = scaled(read(offset * 576, 448, e4m3), powers(read(page_size * 576 + offset * 8, 7)))
            return torch.cat([coded, read(offset * 576 + 448, 64, torch.bfloat16)], 1)
        case "fp8_528":
            return scaled(read(offset * 512, 512, e4m3), powers(read(page_size * 512 + offset * 16, 16)))
        case "fp8_528_interleaved":
            return scaled(read(offset * 528, 512, e4m3), powers(read(offset * 528 + 512, 16)))
        case "fp8_528_group128":
            return scaled(read(offset * 528, 512, e4m3), read(offset * 528 + 512, 4, torch.float32))
        case "nvfp4_288":
            return scaled(e2m1(offset * 256, 512), read(page_size * 256 + offset * 32, 32, e4m3))
        case "nvfp4_288_interleaved":
            return scaled(e2m1(offset * 288, 512), read(offset * 288 + 256, 32, e4m3))
        case "nvfp4_352":
            group = torch.arange(32, device=raw.device)
            scales = read(offset * 352 + 320, 32, e4m3)[:, 8 * (group % 4) + group // 4]
            return torch.cat([scaled(e2m1(offset * 352, 512), scales), read(offset * 352 + 256, 64, e4m3)], 1)
        case "fp8_132":
            return scaled(read(offset * 128, 128, e4m3), read(page_size * 128 + offset * 4, 1, torch.float32))
        case "mxfp4_68":
            return scaled(e2m1(offset * 64, 128), powers(read(page_size * 64 + offset * 4, 4)))
    raise NotImplementedError(f"the reference has no reading of {format}")
