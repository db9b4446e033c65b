"""Keeps freed memory in the process, for training on a CPU."""

import ctypes
import platform
import threading
from collections.abc import Iterator
from contextlib import contextmanager

M_TRIM_THRESHOLD, M_MMAP_MAX, M_ARENA_MAX = -1, -4, -8  # from glibc's malloc.h
LEAP_BYTES, LOOK_EVERY_S = 64 << 20, 0.02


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


@contextmanager
def returning_stranded_memory() -> Iterator[None]:
    """With `keep_freed_memory`, for a step that takes all of its workspace as one aligned block, as XLA's does.

    glibc looks for a few bytes more than such a block holds. So once small blocks have settled on both sides, the freed
    one is passed over, and the heap grows by a whole workspace, again and again. A thread looks out for such a leap and
    hands the free pages back, while the step has touched few of the new ones.
    """
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc, leaving = ctypes.CDLL(None), threading.Event()
    libc.sbrk.argtypes, libc.sbrk.restype = [ctypes.c_ssize_t], ctypes.c_size_t

    def watch(highest: int) -> None:
        while not leaving.wait(LOOK_EVERY_S):
            if (end := libc.sbrk(0)) >= highest + LEAP_BYTES:
                libc.malloc_trim(0)
            highest = max(highest, end)  # a trim may lower the end, and growing back is no leap

    threading.Thread(target=watch, args=[libc.sbrk(0)], daemon=True).start()
    try:
        yield
    finally:
        leaving.set()
