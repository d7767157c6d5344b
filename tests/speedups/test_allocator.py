import platform
import subprocess
import sys

import pytest

from heatproof.speedups import allocator as heap

PROGRAM = """
import ctypes, resource
from heatproof.speedups.allocator import keeping_freed_memory

libc = ctypes.CDLL(None)
libc.malloc.restype, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]

def faults():
    for _ in range(2):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        libc.free(ctypes.memset(libc.malloc(2**27), 1, 2**27))
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

with keeping_freed_memory():
    with keeping_freed_memory():
        pass
    print(faults())
print(faults())
"""


@pytest.mark.skipif(
    not heap._tunable or tuple(map(int, platform.libc_ver()[1].split("."))) < (2, 35), reason="needs a recent glibc"
)
def test_freed_memory_is_kept_until_the_outermost_call_ends():
    during, after = map(int, subprocess.check_output([sys.executable, "-c", PROGRAM]).split())
    assert during < 16 < after
