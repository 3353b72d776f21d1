"""Stored frames of each format version. With version_1.hex, which test_values.py opens, they have every tag."""

import collections
import dataclasses
import datetime
import enum
import fractions
import re
from pathlib import Path

import numpy as np
import torch

import dictcomm
from checks import assert_identical, graph
from kinds import KINDS

HERE = Path(__file__).parent


@dictcomm.register
@dataclasses.dataclass
class Shard:
    files: list
    parent: object = None


class Access(enum.Flag):
    READ = 1
    WRITE = 2


@dataclasses.dataclass
class Unregistered:
    weights: object


dictcomm.register(Access, name="stable.Access")
dictcomm.register(datetime.date, datetime.date.isoformat, datetime.date.fromisoformat)

TORCH_TYPES = (
    "bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 bfloat16 float32 float64 complex64 complex128 "
    "float8_e4m3fn float8_e5m2"
)
STATE = collections.OrderedDict(weight=torch.arange(6.0).reshape(2, 3).T)
STATE._metadata = {"": {"version": 1}}
# version_1_objects.hex is encode(OBJECTS, allow_pickle=True), so this dict never changes.
OBJECTS = {
    "registered": [Shard(["a"], Shard([np.ones(2)])), Access.READ | Access.WRITE, datetime.date(2020, 2, 3)],
    "pickled": [fractions.Fraction(1, 3), range(2, 9), {(1, "a"): 2}, Unregistered(np.arange(3)), Shard([slice(1)])],
    "tensors": {name: torch.arange(3).to(getattr(torch, name)) for name in TORCH_TYPES.split()},
    "shapes": [torch.tensor(2.5), torch.ones(0, 4), np.array(2.5), np.ones((3, 0))],
    "scalars": [np.dtype(code).type(1) for code in "?BbHhIiLlefdFD"],
    "factories": [collections.defaultdict(factory, a=1) for factory in (None, int, float, list, set, dict)],
    7: STATE,
}


def frame(name):
    return bytes.fromhex((HERE / name).read_text())


def test_stored_objects_open_whole():
    opened = dictcomm.decode(frame("version_1_objects.hex"), allow_pickle=True)
    assert_identical(opened, OBJECTS)
    assert opened[7]._metadata == STATE._metadata


def shared_and_pickled():
    loop = ([], torch.ones(2))
    loop[0].append(loop)
    return [loop, loop[1], len]


def test_a_frame_of_format_version_2_opens_whole():
    """It is encode([KINDS, shared_and_pickled()], allow_pickle=True)."""
    stored = frame("version_2.hex")
    assert stored[4] == 2
    assert graph(dictcomm.decode(stored, allow_pickle=True)) == graph([KINDS, shared_and_pickled()])


def test_every_tag_of_the_format_is_in_a_stored_frame():
    table = (HERE.parents[1] / "docs/format.md").read_text().split("| Tag | On |")[1].split("\n\n")[0]
    tags = [tag for cell in re.findall(r"^\| (.*?) \|", table, re.MULTILINE) for tag in re.findall("`(.*?)`", cell)]
    assert {"torch", "pickle"} < set(tags)
    stored = frame("version_1.hex") + frame("version_1_objects.hex") + frame("version_2.hex")
    whole = {"class:": "class:stable.Access", "object:": "object:kinds:Batch"}

    def is_stored(tag):
        text = bytes([len(tag)]) + tag.encode()
        return b"\x09" + text in stored or b"\x01" + text in stored  # on a value, or in a stream's names

    assert [tag for tag in tags if not is_stored(whole.get(tag, tag))] == []
