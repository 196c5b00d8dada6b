"""Which keys a token sees, as far as that is a property of the layer."""

from dataclasses import KW_ONLY, dataclass

from pagefold._core import validate


@dataclass(frozen=True)
class Mask:
    """The visibility rule of one kind of layer. `None` means no limit.

    A `Batch` may give `causal` and `sink_tokens` by request.

    Args:
        causal: A token sees no later key, except inside a span.
        window: How many keys a token sees looking back, its own included.
        lookahead: How many later keys a token sees. Needs `causal=False`.
        chunk: Positions form chunks of this size, and a token sees only its own chunk.
        sink_tokens: This many leading keys stay visible beyond the window and the chunk.
        span_reach: How far `(back, ahead)` a token inside one of `Batch.spans` sees within that span.
    """

    causal: bool = True
    window: int | None = None
    _: KW_ONLY
    lookahead: int | None = None
    chunk: int | None = None
    sink_tokens: int = 0
    span_reach: tuple[int | None, int | None] = (None, None)

    def __post_init__(self) -> None:
        validate.flag("causal", self.causal)
        if not isinstance(self.span_reach, (tuple, list)) or len(self.span_reach) != 2:
            raise TypeError(f"span_reach={self.span_reach!r}: pass a pair (back, ahead), each an int or None")
        plain = {
            "window": validate.limit("window", self.window, 1),
            "lookahead": validate.limit("lookahead", self.lookahead, 0),
            "chunk": validate.limit("chunk", self.chunk, 1),
            "sink_tokens": validate.integer("sink_tokens", self.sink_tokens, 0),
            "span_reach": tuple(validate.limit("span_reach", reach, 0) for reach in self.span_reach),
        }
        for name, value in plain.items():
            object.__setattr__(self, name, value)
        if self.causal and self.lookahead is not None:
            raise ValueError(f"lookahead={self.lookahead} contradicts causal=True: pass causal=False with it")


CAUSAL = Mask()
