"""What the tests share. It leaves torch for them to import."""

import contextlib
import dataclasses
import enum
import struct
import sys
from collections.abc import Iterator
from pathlib import PurePath

import numpy as np
import pytest

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]


def fingerprint(value):
    """Equal only for values of the same types, order, shapes and bits."""
    cls = type(value)
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        plain = value.detach().resolve_conj().resolve_neg().cpu()
        data = torch.empty(plain.shape, dtype=plain.dtype).copy_(plain).reshape(-1).view(torch.uint8).tolist()
        return cls, value.dtype, tuple(value.shape), value.requires_grad, value.device, bytes(data)
    if isinstance(value, np.ndarray | np.generic):
        data = fingerprint(list(value.flat)) if value.dtype.hasobject else value.tobytes()
        return cls, value.dtype, value.shape, data
    if isinstance(value, dict):
        entries = tuple((fingerprint(key), fingerprint(item)) for key, item in value.items())
        return cls, getattr(value, "default_factory", None), entries
    if isinstance(value, list | tuple):
        return cls, tuple(map(fingerprint, value))
    if isinstance(value, set | frozenset):
        return cls, frozenset(map(fingerprint, value))
    if dataclasses.is_dataclass(cls):
        return cls, fingerprint(
            {**{field.name: getattr(value, field.name) for field in dataclasses.fields(value)}, **vars(value)}
        )
    return cls, struct.pack("d", value) if cls is float else value


def graph(value, seen=None):
    """As fingerprint, for whatever pickle can take, and equal only if the same objects are shared."""
    seen = {} if seen is None else seen
    torch = sys.modules["torch"]
    atoms = (type(None), bool, int, float, complex, str, bytes, type(...), type(NotImplemented), torch.dtype)
    if type(value) in atoms or isinstance(value, np.generic | np.dtype | enum.Enum) or callable(value):
        return fingerprint(value)
    if isinstance(value, torch.layout | torch.memory_format) or (type(value) is tuple and not value):
        return value
    if id(value) in seen:
        return "again", seen[id(value)][0]
    seen[id(value)] = len(seen), value
    if isinstance(value, torch.Tensor):
        elements = value.stride() if value.is_meta else fingerprint(value.to_dense())
        return type(value), value.layout, value.dtype, value.shape, value.requires_grad, elements
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return fingerprint(value)
    if isinstance(value, set | frozenset):  # whose order is chance
        return type(value), sorted(repr(graph(item)) for item in value)
    if type(value) in (list, tuple, dict):
        parts = [part for entry in value.items() for part in entry] if type(value) is dict else value
    elif isinstance(value, PurePath):  # whose pickle has the spelling that it was made from, from Python 3.13 on
        parts = [str(value)]
    else:
        parts = [list(part) if isinstance(part, Iterator) else part for part in value.__reduce_ex__(4)]
        if isinstance(value, BaseException):  # whose __dict__ is there only once somebody has looked at it
            parts[2:] = [vars(value)]
    return type(value), [graph(part, seen) for part in parts]


def assert_identical(actual, expected):
    assert fingerprint(actual) == fingerprint(expected), f"{actual!r} is not {expected!r}"


@contextlib.contextmanager
def all_fail(comm, error_class, ranks, *words):
    """Every rank raises the same recoverable error, and the next call works."""
    with pytest.raises(error_class) as caught:
        yield
    message = str(caught.value)
    assert [word for word in words if word not in message] == [], message
    assert caught.value.recoverable
    assert caught.value.ranks == ranks
    assert comm.all_gather(message) == [message] * comm.size
