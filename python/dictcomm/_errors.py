"""One exception class for each of the library's error codes."""

import builtins
import inspect
import os
import warnings
from collections.abc import Iterable
from typing import ClassVar


class Error(RuntimeError):
    """What the library raises. After a recoverable error, which all ranks get alike, the next call works."""

    code: ClassVar[str]
    recoverable: ClassVar[bool] = False
    ranks: list[int]
    """The ranks at fault, ascending. Empty where the error is not about ranks."""

    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = list(ranks)


class InvalidArgumentError(Error, ValueError):
    """A value or an option that the call cannot take."""

    code, recoverable = "invalid_argument", True


class LimitExceededError(Error):
    """More levels, entries or bytes than connect() allows."""

    code, recoverable = "limit_exceeded", True


class CallMismatchError(Error):
    """The ranks made different calls, or gave different labels, roots or policies."""

    code, recoverable = "call_mismatch", True


class SchemaMismatchError(Error):
    """A key has different types, shapes or operations on different ranks."""

    code, recoverable = "schema_mismatch", True


class MissingKeyError(Error, LookupError):
    """A rank lacks a key that it must have."""

    code, recoverable = "missing_key", True


class NonFiniteError(Error):
    """A NaN or an infinity, with non_finite="error"."""

    code, recoverable = "non_finite", True


class OverflowError(Error, builtins.OverflowError):
    """An integer result does not fit."""

    code, recoverable = "overflow", True


class CorruptDataError(Error):
    """A frame or a message is damaged."""

    code = "corrupt_data"


class PeerFailedError(Error):
    """A rank died, lost its connection, or ended without making this call."""

    code = "peer_failed"


class PeerAbortedError(Error):
    """A rank called abort(), was interrupted, or ended with an exception."""

    code = "peer_aborted"


class TimeoutError(Error, builtins.TimeoutError):
    """A call's deadline has passed."""

    code = "timeout"


class DeviceError(Error):
    """CUDA failed, or the path between devices did."""

    code = "device"


class BootstrapError(Error):
    """The ranks could not meet."""

    code = "bootstrap"


_CLASSES = {cls.code: cls for cls in Error.__subclasses__()}
for _class in (Error, *_CLASSES.values()):
    _class.__module__ = "dictcomm"


def make(code: str, message: str, ranks: list[int]) -> Error:
    return _CLASSES[code](message, ranks)


def warn(text: str, category: type[Warning]) -> None:
    """Points to the line that has called this package."""
    frame, level = inspect.currentframe(), 1
    while frame and os.path.dirname(frame.f_code.co_filename) == os.path.dirname(__file__):
        frame, level = frame.f_back, level + 1
    warnings.warn(text, category, stacklevel=level)


def describe(exception: BaseException) -> str:
    """Such as "ValueError: bad batch"."""
    try:
        text = str(exception)
    except Exception:
        text = ""
    return type(exception).__name__ + (f": {text}" if text else "")
