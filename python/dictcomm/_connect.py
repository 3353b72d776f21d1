"""The start and the end of communicators."""

import atexit
import os
import sys
from collections.abc import Callable, Sequence
from typing import Literal

# First, as in a conda environment it loads that environment's libstdc++. The system's would be too old for its torch.
import numpy  # noqa: F401

from ._types import Seconds
from ._ucx import choose_library

choose_library()

from . import _native  # noqa: E402


def connect(
    *,
    rank: int | None = None,
    size: int | None = None,
    rendezvous: str | None = None,
    all_gather_bytes: Callable[[bytes], Sequence[bytes]] | None = None,
    timeout: Seconds | None = None,
    connect_timeout: Seconds | None = None,
    token: str | None = None,
    max_depth: int | None = None,
    max_entries: int | None = None,
    max_bytes: int | None = None,
    device: int | None = None,
    device_path: Literal["auto", "staged", "direct"] | None = None,
    device_timeout: Seconds | None = None,
    on_warning: Callable[[str], object] | None = None,
    warn_after: Seconds | None = None,
    log: Literal["off", "warn", "info", "debug"] | None = None,
    trace: str | os.PathLike[str] | None = None,
    pool_bytes: int | None = None,
    heartbeat_timeout: Seconds | None = None,
) -> _native.Communicator:
    """Finds the launcher and meets the other ranks; with no launcher, a world of one.

    A setting that is not given comes from its DICTCOMM_* variable, then from the launcher, then from its default.
    """
    if trace is not None:
        trace = os.fspath(trace)
    return _native.connect(dict(locals()))


@atexit.register
def _close_all() -> None:
    # Python leaves an uncaught exception here, and the other ranks should hear of it.
    _native.close_all(getattr(sys, "last_value", None))
