"""The table of cache formats. How each is read and written is a back end's business."""

from typing import NamedTuple

import torch
from torch import Tensor


class Packing(NamedTuple):
    """A token of a packed latent cache: `coded` elements in groups that share a scale, then the rest in bfloat16."""

    token_bytes: int
    key_dim: int
    coded: int
    codes: str
    scale_group: int
    scales: str
    scale_bytes: int  # of a token
    split: bool = True  # a page holds all its tokens' data and then all their scales, whatever the tensor's shape says
    least_amax: float = 0.0  # the writer's floors: of a group's largest magnitude, and of its scale before rounding
    least_scale: float = 0.0

    @property
    def value_dim(self) -> int:
        return min(self.key_dim, 512)

    @property
    def code_bytes(self) -> int:
        """Of a token. Unless pages are `split`, its scales come next."""
        return self.coded // 2 if self.codes == "e2m1" else self.coded

    @property
    def data_bytes(self) -> int:
        """Of a token: those that lie together, from its first code on."""
        return self.token_bytes - self.scale_bytes * self.split

    def places(self, k: Tensor) -> tuple[int, int, int]:
        """In bytes: from one token's data to the next's, from a page to its first scale, and on to the next token's."""
        if not self.split:
            return k.stride(1), self.code_bytes, k.stride(1)
        return self.data_bytes, k.shape[1] * self.data_bytes, self.scale_bytes


class KvFormat(NamedTuple):
    """How a cache codes its keys and values. `Cache` declares it, and nothing below infers it from a tensor."""

    name: str
    dtype: torch.dtype  # of the tensors that hold it
    has_head_scales: bool = False  # a value is its code times a scale of its side and KV head
    packing: Packing | None = None

    def __repr__(self) -> str:
        return self.name


def _packed(name: str, packing: Packing) -> KvFormat:
    return KvFormat(name, torch.uint8, packing=packing)


_TABLE = (  # in the order of `Dtype` in csrc/arguments.h
    KvFormat("float32", torch.float32),
    KvFormat("float16", torch.float16),
    KvFormat("bfloat16", torch.bfloat16),
    KvFormat("float8_e4m3fn", torch.float8_e4m3fn, has_head_scales=True),
    KvFormat("float8_e5m2", torch.float8_e5m2, has_head_scales=True),
    _packed("fp8_656", Packing(656, 576, 512, "e4m3", 128, "float32", 16, split=False, least_scale=1e-4)),
    _packed("fp8_584", Packing(584, 512, 448, "e4m3", 64, "ue8m0", 8, least_amax=1e-4)),
    _packed("fp8_528", Packing(528, 512, 512, "e4m3", 32, "ue8m0", 16, least_amax=1e-4)),
    _packed("nvfp4_288", Packing(288, 512, 512, "e2m1", 16, "e4m3", 32, least_scale=2**-9)),
    _packed("fp8_132", Packing(132, 128, 128, "e4m3", 128, "float32", 4, least_amax=1e-4)),
    _packed("mxfp4_68", Packing(68, 128, 128, "e2m1", 32, "ue8m0", 4, least_scale=2**-126)),
    _packed("fp8_528_interleaved", Packing(528, 512, 512, "e4m3", 32, "ue8m0", 16, split=False, least_amax=1e-4)),
    _packed("nvfp4_288_interleaved", Packing(288, 512, 512, "e2m1", 16, "e4m3", 32, split=False, least_scale=2**-9)),
    _packed("fp8_528_group128", Packing(528, 512, 512, "e4m3", 128, "float32", 16, split=False, least_scale=1e-4)),
)
FORMATS = {each.name: each for each in _TABLE}
PLAIN = {each.dtype: each for each in _TABLE if each.packing is None}  # those that `Cache(k, v)` declares by a dtype
PACKINGS = {each.name: each.packing for each in _TABLE if each.packing is not None}
