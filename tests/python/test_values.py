"""What can be sent, and that it comes back as it was. One process is enough for these."""

import collections
import copy
import dataclasses
import enum
import json
import pickle
import subprocess
import sys
import typing
from pathlib import Path

import numpy as np
import pytest
import torch

import dictcomm
import kinds
from checks import all_fail, assert_identical


@dictcomm.register
@dataclasses.dataclass(frozen=True)
class Box:
    name: str
    corners: object
    area: float = dataclasses.field(default=-1.0, init=False)

    def __post_init__(self):
        object.__setattr__(self, "initial", self.name[0])


@dictcomm.register
class Point(typing.NamedTuple):
    x: float
    y: float


@dictcomm.register
class Split(enum.Enum):
    TRAIN = 1


class Stranger:
    pass


def objects(*items):
    array = np.empty(len(items), dtype=object)
    for index, item in enumerate(items):
        array[index] = item
    return array


GRID = np.arange(24).reshape(2, 3, 4)
NUMBER_TYPES = ["?", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8", "c8", "c16"]
TORCH_TYPES = [torch.bool, torch.uint8, torch.int64, torch.half, torch.bfloat16, torch.cfloat, torch.float8_e4m3fn]
# version_1.hex holds these, so this list never changes.
STORED = [
    *(
        None,
        True,
        -(2**63),
        2**63,
        -(2**200),
        -0.0,
        float("inf"),
        1 + 2j,
        "",
        "é\0😀\ud800",
        b"\0\xff",
        bytearray(b"a"),
    ),
    *([], (), {}, set(), [[], ((),)], {1, "a", (2, 3)}, frozenset([b"x"]), {"1": 1, 1: "1"}, {"<value>": 1}),
    *({np.int64(7): 1, np.uint8(3): 2, 2**70: 3, "a": 4, True: 5}, collections.OrderedDict(b=1, a=(2,))),
    *(np.float32(1.5), np.str_("é"), np.bytes_(b"a"), np.datetime64("2020-02-03"), np.arange(3, dtype=">i4")),
    *(np.eye(2), np.array(["a", "bcd"]), np.array([(1, 2.5)], "i1,f8"), objects([1], None, np.ones(2))),
    np.array(["a", "bcd"], dtype="T"),
    *(collections.Counter("aab"), collections.defaultdict(list, a=[1])),
    *(torch.ones(2, dtype=torch.bfloat16), torch.ones(1, requires_grad=True), torch.Size([2, 3])),
    *(torch.nn.Parameter(torch.ones(2)), torch.nn.Parameter(torch.ones(2), requires_grad=False)),
    *(Box("cat", np.ones(4)), Point(1.0, 2.0), Split.TRAIN),
]
VALUES = [
    *STORED,
    *(np.dtype(code).type(1) for code in NUMBER_TYPES),
    *(GRID.astype(code) for code in NUMBER_TYPES),
    *(
        GRID.T,
        GRID[:, ::-1, 1::2],
        np.broadcast_to(GRID, (2, 2, 3, 4)),
        np.array(3.0),
        np.ones((0, 4)),
        np.ones((3, 0)),
    ),
    *(np.array([(1, 2.5), (2, 3.5)], "i1,f8")["f1"], np.ones(3, "f4,c8")["f1"], np.array([], "U1"), objects()),
    *(objects([1, 2], [3, 4], 5, "a").reshape(2, 2).T, np.array(None), np.ones(2, "i1,f8")[0], np.timedelta64(3, "s")),
    *(torch.arange(6).reshape(2, 3).to(dtype) for dtype in TORCH_TYPES),
    *(
        torch.arange(6).reshape(2, 3).T,
        torch.ones(1).expand(3),
        torch.tensor(2.0),
        torch.ones(0, 4),
        torch.arange(9)[4:],
    ),
    *(torch.tensor([1 + 2j]).conj(), torch.tensor([1 + 2j]).conj().imag, torch.ones(2, requires_grad=True) * 2),
    *({"é" * 200: 1, "\ud800": 2}, {f"key {index}": index for index in range(10_000)}, np.arange(1 << 20)),
]


@pytest.mark.parametrize("index", range(len(VALUES)))
def test_a_value_comes_back_as_it_was_sent(comm, index):
    value = VALUES[index]
    assert_identical(comm.all_gather(value), [value])
    assert_identical(comm.broadcast({"inside": [value]}), {"inside": [value]})
    assert_identical(dictcomm.decode(dictcomm.encode(value)), value)


def test_frames_of_format_version_1_still_open():
    frame = bytes.fromhex(Path(__file__).with_name("version_1.hex").read_text())
    assert_identical(dictcomm.decode(frame), STORED)


def test_a_state_dict_keeps_its_metadata(comm):
    state = torch.nn.BatchNorm1d(2).state_dict()
    received = comm.broadcast(state)
    assert_identical(received, state)
    assert received._metadata == state._metadata


@pytest.mark.parametrize("make", [np.zeros, torch.zeros])
@pytest.mark.parametrize("length", [3, 1 << 20])
def test_results_are_writable_and_share_nothing(comm, make, length):
    mine = make(length)
    results = [comm.all_gather(mine)[0], comm.all_reduce(mine), dictcomm.concat([mine]), comm.all_gather(mine)[0]]
    for result in results:
        result += 1
    assert [float(array.sum()) for array in (mine, *results)] == [0] + [length] * 4


def test_calls_keep_no_reference_to_their_inputs(comm):
    inputs = [np.ones(3), torch.ones(3), np.float32(1)]
    before = [sys.getrefcount(value) for value in inputs]
    comm.all_gather(inputs)
    comm.all_reduce_async(inputs).get()
    with pytest.raises(dictcomm.InvalidArgumentError):
        comm.all_gather([*inputs, Stranger()])
    assert [sys.getrefcount(value) for value in inputs] == before


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (Stranger(), ["test_values.Stranger", "dictcomm.register"]),
        (len, ["builtin_function_or_method", "allow_pickle"]),
        (collections.defaultdict(Stranger), ["collections.defaultdict with the factory Stranger"]),
        (np.ma.array([1], mask=[True]), ["MaskedArray"]),
        (np.zeros(1, "O,i4"), ["numpy.ndarray of dtype"]),
        (objects(Stranger()), ["Stranger"]),
        ({(1, Stranger()): 3}, ["has a key", "Stranger"]),
        (collections.namedtuple("Local", "x")(1), ["Local", "no module holds", "dictcomm.register"]),
    ],
)
def test_anything_else_is_an_error_that_names_its_path(comm, value, words):
    with all_fail(comm, dictcomm.InvalidArgumentError, [0], "value['a'][1]", "test_values.py:", *words):
        comm.all_gather({"a": [0, value]})


