"""Index arrays that other attention kernels take, built from a page table."""

from pagefold.indices._page_list import page_list
from pagefold.indices._window_slots import window_slots

__all__ = ["page_list", "window_slots"]
