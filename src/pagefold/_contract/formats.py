"""The table of cache formats. How each is read and written is a back end's business."""

from typing import NamedTuple

import torch
from torch import Tensor


class Packing(NamedTuple):
    """A token of a packed latent cache: `coded` elements in groups that share a scale, then the rest, unscaled."""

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
    fp8_rest: bool = False  # the rest is e4m3 and not bfloat16, and lies between the codes and the scales
    scale_lanes: int = 1  # the groups' scales are dealt out in turn to this many runs, which lie one after another

    @property
    def value_dim(self) -> int:
        return min(self.key_dim, 512)

    @property
    def code_bytes(self) -> int:
        """Of a token, with any rest in FP8. Unless pages are `split`, its scales come next."""
        return (self.coded // 2 if self.codes == "e2m1" else self.coded) + self.fp8_rest * (self.key_dim - self.coded)

    @property
    def data_bytes(self) -> int:
        """Of a token: those that lie together, from its first code on."""
        return self.token_bytes - self.scale_bytes * self.split

    def places(self, k: Tensor) -> tuple[int, int, int]:
        """In bytes: from one token's data to the next's, from a page to its first scale, and on to the next token's."""
        if not self.split:
            return k.stride(1), self.code_bytes, k.stride(1)
        return self.data_bytes, k.shape[1] * self.data_bytes, self.scale_bytes


class Coding(NamedTuple):
    """How keys, or values, are stored. An element is its code times those scales that the coding has."""

    name: str
    dtype: torch.dtype  # of the tensor of codes
    bits: int  # of a code. With 4 a byte holds two of e2m1, the even element in its low half
    has_head_scale: bool = False  # one for each KV head, which the caller sets and no call writes
    token_scales: torch.dtype | None = None  # of the scales that `append` writes with each token's head
    scale_group: int = 0  # the elements that share one of those, or 0 for the whole head
    largest: float = 0.0  # `append` gives this code to the largest magnitude among them
    packing: Packing | None = None  # of a latent whose one tensor holds its scales too

    @property
    def is_quantised(self) -> bool:
        return self.bits <= 8

    def width(self, codes: Tensor) -> int:
        """The elements of a head, unless it is packed."""
        return codes.shape[-1] * 2 if self.bits == 4 else codes.shape[-1]

    def groups(self, dim: int) -> int:
        """The token scales of a head, if it has any."""
        return dim // self.scale_group if self.scale_group else 1

    def head_bytes(self, dim: int) -> int:
        """Of codes and token scales, unless it is packed."""
        return dim * self.bits // 8 + (self.groups(dim) * self.token_scales.itemsize if self.token_scales else 0)

    def scales_name(self, side: str) -> str:
        """Of the argument that takes the token scales of "k" or "v"."""
        return f"{side}_block_scales" if self.scale_group else f"{side}_scale"

    def __repr__(self) -> str:
        return self.name


class KvFormat(NamedTuple):
    """How a cache codes its keys and values. `Cache` declares it, and nothing below infers it from a tensor."""

    name: str  # the coding's, or both with a slash between
    k: Coding
    v: Coding

    @property
    def is_uniform(self) -> bool:
        """Whether one tensor dtype and one reader serve both sides, with no scales beside the tokens."""
        return self.k.name == self.v.name and self.k.token_scales is None

    # These two are K's, and so V's too if the format is uniform.
    @property
    def dtype(self) -> torch.dtype:
        return self.k.dtype

    @property
    def packing(self) -> Packing | None:
        return self.k.packing

    def __repr__(self) -> str:
        return self.name


# A float32 token scale is at least this, so that a head of zeros has a scale with a reciprocal.
LEAST_TOKEN_SCALE = 2.0**-126
LEAST_BLOCK_SCALE = 2.0**-9  # the smallest e4m3 number


def _packed(name: str, packing: Packing) -> Coding:
    return Coding(name, torch.uint8, 8, packing=packing)


def _per_token(name: str, dtype: torch.dtype, largest: float) -> Coding:
    return Coding(name, dtype, 8, token_scales=torch.float32, largest=largest)


def name_of(k: Coding, v: Coding) -> str:
    return k.name if k.name == v.name else f"{k.name}/{v.name}"


_TABLE = (  # in the order of `Dtype` in csrc/arguments.h
    Coding("float32", torch.float32, 32),
    Coding("float16", torch.float16, 16),
    Coding("bfloat16", torch.bfloat16, 16),
    Coding("float8_e4m3fn", torch.float8_e4m3fn, 8, has_head_scale=True),
    Coding("float8_e5m2", torch.float8_e5m2, 8, has_head_scale=True),
    _packed("fp8_656", Packing(656, 576, 512, "e4m3", 128, "float32", 16, split=False, least_scale=1e-4)),
    _packed("fp8_584", Packing(584, 512, 448, "e4m3", 64, "ue8m0", 8, least_amax=1e-4)),
    _packed("fp8_528", Packing(528, 512, 512, "e4m3", 32, "ue8m0", 16, least_amax=1e-4)),
    _packed("nvfp4_288", Packing(288, 512, 512, "e2m1", 16, "e4m3", 32, least_scale=2**-9)),
    _packed("fp8_132", Packing(132, 128, 128, "e4m3", 128, "float32", 4, least_amax=1e-4)),
    _packed("mxfp4_68", Packing(68, 128, 128, "e2m1", 32, "ue8m0", 4, least_scale=2**-126)),
    _packed("fp8_528_interleaved", Packing(528, 512, 512, "e4m3", 32, "ue8m0", 16, split=False, least_amax=1e-4)),
    _packed("nvfp4_288_interleaved", Packing(288, 512, 512, "e2m1", 16, "e4m3", 32, split=False, least_scale=2**-9)),
    _packed("fp8_528_group128", Packing(528, 512, 512, "e4m3", 128, "float32", 16, split=False, least_scale=1e-4)),
    _packed(
        "nvfp4_352",
        Packing(352, 576, 512, "e2m1", 16, "e4m3", 32, split=False, least_scale=2**-9, fp8_rest=True, scale_lanes=4),
    ),
    _per_token("int8_per_token", torch.int8, 127.0),
    _per_token("fp8_per_token", torch.float8_e4m3fn, 448.0),
    _per_token("fp8_e5m2_per_token", torch.float8_e5m2, 57344.0),
    Coding("nvfp4", torch.uint8, 4, has_head_scale=True, token_scales=torch.float8_e4m3fn, scale_group=16, largest=6.0),
)
CODINGS = {each.name: each for each in _TABLE}
PACKINGS = {each.name: each.packing for each in _TABLE if each.packing is not None}
NVFP4 = CODINGS["nvfp4"]
BY_NAME = {each.name: each for each in _TABLE if each.token_scales}  # those that a dtype alone does not declare
BY_DTYPE = {each.dtype: each for each in _TABLE if not each.token_scales and not each.packing}
PER_TOKEN = {each.dtype: each for each in _TABLE if each.token_scales == torch.float32}

# Any two dense codings pair up, unless each would ask `q` for another dtype.
FORMATS = {
    name_of(k, v): KvFormat(name_of(k, v), k, v)
    for k in _TABLE
    for v in _TABLE
    if k is v or (not k.packing and not v.packing and (k.is_quantised or v.is_quantised))
}
PLAIN = {dtype: FORMATS[each.name] for dtype, each in BY_DTYPE.items()}  # both sides in one dtype
