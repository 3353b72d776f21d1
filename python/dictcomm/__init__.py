"""All-gather and all-reduce of dictionaries between the ranks of a trainer. See dictcomm.torch for drop-ins."""

from . import _values as _values  # for the native module, as nothing that arrives may cause an import
from ._connect import connect
from ._errors import (
    BootstrapError,
    CallMismatchError,
    CorruptDataError,
    DeviceError,
    Error,
    InvalidArgumentError,
    LimitExceededError,
    MissingKeyError,
    NonFiniteError,
    PeerAbortedError,
    PeerFailedError,
    SchemaMismatchError,
)
from ._errors import OverflowError as OverflowError
from ._errors import TimeoutError as TimeoutError
from ._merge import merge
from ._native import Communicator, Contributions, Future, Schema, concat, decode, encode, release_memory
from ._native import version as _version
from ._registry import register
from ._types import Reduced, Rule, Stats

__version__ = _version
for _class in (Communicator, Contributions, Future, Reduced, Rule, Schema, Stats):
    _class.__module__ = __name__

# Without the two errors whose names would hide built-in ones.
__all__ = [
    "BootstrapError",
    "CallMismatchError",
    "Communicator",
    "Contributions",
    "CorruptDataError",
    "DeviceError",
    "Error",
    "Future",
    "InvalidArgumentError",
    "LimitExceededError",
    "MissingKeyError",
    "NonFiniteError",
    "PeerAbortedError",
    "PeerFailedError",
    "Reduced",
    "Rule",
    "Schema",
    "SchemaMismatchError",
    "Stats",
    "concat",
    "connect",
    "decode",
    "encode",
    "merge",
    "register",
    "release_memory",
]
