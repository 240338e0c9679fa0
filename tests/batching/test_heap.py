"""Each test has a process of its own, because these settings last."""

import platform
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators are left alone")
def test_glibc_still_gives_freed_memory_back_unless_told_to_keep_it():
    script = """
import ctypes, psutil
from hftrain.batching.heap import keep_freed_memory

def kept_megabytes():
    libc, before = ctypes.CDLL(None), psutil.Process().memory_info().rss
    libc.malloc.restype, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
    blocks = [ctypes.memset(libc.malloc(2**22), 1, 2**22) for _ in range(50)]
    for block in blocks:
        libc.free(block)
    return (psutil.Process().memory_info().rss - before) // 2**20

plain = kept_megabytes()
keep_freed_memory()
print(plain, kept_megabytes())
"""
    plain, patched = map(int, subprocess.check_output([sys.executable, "-c", script]).split())
    assert plain < 50 and patched > 150


@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").is_dir(), reason="needs huge pages")
def test_huge_pages_keep_the_contents_and_leave_untouched_memory_alone():
    script = """
import mmap, psutil
from hftrain.batching.heap import use_huge_pages

full, sparse = bytearray(range(256)) * 2**17, mmap.mmap(-1, 2**28, flags=mmap.MAP_PRIVATE)
sparse.madvise(mmap.MADV_RANDOM)  # Keeps it a region of its own.
sparse[:: 2**21] = bytes(128)
before = psutil.Process().memory_info().rss
use_huge_pages()
print((psutil.Process().memory_info().rss - before) // 2**20, int(full == bytes(range(256)) * 2**17))
"""
    grown, intact = map(int, subprocess.check_output([sys.executable, "-c", script]).split())
    assert grown < 16 and intact
