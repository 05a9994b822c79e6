"""Advice to glibc's allocator, which holds the tensors of a run on the CPU. Elsewhere it does nothing."""

import ctypes
import os
import platform

_LIBRARY = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
# From malloc.h.
_TRIM_THRESHOLD = -1
_MMAP_THRESHOLD = -3


def keep_freed_memory() -> None:
    """By default large blocks go back after each update, and the next one pays a fault for every page."""
    if _LIBRARY is not None and "MALLOC_MMAP_THRESHOLD_" not in os.environ:
        _LIBRARY.mallopt(_MMAP_THRESHOLD, 32 * 2**20)
        _LIBRARY.mallopt(_TRIM_THRESHOLD, 2**30)


def keep_no_large_blocks() -> None:
    """Gathered weights come and go between small tensors that stay, and would leave gigabytes of holes."""
    if _LIBRARY is not None:
        _LIBRARY.mallopt(_MMAP_THRESHOLD, 2**20)
        _LIBRARY.malloc_trim(0)


def give_back_freed_memory() -> None:
    if _LIBRARY is not None:
        _LIBRARY.malloc_trim(0)
