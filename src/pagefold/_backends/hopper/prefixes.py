"""The check that requests which the planner found to share a prefix still do."""

from torch import Tensor

from pagefold._backends.interface import Row, Schedule

_PREFIX_LISTS = slice(16, 19)  # `Workspace::prefix_lists`, in int32
_TILE_WORDS = 12


def check_shared(schedule: Schedule, rows: Tensor, table: Tensor, page_size: int) -> None:
    """One request's entries stand for the whole group's. `rows` and `table` are copies on the host."""
    words = schedule.buffers[0].view(rows.dtype)
    count, tiles_at, tokens_at = words[_PREFIX_LISTS].tolist()
    tiles = words[tiles_at // 4 :][: count * _TILE_WORDS].view(count, _TILE_WORDS)
    for _, size, leader, place, _, keys, *_ in tiles.tolist():
        requests = rows[words[tokens_at // 4 + place :][: size & 0xFFFF].tolist(), Row.REQUEST]
        shared = table[:, : -(-keys // page_size)]
        for member, column in (shared[requests] != shared[leader]).nonzero()[:1].tolist():
            raise ValueError(
                f"page_table[{requests[member]}, {column}] equalled page_table[{leader}, {column}] when the step was "
                "planned, as part of a shared prefix, but no longer does: plan again after changing the table"
            )
