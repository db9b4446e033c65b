"""On a CPU, a step's workspace stays in the process, and one that glibc passes over does not."""

import json
import platform
import subprocess
import sys

import pytest

from support import ROOT

STEPS = """
import ctypes, json, mmap, resource, time
from pathlib import Path
from common.flags import RunFlags
from common.jax_devices import Pod

libc = ctypes.CDLL(None)
libc.malloc.restype, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
SIZE = 96 << 20

def resident():
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

def step(size, pinned):
    workspace = libc.malloc(size)
    if pinned:
        libc.malloc(2 * SIZE)  # never touched or freed, and too large for a hole: it walls the workspace in
    deadline = time.monotonic() + 10
    while pinned and resident() > start + SIZE / 2 and time.monotonic() < deadline:
        time.sleep(0.01)
    time.sleep(0.1)
    faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    ctypes.memset(workspace, 1, size)
    libc.free(workspace)
    time.sleep(0.1)
    faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults
    return (resident() - start) / SIZE, faults * mmap.PAGESIZE / SIZE

with Pod(RunFlags(device="cpu")):
    start = resident()
    passed_over = [step(SIZE + (n << 20), True) for n in range(4)]
    print(json.dumps(passed_over + [step(SIZE + (3 << 20), False) for _ in range(2)]))
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators are left alone")
def test_a_workspace_that_is_passed_over_is_returned_and_one_that_fits_is_reused():
    done = subprocess.run([sys.executable, "-c", STEPS], capture_output=True, text=True, cwd=ROOT, check=True)
    resident, faulted = zip(*json.loads(done.stdout.splitlines()[-1]), strict=True)  # in workspaces
    assert resident == pytest.approx([1] * 6, abs=0.3)
    assert max(faulted[-2:]) < 0.1
