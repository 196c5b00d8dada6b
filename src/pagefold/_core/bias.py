"""Terms added to the scores."""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from pagefold._contract.calls import ScoreBias, quick
from pagefold._contract.limits import MAX_LENGTH
from pagefold._core import validate
from pagefold._core.validate import FLOAT_DTYPES

_AXES = ("tokens or 1", "heads or 1", "n")


@dataclass(frozen=True, eq=False, repr=False)
class Bias:
    """Added to the scores after the soft cap. An index outside `[0, n)` gets 0, and -inf hides the key.

    Args:
        values: `[tokens or 1, heads or 1, n]`, of any float dtype, borrowed and read at each call.
        by: With "position", the key at position `j` gets `values[t, h, j]`. With "distance" it gets
            `values[t, h, p - j]`, where `p` is the position of token `t`.
    """

    values: Tensor
    by: Literal["position", "distance"]

    def __post_init__(self) -> None:
        validate.tensor("values", self.values, FLOAT_DTYPES, _AXES)
        if self.values.shape[2] > MAX_LENGTH:
            raise ValueError(f"values has shape {list(self.values.shape)}: pass an n of at most {MAX_LENGTH}")
        if not isinstance(self.by, str) or self.by not in ("position", "distance"):
            raise ValueError(f"by={self.by!r}: pass 'position' or 'distance'")

    def __repr__(self) -> str:
        return f"Bias(values={list(self.values.shape)}, by={self.by!r})"

    def _record(self) -> ScoreBias:
        return quick(ScoreBias, (self.values, self.by == "distance"))


def checked_bias(bias: Bias, q: Tensor) -> ScoreBias:
    validate.instance("bias", bias, Bias)
    values, (tokens, heads, _) = bias.values, q.shape
    validate.tensor("bias.values", values, FLOAT_DTYPES, _AXES)
    if not (validate.broadcasts(values.shape[0], tokens) and validate.broadcasts(values.shape[1], heads)):
        raise ValueError(
            f"bias.values has shape {list(values.shape)}: pass [{tokens} or 1, {heads} or 1, n], "
            "which are the tokens and the heads of q"
        )
    validate.on_device("bias.values", values, q.device, "q")
    validate.no_gradient(**{"bias.values": values})
    return bias._record()
