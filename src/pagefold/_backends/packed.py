"""Where a packed latent cache keeps each token's bytes. How they are read and written is each back end's business."""

from typing import NamedTuple

from torch import Tensor


class Format(NamedTuple):
    """`coded` elements in groups that share a scale, and then the rest of `key_dim` in bfloat16."""

    name: str
    token_bytes: int
    key_dim: int
    coded: int
    codes: str
    scale_group: int
    scales: str
    scale_bytes: int  # of a token
    split: bool = True  # a page holds all its tokens' data and then all their scales, whatever the tensor's shape says
    least_top: float = 0.0  # the writer's floors: of a group's largest magnitude, and of its scale before rounding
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


FORMATS = (  # in the order of `Dtype` in csrc/arguments.h
    Format("fp8_656", 656, 576, 512, "e4m3", 128, "float32", 16, split=False, least_scale=1e-4),
    Format("fp8_584", 584, 512, 448, "e4m3", 64, "ue8m0", 8, least_top=1e-4),
    Format("fp8_528", 528, 512, 512, "e4m3", 32, "ue8m0", 16, least_top=1e-4),
    Format("nvfp4_288", 288, 512, 512, "e2m1", 16, "e4m3", 32, least_scale=2**-9),
    Format("fp8_132", 132, 128, 128, "e4m3", 128, "float32", 4, least_top=1e-4),
    Format("mxfp4_68", 68, 128, 128, "e2m1", 32, "ue8m0", 4, least_scale=2**-126),
    Format("fp8_528_interleaved", 528, 512, 512, "e4m3", 32, "ue8m0", 16, split=False, least_top=1e-4),
    Format("nvfp4_288_interleaved", 288, 512, 512, "e2m1", 16, "e4m3", 32, split=False, least_scale=2**-9),
    Format("fp8_528_group128", 528, 512, 512, "e4m3", 128, "float32", 16, split=False, least_scale=1e-4),
)
BY_NAME = {each.name: each for each in FORMATS}
NUMBERS = {each.name: number for number, each in enumerate(FORMATS)}
