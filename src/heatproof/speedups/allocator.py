"""Keeps glibc from handing each pass's memory back to the system, only to fault it in again for the next."""

import ctypes
import os
import platform

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


def keep_freed_memory() -> None:
    """Only for a process that heatproof owns, since it cannot be undone. Tuning by the environment is left alone."""
    tuned = any(name.startswith(("MALLOC_TRIM", "MALLOC_MMAP", "GLIBC_TUNABLES")) for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not tuned:
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_TRIM_THRESHOLD, 2**30)
        if not mallopt(M_MMAP_THRESHOLD, 2**28):  # glibc before 2.35 allows 32 MB at most
            mallopt(M_MMAP_THRESHOLD, 2**25)
