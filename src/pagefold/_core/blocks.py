"""Keys chosen block by block."""

from dataclasses import dataclass, field

from torch import Tensor

from pagefold._contract.calls import KeyBlocks, quick
from pagefold._contract.geometry import Geometry
from pagefold._contract.limits import MAX_LENGTH
from pagefold._core import validate
from pagefold._core.validate import INDEX_DTYPES


@dataclass(frozen=True, eq=False, repr=False)
class Blocks:
    """A token sees a key if the plan's mask shows it and its block, `position // size`, is listed.

    Args:
        ids: `[tokens, 1 or kv_heads, k]`, borrowed and read at each call. In any order: -1 is skipped, a repeat counts
            once, and an id past the request's keys shows nothing.
        size: Any positive number of keys, whatever the page size.
        tail: Also show a token at position `p` the positions from `(p + 1) // size * size` to `p`.
    """

    ids: Tensor
    size: int
    tail: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        validate.tensor("ids", self.ids, INDEX_DTYPES, ("tokens", "1 or kv_heads", "k"))
        if self.ids.shape[2] > MAX_LENGTH:
            raise ValueError(f"ids has shape {list(self.ids.shape)}: pass at most {MAX_LENGTH} ids for a token")
        object.__setattr__(self, "size", validate.integer("size", self.size, 1))
        validate.flag("tail", self.tail)

    def __repr__(self) -> str:
        return f"Blocks(ids={list(self.ids.shape)}, size={self.size}, tail={self.tail})"

    def _record(self) -> KeyBlocks:
        return quick(KeyBlocks, (self.ids, min(self.size, MAX_LENGTH), self.tail))


def checked_blocks(blocks: Blocks, q: Tensor, geometry: Geometry) -> KeyBlocks:
    validate.instance("blocks", blocks, Blocks)
    ids = blocks.ids
    validate.tensor("blocks.ids", ids, INDEX_DTYPES, ("tokens", "1 or kv_heads", "k"))
    if ids.shape[0] != q.shape[0] or not validate.broadcasts(ids.shape[1], geometry.kv_heads):
        raise ValueError(
            f"blocks.ids has shape {list(ids.shape)}: pass [{q.shape[0]}, 1 or {geometry.kv_heads}, k], "
            "a list for each row of q, and for all KV heads or each"
        )
    validate.on_device("blocks.ids", ids, q.device, "q")
    return blocks._record()
