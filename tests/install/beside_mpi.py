"""beside_mpi.py MPI UCX STEP...: on two ranks, takes the steps `import`, `connect` and `mpi` in the order given.

MPI is a library that is linked to the UCX in the folder UCX, and is loaded for all to see, as mpi4py loads one.
"""

import ctypes
import importlib
import os
import sys
from pathlib import Path

UCP_PARAM_FIELD_FEATURES = UCP_FEATURE_TAG = 1
UCM_EVENT_VM_UNMAPPED = 1 << 17


def file_of(function: ctypes.c_void_p) -> Path:
    info = (ctypes.c_char_p * 4)()
    assert ctypes.CDLL(None).dladdr(function, info)
    return Path(os.fsdecode(info[0])).resolve()


def start_mpi(path: str) -> ctypes.CDLL:
    mpi = ctypes.CDLL(path, os.RTLD_GLOBAL)
    parameters = (ctypes.c_uint64 * 32)(UCP_PARAM_FIELD_FEATURES, UCP_FEATURE_TAG)
    assert mpi.ucp_init_version(1, 10, parameters, None, ctypes.byref(ctypes.c_void_p())) == 0
    # As RDMA's cache of registrations does. The handler does nothing.
    assert mpi.ucm_set_event_handler(UCM_EVENT_VM_UNMAPPED, 0, ctypes.CDLL(None).getpid, None) == 0
    return mpi


for step in sys.argv[3:]:
    if step == "import":
        dictcomm = importlib.import_module("dictcomm")
    elif step == "connect":
        comm = dictcomm.connect(timeout=60)
    else:
        mpi = start_mpi(sys.argv[1])

for name in ("ucp_init_version", "uct_query_components", "ucs_status_string", "ucm_test_events"):
    for scope in (mpi, ctypes.CDLL(None)):
        found = file_of(getattr(scope, name))
        assert found.parent == Path(sys.argv[2]).resolve(), f"MPI's {name} comes from {found}"
assert comm.all_gather(bytes([comm.rank]) * 5_000_000) == [b"\0" * 5_000_000, b"\1" * 5_000_000]
assert mpi.ucm_test_events(UCM_EVENT_VM_UNMAPPED) == 0, "MPI's UCX no longer hears when memory is unmapped"
