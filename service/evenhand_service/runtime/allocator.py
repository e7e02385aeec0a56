"""A hint to glibc's allocator. With another C library it does nothing, and only speed depends on it."""

import ctypes

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3


def keep_freed_memory(size_bytes: int) -> None:
    """Large freed blocks go back to the kernel, and faulting the next one in costs more than using it."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_TRIM_THRESHOLD, size_bytes)
        mallopt(_MMAP_THRESHOLD, 4 << 20)
