"""The stand-in RCCL rejects what it says it rejects."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.standin

# Two members gather 16 bytes each. The second's call takes the changes in argv.
GATHER = """
import ctypes, sys
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_int, c_size_t, c_void_p
from standin_hip import Hip

class Id(ctypes.Structure):
    _fields_ = [("bytes", ctypes.c_char * 128)]

def each(action):
    for member, thread in enumerate(threads):
        thread.submit(hips[0].call, "SetDevice", member).result()
        thread.submit(action, member).result()

def settle(member, state=c_int()):
    rccl.ncclCommGetAsyncError(comms[member], byref(state))
    if "stale" not in sys.argv[1]:
        rccl.ncclCommCount(comms[member], byref(state))

def gather(member):
    call = {"source": memory[member], "count": 16, "repeats": 1, "operation": None}
    call |= eval(f"dict({sys.argv[1]})") if member else {}
    if call.get("stale"):
        rccl.ncclGroupStart(), rccl.ncclGroupEnd()
    head = (call["source"], memory[member], c_size_t(call["count"]), 1)
    for _ in range(call["repeats"]):
        if call["operation"] is None:
            rccl.ncclAllGather(*head, comms[member], hips[member].stream)
        else:
            rccl.ncclAllReduce(*head, call["operation"], comms[member], hips[member].stream)

rccl, hips, memory, comms, group = ctypes.CDLL("librccl.so.1"), [Hip()], [], [c_void_p(), c_void_p()], Id()
hips[0].call("SetDevice", 1)
hips.append(Hip())
threads = [ThreadPoolExecutor(1), ThreadPoolExecutor(1)]
rccl.ncclGetUniqueId(byref(group))
config = (ctypes.c_uint32 * 6)(24, 0, 0xCAFEBEEF, 21400, 0, 0)
each(lambda member: memory.append(hips[member].allocate(32)))
each(lambda member: rccl.ncclCommInitRankConfig(byref(comms[member]), 2, group, member, config))
for action in (settle, gather, settle, lambda member: rccl.ncclCommAbort(comms[member])):
    each(action)
each(lambda member: hips[member].close())
"""
MISTAKES = {
    "": "",
    "count=8": "members disagree",
    "operation=0": "members disagree",
    "count=17": "past the end of an allocation",
    "source=bytes(16)": "a host pointer",
    "source=memory[0]": "another device's memory",
    "repeats=2": "its last call is in progress",
    "stale=True": "stale job of an earlier call",
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_misuse_is_reported(mistake, tmp_path):
    settings = {"STANDIN_REPORTS": str(tmp_path), "PYTHONPATH": str(Path(__file__).parent)}
    done = subprocess.run(
        [sys.executable, "-c", GATHER, mistake], env=os.environ | settings, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert MISTAKES[mistake] in done.stderr
    assert (tmp_path / "faults").exists() == bool(mistake)