@pytest.mark.parametrize(
    "value", ["text", {1, 2}, 2**64, np.array(["a"]), objects(1), {1.5: 1}, {2**64: 1}, 1j, Split.TRAIN]
)
def test_what_has_no_sum_is_not_reduced(comm, value):
    with all_fail(comm, dictcomm.InvalidArgumentError, [0], "odd"):
        comm.all_reduce({"odd": value})


def test_a_cycle_cannot_be_reduced(comm):
    cycle = []
    cycle += [cycle, cycle]
    with all_fail(comm, dictcomm.InvalidArgumentError, [0], "contains itself"):
        comm.all_reduce(cycle)


def test_pickle_needs_both_sides():
    frame = dictcomm.encode({"odd": len}, allow_pickle=True)
    assert dictcomm.decode(frame, allow_pickle=True) == {"odd": len}
    with pytest.raises(dictcomm.InvalidArgumentError, match=r"\['odd'\] is a pickle"):
        dictcomm.decode(frame)


def test_nothing_received_causes_an_import():
    program = """
import sys, dictcomm
modules = set(sys.modules)
for frame in sys.argv[1:]:
    try:
        dictcomm.decode(bytes.fromhex(frame))
    except dictcomm.InvalidArgumentError as error:
        print(error)
assert set(sys.modules) == modules and not {"torch", "test_values", "kinds"} & modules
"""
    cases = [
        *((value, "import torch") for value in (torch.ones(1), torch.Size([1]), torch.half)),
        *((value, "import kinds") for value in (kinds.Sample(1), kinds.Sample, kinds.Phase.TRAIN, kinds.ShardError())),
        (Split.TRAIN, "dictcomm.register"),
        (Stranger(), "allow_pickle"),
    ]
    frames = [dictcomm.encode(value, allow_pickle=True).hex() for value, _ in cases]
    lines = subprocess.check_output([sys.executable, "-c", program, *frames], text=True, timeout=60).splitlines()
    for line, (_, words) in zip(lines, cases, strict=True):
        assert words in line


