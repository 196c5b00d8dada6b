"""A checked `append`: the tests of its tensors' memory at each call, and its launch."""

from typing import Any

from torch import Tensor

from pagefold._backends import dispatch
from pagefold._contract.calls import AppendCall, RotaryCall
from pagefold._contract.geometry import Pool
from pagefold._core import validate
from pagefold._torch.gate import list_readmitter, mark_written, rows_guard_of
from pagefold._torch.overlap import Neighbours, overlap, reach, reach_by_rows, require_separate

_TOKEN_SCALES = Pool._fields.index("k_token_scales"), Pool._fields.index("v_token_scales")
_GIVEN = ("k", "v", "slots", "rotary.cos_sin", "rotary.positions", "q")  # in a call with rotary
_Q = _GIVEN.index("q")
_BY_TOKEN = [place for place, name in enumerate(_GIVEN) if name != "rotary.cos_sin"]
_WRITTEN = (_Q, *(len(_GIVEN) + place for place in (0, 1, 4, 5)))  # and the cache's codes and token scales


def check_writable(pool: Pool) -> None:
    require_separate("cache.k", pool.k, pool.scales() | ({} if pool.latent else {"cache.v": pool.v}))
    require_separate("cache.v", pool.v, pool.scales())
    for name, scales in pool.token_scales().items():
        require_separate(name, scales, pool.scales() | {name: None})


class BoundAppend:
    """For calls that differ from a checked one only in addresses, values and token count. It keeps no tensor."""

    def __init__(self, call: AppendCall) -> None:
        pool: Any
        pool, k, v, slots = call
        read = (k, slots) if v is None else (k, slots, v)
        self._copies = k.stride(-1) != 1 or (v is not None and v.stride(-1) != 1)
        self._guard, self._reaches = rows_guard_of(*read), (reach(pool.k), reach(pool.v))
        self._scale_reaches = [(place, reach(pool[place])) for place in _TOKEN_SCALES if pool[place] is not None]
        self._sizes = [(each.itemsize, *reach_by_rows(each)) for each in read]
        launch = dispatch.bind(_with_unit_strides(call) if self._copies else call)
        self.launch = (lambda call: launch(_with_unit_strides(call))) if self._copies else launch

    def takes(self, k: Tensor, v: Tensor | None, slots: Tensor) -> bool:
        """Whether they have these layouts, for as many tokens each, and would be admitted."""
        read, tokens = (k, slots) if v is None else (k, slots, v), k.shape[0]
        try:
            for each, (item, base, step) in zip(read, self._sizes):  # noqa: B905 (`strict` takes time)
                needed = each.storage_offset() * item + base + tokens * step
                if each.is_nested or each.untyped_storage().nbytes() < needed or each.shape[0] != tokens:
                    return False
        except (RuntimeError, IndexError):  # sparse, or without axes
            return False
        return self._guard(*read)

    def run(self, call: AppendCall) -> None:
        pool: Any
        (pool, k, v, slots), (keys_bytes, values_bytes) = call, self._reaches
        keys, values, tokens, moves = pool.k.data_ptr(), pool.v.data_ptr(), k.shape[0], False
        read: Any
        for read, (_, base, step) in zip((k, slots, v), self._sizes):  # noqa: B905
            begin, size = read.data_ptr(), base + tokens * step
            if -size < begin - keys < keys_bytes or -size < begin - values < values_bytes:
                moves = moves or overlap(read, pool.k) or overlap(read, pool.v)
            for place, scale_bytes in self._scale_reaches:
                if -size < begin - pool[place].data_ptr() < scale_bytes:
                    moves = moves or overlap(read, pool[place])
        mark_written((pool.k, pool.v))
        if self._scale_reaches:
            mark_written([pool[place] for place, _ in self._scale_reaches])
        if moves:  # tokens that move within the cache are copied first, or one could be overwritten before it is read
            dispatch.run(_with_unit_strides(AppendCall(pool, k.clone(), v if v is None else v.clone(), slots.clone())))
        else:
            self.launch(call)


def _with_unit_strides(call: AppendCall) -> AppendCall:
    pool, k, v, slots = call
    return AppendCall(pool, validate.with_unit_stride(k), v if v is None else validate.with_unit_stride(v), slots)


class BoundRotary:
    """For calls that differ from a checked one only in addresses, values and token count. It keeps no tensor."""

    def __init__(self, call: RotaryCall) -> None:
        (pool, k, v, _), tensors = call.append, self._tensors(call)
        self._names = *_GIVEN, "cache.k", "cache.v", "cache.k_scale", "cache.v_scale", *_scale_names(pool)
        present = [place for place, each in enumerate(tensors) if each is not None]
        self._written = [place for place in present if place in _WRITTEN]
        # Each written tensor, beside each other but for the cache's own.
        pairs = [
            (own, other) for own in self._written for other in present if other != own and (own == _Q or other < _Q)
        ]
        by_token = _BY_TOKEN if k.shape[0] > 1 else ()
        self._neighbours = Neighbours(tensors, pairs, by_token)
        self.takes = list_readmitter(tensors[: len(_GIVEN)], by_token)  # whether a later call's `_GIVEN` are alike
        self._copies = k.stride(-1) != 1 or (v is not None and v.stride(-1) != 1)
        self._launch = dispatch.bind(call._replace(append=_with_unit_strides(call.append)))

    @staticmethod
    def _tensors(call: RotaryCall) -> tuple[Any, ...]:
        """`_GIVEN`, and then the cache's."""
        (pool, k, v, slots), cos_sin, positions, _, _, q = call
        return k, v, slots, cos_sin, positions, q, *pool[:4], *pool[6:]

    def run(self, call: RotaryCall) -> None:
        tensors = self._tensors(call)
        moves = self._neighbours.overlapping(tensors, tensors[0].shape[0])
        if call.q is not None:
            require_separate("q", call.q, {self._names[other]: tensors[other] for own, other in moves if own == _Q})
        mark_written([tensors[place] for place in self._written])
        if moves:  # as in a plain call
            copies: list[Any] = [each if each is None else each.clone() for each in tensors[:_Q]]
            k, v, slots, cos_sin, positions = copies
            append = _with_unit_strides(AppendCall(call.append.pool, k, v, slots))
            dispatch.run(call._replace(append=append, cos_sin=cos_sin, positions=positions))
        else:
            self._launch(call._replace(append=_with_unit_strides(call.append)) if self._copies else call)


def _scale_names(pool: Pool) -> tuple[str, str]:
    return f"cache.{pool.format.k.scales_name('k')}", f"cache.{pool.format.v.scales_name('v')}"
