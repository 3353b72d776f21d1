"""Chooses the UCX. A wheel has the library twice: linked to a private copy of UCX, and to the loader's choice."""

import contextlib
import ctypes
import functools
import os
import signal
import sys
from pathlib import Path

_UCP = "libucp.so.0"
_OLDEST_SHARED = (1, 22)


def _is_on_library_path() -> bool:
    folders = os.getenv("LD_LIBRARY_PATH", "").split(os.pathsep)
    return any(os.path.exists(os.path.join(folder, _UCP)) for folder in folders if folder)


def _is_loaded_and_recent() -> bool:
    try:
        ucp = ctypes.CDLL(_UCP, os.RTLD_NOLOAD)
    except OSError:
        return False
    version = [ctypes.c_uint() for _ in range(3)]
    ucp.ucp_get_version(*map(ctypes.byref, version))
    return tuple(part.value for part in version) >= _OLDEST_SHARED


@functools.cache
def choose_library() -> Path:
    """The folder of the library that the native module will get, if it is imported after this."""
    package = Path(__file__).parent
    shared = package / "shared_ucx"
    if shared.is_dir() and (_is_on_library_path() or _is_loaded_and_recent()):
        with contextlib.suppress(OSError):  # a UCX that lacks a function
            ctypes.CDLL(str(shared / "libdictcomm_python.so"))
            return shared
    return package


def become_doctor() -> None:
    """The `dictcomm-doctor` command, which `dictcomm doctor` starts."""
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    program = choose_library() / "dictcomm-doctor"
    os.execv(program, [str(program), *sys.argv[1:]])
