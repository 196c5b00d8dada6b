"""Index arrays that other attention kernels take, built from a page table."""

from pagefold.indices._page_list import page_list

__all__ = ["page_list"]
