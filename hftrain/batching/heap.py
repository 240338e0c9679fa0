"""Keep a CPU run's memory cheap to touch. These are hints: they change no result, and do nothing without glibc."""

import ctypes
import platform

import psutil

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _MADV_COLLAPSE = -1, -3, 25
_LIBC = ctypes.CDLL(None) if platform.system() == "Linux" and platform.libc_ver()[0] == "glibc" else None


def keep_freed_memory() -> None:
    """glibc would return each pass's activations to the kernel, and the next pass would fault them in again."""
    if _LIBC:
        _LIBC.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        _LIBC.mallopt(_M_MMAP_THRESHOLD, 2**25)


def use_huge_pages() -> None:
    """A pass reads every weight and activation, and on small pages it waits for address translation. Linux 6.1+."""
    if not _LIBC:
        return
    for region in psutil.Process().memory_maps(grouped=False):
        # In a region that is mostly untouched, huge pages would add to the memory in use.
        if region.path in ("[heap]", "[anon]") and region.size >= 2**22 and region.rss > 0.8 * region.size:
            start = int(region.addr.partition("-")[0], 16)
            _LIBC.madvise(ctypes.c_void_p(start), ctypes.c_size_t(region.size), _MADV_COLLAPSE)
