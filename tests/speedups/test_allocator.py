import ctypes
import os
import platform
import subprocess
import sys
from unittest.mock import Mock

import pytest

import heatproof as hp
from heatproof.speedups.allocator import keep_freed_memory

PROGRAM = """
import ctypes, resource, sys
from heatproof.speedups.allocator import keep_freed_memory

assert "torch" not in sys.modules
libc = ctypes.CDLL(None)
libc.malloc.restype, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]

def faults():
    for _ in range(2):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        libc.free(ctypes.memset(libc.malloc(2**27), 1, 2**27))
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

print(faults())
keep_freed_memory()
print(faults())
"""
LIBC, VERSION = platform.libc_ver()


@pytest.fixture
def mallopt(monkeypatch):
    libc, load = Mock(), ctypes.CDLL
    monkeypatch.setattr(ctypes, "CDLL", lambda name, *rest, **options: load(name, *rest, **options) if name else libc)
    monkeypatch.setattr(platform, "libc_ver", lambda: ("glibc", "2.36"))
    for name in [name for name in os.environ if name.startswith(("MALLOC_", "GLIBC_"))]:
        monkeypatch.delenv(name)
    return libc.mallopt


@pytest.mark.slow
@pytest.mark.skipif(LIBC != "glibc" or tuple(map(int, VERSION.split("."))) < (2, 35), reason="needs a recent glibc")
def test_freed_memory_is_not_faulted_in_again(mallopt):
    before, after = map(int, subprocess.check_output([sys.executable, "-c", PROGRAM]).split())
    assert after < 16 < before


def test_calls_from_python_leave_the_allocator_alone(model, images, mallopt):
    hp.explain(model, images)
    hp.attack(model, images[:1], steps=1)
    assert not mallopt.called
    keep_freed_memory()
    assert mallopt.called


def test_tuning_by_the_environment_is_left_alone(mallopt, monkeypatch):
    monkeypatch.setenv("MALLOC_TRIM_THRESHOLD_", "1000000")
    keep_freed_memory()
    assert not mallopt.called
