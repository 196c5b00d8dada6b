"""Index arrays built from a step: those that an engine needs, and those that other attention kernels take."""

from pagefold.indices._new_tokens import positions, slots
from pagefold.indices._page_list import page_list
from pagefold.indices._tree import tree
from pagefold.indices._window_slots import window_slots

__all__ = ["page_list", "positions", "slots", "tree", "window_slots"]
