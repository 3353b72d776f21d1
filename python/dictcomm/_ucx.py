"""Finds the UCX that pip has installed."""

import ctypes
import importlib.util
import os
import signal
import sys
from pathlib import Path


def _folder() -> Path | None:
    spec = importlib.util.find_spec("libucx")
    return Path(spec.origin).parent / "lib" if spec and spec.origin else None


def load_ucx() -> None:
    if folder := _folder():
        ctypes.CDLL(str(folder / "libucp.so.0"))


def become_doctor() -> None:
    """The `dictcomm-doctor` command, which `dictcomm doctor` starts."""
    if folder := _folder():
        os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, [os.getenv("LD_LIBRARY_PATH"), str(folder)]))
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    program = Path(__file__).with_name("dictcomm-doctor")
    os.execv(program, [str(program), *sys.argv[1:]])
