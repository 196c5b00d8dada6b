"""Keys chosen token by token."""

from dataclasses import dataclass

from torch import Tensor

from pagefold._contract.limits import MAX_LENGTH
from pagefold._core import validate
from pagefold._core.cache import Cache
from pagefold._core.validate import INDEX_DTYPES


@dataclass(frozen=True, eq=False, repr=False)
class Selection:
    """The keys of one cache that each token sees. The tensors are borrowed, and read at each call.

    Args:
        cache: Of any kind.
        slots: `[tokens, width]`, or `[tokens, 1, width]`, each `page * page_size + offset` (the row, in a ragged
            cache). -1 is skipped in any column, and a slot named twice counts twice.
        lens: `[tokens]`: how many of each row's first columns count. The others may hold anything.
    """

    cache: Cache
    slots: Tensor
    lens: Tensor | None = None

    def __post_init__(self) -> None:
        slots, lens = self.slots, self.lens
        validate.instance("cache", self.cache, Cache)
        validate.tensor("slots", slots, INDEX_DTYPES)
        if not (slots.ndim == 2 or (slots.ndim == 3 and slots.shape[1] == 1)) or slots.shape[-1] > MAX_LENGTH:
            raise ValueError(
                f"slots has shape {list(slots.shape)}: pass [tokens, width], with a width of at most {MAX_LENGTH}"
            )
        validate.on_device("slots", slots, self.cache._k.device, "the cache")
        if lens is not None:
            validate.tensor("lens", lens, INDEX_DTYPES)
            validate.shape("lens", lens, slots.shape[:1], "one length for each row of slots")
            validate.on_device("lens", lens, slots.device, "slots")

    def __repr__(self) -> str:
        return f"Selection({self.cache}, slots={list(self.slots.shape)}{'' if self.lens is None else ', with lens'})"