def test_a_damaged_frame_is_corrupt_data():
    frame = bytearray(dictcomm.encode({"a": 1}))
    frame[-1] ^= 1
    with pytest.raises(dictcomm.CorruptDataError):
        dictcomm.decode(frame)


@pytest.mark.parametrize("arguments", [(Stranger,), (Stranger, vars), (dict, dict, dict), (Stranger(), vars, vars)])
def test_register_refuses_what_cannot_work(arguments):
    with pytest.raises(dictcomm.InvalidArgumentError, match="register"):
        dictcomm.register(*arguments)


def test_concat_joins_every_kind_of_column():
    def part(ids):
        return {
            "id": np.array(ids),
            "box": torch.tensor([[each, 0.5] for each in ids]),
            "file": np.array(["x" * each for each in ids]),
            "mask": objects(*[[each] for each in ids]),
            "point": [Point(each, 0) for each in ids],
        }

    assert_identical(dictcomm.concat([part([1, 4]), None, {}, part([2, 1])]), part([1, 4, 2, 1]))
    assert_identical(dictcomm.concat([part([1, 4]), part([2, 1])], unique_by="id"), part([1, 2, 4]))
    assert_identical(dictcomm.concat([part([1, 4]), part([2, 1])], interleave=True, limit=3), part([1, 2, 4]))
    assert_identical(dictcomm.concat([np.float32(1), np.float32(2)]), np.array([1, 2], "f4"))
    assert dictcomm.concat([np.array(["b"]), [None, 1.5]]) == ["b", None, 1.5]


def test_concat_and_merge_leave_items_as_they_are():
    items = [*VALUES, {(1, 2): Stranger()}]
    assert_identical(dictcomm.concat([items[:9], items[9:]]), items)
    assert_identical(dictcomm.merge([{np.int64(1): items}, None, {1: 3, 2: 4}]), {np.int64(1): items, 2: 4})
    with pytest.raises(dictcomm.InvalidArgumentError, match="must be a dict"):
        dictcomm.merge([[1], [2]])


def test_a_reduction_is_a_dict_wherever_it_goes(comm):
    result = comm.all_reduce({"a": 1.5})
    assert json.dumps(result) == '{"a": 1.5}'
    for other in (
        pickle.loads(pickle.dumps(result)),
        copy.deepcopy(result),
        comm.broadcast(result),
        type(result)(result),
    ):
        assert_identical(other, {"a": 1.5})


def test_errors_survive_pickling():
    error = pickle.loads(pickle.dumps(dictcomm.TimeoutError("late", [2])))
    assert (type(error), str(error), error.ranks, error.code) == (dictcomm.TimeoutError, "late", [2], "timeout")


def test_there_is_a_class_for_each_error_code():
    header = (Path(__file__).parents[2] / "include/dictcomm/error.hpp").read_text()
    codes = header.split("enum class Errc {")[1].split("}")[0].replace(",", " ").split()
    classes = dictcomm.Error.__subclasses__()
    assert [cls.code for cls in classes] == codes
    assert all(getattr(dictcomm, cls.__name__) is cls for cls in classes)


def test_backward_notices_a_tensor_that_was_reduced_in_place(comm):
    weight, scale = torch.ones(2, requires_grad=True), torch.ones(2)
    loss = (weight * scale).sum()
    comm.all_reduce({"scale": scale, "loss": loss})
    comm.broadcast_in_place({"scale": scale})  # the root's is only read
    loss.backward(retain_graph=True)
    comm.all_reduce_in_place({"scale": scale})
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()
