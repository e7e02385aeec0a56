"""A hint to glibc's allocator. With another C library it does nothing, and only speed depends on it."""

import ctypes

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3


def keep_freed_memory(size_bytes: int) -> None:
    """Keeps freed memory in the process, because returning it to the kernel causes page faults later."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_TRIM_THRESHOLD, size_bytes)
        mallopt(_MMAP_THRESHOLD, 4 << 20)
