"""Keeps freed memory in the process, for training on a CPU."""

import ctypes
import platform

M_TRIM_THRESHOLD, M_MMAP_MAX, M_ARENA_MAX = -1, -4, -8  # from glibc's malloc.h


def keep_freed_memory(*, all_threads: bool = False) -> None:
    """glibc hands each large tensor back to the kernel, so every step faults its pages in again. Stop that.

    At long context those faults can take as long as the arithmetic. Other C libraries are left alone.
    It holds for the main thread; with `all_threads`, also for those that start later.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, -1)
        if all_threads:
            libc.mallopt(M_ARENA_MAX, 1)
