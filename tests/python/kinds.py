"""A value of each kind that travels as data, and the classes for them. None is registered."""

import argparse
import array
import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import pathlib
import types
import typing
import uuid
import zoneinfo

import numpy as np
import torch

T = typing.TypeVar("T")


@dataclasses.dataclass
class Sample:
    name: object
    parts: object = None


@dataclasses.dataclass(frozen=True)
class Index:
    name: object
    offset: object = None


@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    first: object
    second: object = None


@dataclasses.dataclass
class Labelled(Sample):
    label: int = dataclasses.field(default=0, kw_only=True)

    @dataclasses.dataclass
    class Inner:
        depth: int


@dataclasses.dataclass
class Holder(typing.Generic[T]):
    held: T


class Pair(typing.NamedTuple):
    left: object
    right: object


Span = collections.namedtuple("Span", "start stop")


class Phase(enum.Enum):
    TRAIN = "train"
    TEST = (1, 2)


class Level(enum.IntEnum):
    LOW = 1


class Mode(enum.Flag):
    READ = 1
    WRITE = 2
    RUN = 4


class Bits(enum.IntFlag):
    LOW = 1


class ShardError(RuntimeError):
    pass


class Settings(dict):
    pass


class Batch(list):
    pass


class Shape(tuple):
    __slots__ = ()


class Tags(set):
    pass


class Name(str):
    __slots__ = ()


class History(collections.OrderedDict):
    pass


def having(value, **attributes):
    vars(value).update(attributes)
    return value


EAST = datetime.timezone(datetime.timedelta(hours=5, minutes=30), "east")
HASHABLE = [
    *(range(2, 9, 3), range(10**30), Ellipsis, NotImplemented, frozenset([(1, "a")]), 2**80, 1j, b"key", None, 1.5),
    *(datetime.date(2020, 2, 29), datetime.time(1, 2, 3, 4, EAST), datetime.timedelta(-1, 2, 3), datetime.timezone.utc),
    *(datetime.datetime(2021, 10, 31, 2, 30, fold=1, tzinfo=zoneinfo.ZoneInfo("Europe/Berlin")), datetime.datetime.max),
    *(decimal.Decimal("-1.50"), decimal.Decimal("Infinity"), fractions.Fraction(-1, 3), uuid.UUID(int=7)),
    *(pathlib.Path("a/b"), pathlib.PurePosixPath("/"), pathlib.PureWindowsPath("C:/data"), (7, "cat")),
    *(np.dtype("f4"), np.dtype(">i2"), np.dtype("U3"), np.dtype("M8[ms]"), np.dtype("i1,f8", align=True), np.float16),
    *(torch.float16, torch.strided, torch.channels_last, torch.device("cuda:1"), torch.Size([2, 3])),
    *(torch.torch_version.TorchVersion("2.4.0"), Index("w", torch.Size([0])), Slotted(Slotted(1)), Pair(1, Span(2, 3))),
    *(Phase.TEST, Level.LOW, Mode.READ | Mode.RUN, Mode(0), Bits(9), Shape((1, 2)), Name("a"), Sample, int),
]
# version_2.hex holds this list, so it never changes. Pickle can carry all of it, and is the reference.
KINDS = [
    *HASHABLE,
    dict.fromkeys(HASHABLE, 0.5),
    *(collections.deque([1, [2]], 5), slice(None, 3, -1), array.array("d", [1.5]), collections.UserDict(a=1)),
    *(argparse.Namespace(lr=0.1), types.SimpleNamespace(a=[1]), collections.ChainMap({"a": 1}, {"b": 2})),
    *(collections.defaultdict(collections.Counter, a=collections.Counter("ab")), collections.defaultdict(Batch)),
    *(having(Sample("cat", np.ones(2)), extra=1), Labelled("a", label=3), Labelled.Inner(1), Holder([1])),
    *(ValueError("bad shard"), KeyError(("a", 1)), OSError(2, "gone", "a.pt"), having(ShardError("a", 3), rank=1)),
    *(UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"), StopIteration(4), KeyboardInterrupt()),
    *(having(Settings(a=1), frozen=True), Batch([1, 2]), Tags([1]), History(b=1, a=2)),
    *([1, 2, 3, -128], [1, 2, 3, 128], (1, 2, 3, 2**31), [1, 2, 3, 2**63], [0.5, 1.5, -0.0, 2.5], [1, 2.5, True, 4]),
    *([{"id": 1, "box": [1.0] * 4}, {"id": 2, "box": []}, {"box": None, "id": 3}], {"<value>": 1}),
    *(torch.empty(2, 3, device="meta").T, torch.nn.Parameter(torch.empty(2, dtype=torch.half, device="meta"))),
    *(torch.eye(2).to_sparse(), torch.sparse_coo_tensor([[1, 1]], [[1.0], [2.0]], (3, 1), check_invariants=True)),
    *(torch.eye(2).to_sparse_csr(), torch.eye(2).to_sparse_csc(), torch.eye(4).to_sparse_bsr(2)),
]
