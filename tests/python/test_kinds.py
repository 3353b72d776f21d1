"""Ordinary values travel as data, and come back as pickle would give them."""

import copyreg
import dataclasses
import gc
import pickle
import re
import sys
import threading
import traceback
import zoneinfo
from argparse import Namespace
from collections import OrderedDict, defaultdict, deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import dictcomm
import kinds
from checks import all_fail, graph
from kinds import HASHABLE, KINDS


def round_trip(value):
    return dictcomm.decode(dictcomm.encode(value))


@pytest.mark.parametrize("index", range(len(KINDS)))
def test_each_kind_comes_back_as_it_was_sent(comm, index):
    value = KINDS[index]
    assert graph(comm.all_gather(value)[0]) == graph(value)
    assert graph(round_trip([value, {"again": value}])) == graph([value, {"again": value}])


ZONES = st.none() | st.timezones() | st.just(kinds.EAST)
ATOMS = st.one_of(
    *(st.none(), st.booleans(), st.integers(), st.floats(allow_nan=False), st.text(), st.binary(), st.uuids()),
    *(st.dates(), st.times(timezones=ZONES), st.datetimes(timezones=ZONES), st.timedeltas(), st.fractions()),
    *(st.decimals(allow_nan=False), st.complex_numbers(allow_nan=False), arrays.nested_dtypes(max_leaves=3)),
    st.integers(0, 7).map(kinds.Mode),
    st.integers(0, len(HASHABLE) - 1).map(HASHABLE.__getitem__),
)
KEYS = st.recursive(
    ATOMS,
    lambda inner: st.one_of(
        st.frozensets(inner, max_size=2),
        *(st.builds(cls, inner, inner) for cls in (kinds.Index, kinds.Slotted, kinds.Pair, lambda *items: items)),
    ),
    max_leaves=3,
)
TENSORS = arrays.arrays("f4", arrays.array_shapes(max_side=3)).map(torch.tensor)
LEAVES = st.one_of(
    KEYS,
    st.integers(0, len(KINDS) - 1).map(KINDS.__getitem__),
    st.sets(KEYS, max_size=3),
    st.lists(st.integers(-(2**65), 2**65) | st.integers(-200, 200)),
    st.lists(st.floats()).map(tuple),
    # Pickle changes the byte order of some arrays.
    arrays.arrays(
        arrays.scalar_dtypes().map(lambda dtype: dtype.newbyteorder("=")),
        arrays.array_shapes(min_dims=0, min_side=0, max_side=2),
    ),
    *(TENSORS, TENSORS.map(torch.Tensor.to_sparse), TENSORS.map(lambda tensor: tensor.to("meta"))),
)
SEQUENCES = (list, deque, kinds.Batch)
MAPPINGS = (dict, OrderedDict, lambda: defaultdict(list), kinds.Settings, kinds.History)
RECORDS = (Namespace, SimpleNamespace, lambda: kinds.Sample(None), lambda: kinds.ShardError("bad"))
IMMUTABLE = (lambda *items: items, kinds.Pair, kinds.Slotted, kinds.Index, slice, ValueError)


@st.composite
def webs(draw):
    """Mutable objects are made empty and filled last, with any of the objects, so they share and form cycles."""
    makers = draw(st.lists(st.sampled_from(SEQUENCES + MAPPINGS + RECORDS), min_size=1, max_size=5))
    nodes = [make() for make in makers] + draw(st.lists(LEAVES, max_size=5))

    def pick():
        return nodes[draw(st.integers(0, len(nodes) - 1))]

    for make in draw(st.lists(st.sampled_from(IMMUTABLE), max_size=3)):
        nodes.append(make(pick(), pick()))
    for make, node in zip(makers, nodes, strict=False):
        for index in range(draw(st.integers(0, 4))):
            if make in SEQUENCES:
                node.append(pick())
            elif make in MAPPINGS:
                node[draw(st.sampled_from("abc") | KEYS)] = pick()
            else:
                setattr(node, f"field{index}", pick())
    return pick(), nodes[0]


@settings(max_examples=1000, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(value=webs())
def test_values_types_and_identities_are_those_of_pickle(comm, value):
    expected = graph(pickle.loads(pickle.dumps(value, 5)))
    assert graph(comm.broadcast(value)) == expected
    assert graph(round_trip(value)) == expected


def test_a_ranks_own_copy_shares_only_what_cannot_change(comm):
    mine = [[0.5] * 9, [1, 2, 3, 1 << 40], [1, 2, 2**70, 3], (1.5,) * 4, "text", Reduces("a", len), b"after"]
    copy = comm.all_gather(mine, allow_pickle=True)[0]
    assert copy == mine
    assert [each is other for each, other in zip(copy, mine, strict=True)] == [0, 0, 0, 1, 1, 0, 1]
    assert all(map(gc.is_tracked, copy[:3]))


@dataclasses.dataclass
class Reduces:
    name: str
    function: object

    def __reduce__(self):
        return Reduces, (self.name, self.function)


def forbidden(*_):
    raise AssertionError("the class's own code has run")


@dataclasses.dataclass
class Guarded:
    size: int


class GuardedError(OSError):
    pass


class GuardedTable(dict):
    pass


class GuardedQueue(deque):
    pass


class GuardedPair(kinds.Pair):
    pass


@pytest.mark.parametrize(
    "value", [Guarded(1), GuardedError(2, "gone"), GuardedTable(a=1), GuardedQueue([1], 2), GuardedPair(1, 2)]
)
def test_none_of_a_classs_own_code_runs(value):
    expected = graph(value)
    with pytest.MonkeyPatch.context() as patch:
        for name in ("new", "init", "post_init", "reduce_ex", "getstate", "setstate", "setattr", "setitem", "iter"):
            patch.setattr(type(value), f"__{name}__", forbidden, raising=False)
        frame = dictcomm.encode(value)
        patch.setattr(type(value), "__getattribute__", forbidden, raising=False)
        result = dictcomm.decode(frame)
    assert graph(result) == expected


def test_an_exception_travels_with_the_summary_of_its_traceback():
    try:
        try:
            {}["key"]
        except KeyError as cause:
            raise kinds.ShardError("bad shard") from cause
    except kinds.ShardError as error:
        sent = error, traceback.extract_tb(error.__traceback__), traceback.TracebackException.from_exception(error)
    error, frames, summary = round_trip(sent)
    assert (type(error), error.args, error.__traceback__) == (kinds.ShardError, ("bad shard",), None)
    assert (type(frames), frames.format()) == (traceback.StackSummary, sent[1].format())
    assert list(summary.format()) == list(sent[2].format())


@pytest.mark.skipif(sys.version_info < (3, 11), reason="there are no groups")
def test_a_group_of_exceptions():
    group = ExceptionGroup("shards", [ValueError(1), OSError(2, "gone")])  # noqa: F821
    group.add_note("on rank 1")
    assert graph(round_trip(group)) == graph(group)


def test_named_tuples_that_are_written_in_c():
    value = torch.ones(2, 2).max(0)
    assert graph(round_trip(value)) == graph(value)


def test_where_pickle_is_allowed_a_class_gets_its_own_pickling(monkeypatch):
    def arrives(value, allow_pickle):
        return dictcomm.decode(dictcomm.encode(value, allow_pickle=allow_pickle), allow_pickle=allow_pickle)

    value = kinds.having(Reduces("a", 1), cache=2)
    assert [hasattr(arrives(value, allow_pickle), "cache") for allow_pickle in (False, True)] == [True, False]
    assert graph(dictcomm.decode(dictcomm.encode(KINDS, allow_pickle=True))) == graph(KINDS)
    monkeypatch.setitem(copyreg.dispatch_table, kinds.Sample, lambda _: (kinds.Sample, ("reduced",)))
    assert arrives(kinds.Sample(threading.Lock()), True) == kinds.Sample("reduced")


def test_a_registered_named_tuple_is_not_constructed_again():
    @dictcomm.register
    class Doubled(kinds.Span):
        def __new__(cls, start, stop):
            return super().__new__(cls, 2 * start, stop)

    assert round_trip(Doubled(1, 5)) == (2, 5)


@pytest.mark.parametrize("flip", [False, True])
def test_a_sparse_tensor_may_have_unsorted_indices(flip):
    make = torch.sparse_csc_tensor if flip else torch.sparse_csr_tensor
    tensor = make([0, 2, 3], [1, 0, 1], [1.0, 2.0, 3.0], check_invariants=False)
    assert graph(round_trip(tensor)) == graph(tensor)


def test_records_keep_their_layout_and_an_array_may_hold_itself():
    for array in (np.ones(2, "i4,f8")[["f1", "f0"]], np.ones(2, np.dtype("i1,f8", align=True))):
        result = round_trip(array)
        assert (result.tolist(), repr(result.dtype)) == (array.tolist(), repr(array.dtype))
    loop = np.empty((1, 2), object)
    loop[0, 1] = loop
    result = round_trip(loop)
    assert (result[0, 0], result[0, 1] is result) == (None, True)


@pytest.mark.parametrize(
    ("value", "path"),
    [
        (OrderedDict(w=len), "value['w'] is"),
        (defaultdict(list, w=[len]), "value['w'][0] is"),
        (kinds.Pair(0, deque([0, len])), "value[1][1] is"),
        (kinds.Sample(kinds.Settings(w=len)), "value['name']['w'] is"),
    ],
)
def test_a_path_leads_through_the_users_containers(value, path):
    with pytest.raises(dictcomm.InvalidArgumentError, match=re.escape(path)):
        dictcomm.encode(value)
    with pytest.raises(dictcomm.InvalidArgumentError, match=re.escape(path)):
        dictcomm.decode(dictcomm.encode(value, allow_pickle=True))


def test_a_class_with_other_fields_is_named(monkeypatch):
    frame = dictcomm.encode({"a": kinds.Sample(1)})
    monkeypatch.setattr(kinds, "Sample", dataclasses.make_dataclass("Sample", ["name", "size"]))
    with pytest.raises(dictcomm.InvalidArgumentError, match=r"\['a'\] .*\(name,parts\) on the sender but \(name,size"):
        dictcomm.decode(frame)


def test_a_name_that_is_no_class_of_data_here_is_refused(monkeypatch):
    frames = [dictcomm.encode(kinds.Batch([1])), dictcomm.encode(kinds.Batch)]
    for other in (forbidden, zoneinfo.ZoneInfo.clear_cache, pytest.MonkeyPatch):
        monkeypatch.setattr(kinds, "Batch", other)
        for frame in frames:
            with pytest.raises(dictcomm.InvalidArgumentError, match=r"not loaded here|no class of plain data"):
                dictcomm.decode(frame)


def test_dataclasses_and_named_tuples_are_reduced_by_field(comm):
    value = {"s": kinds.Sample(1, kinds.Pair(0.5, np.ones(2)))}
    assert graph(dict(comm.all_reduce(value))) == graph(value)


def nested(wrap, depth):
    value = None
    for _ in range(depth):
        value = wrap(value)
    return value


@pytest.mark.parametrize("wrap", [kinds.Sample, kinds.Slotted, lambda inner: deque([inner]), lambda inner: {1: inner}])
def test_the_limit_on_depth_holds_for_every_kind(comm, wrap):
    assert graph(comm.broadcast(nested(wrap, 30))) == graph(nested(wrap, 30))
    with all_fail(comm, dictcomm.LimitExceededError, [0], "max_depth"):
        comm.broadcast(nested(wrap, 200))
    with all_fail(comm, dictcomm.InvalidArgumentError, [0], "nested too deeply"):
        comm.broadcast(nested(wrap, 5000))


@pytest.mark.parametrize(
    ("limit", "value"),
    [
        ("max_entries", list(range(2000))),
        ("max_entries", [kinds.Sample(index) for index in range(500)]),
        ("max_bytes", deque([b"x" * 2000])),
        ("max_bytes", kinds.Sample(np.ones(200))),
    ],
)
def test_the_limits_on_size_hold_for_every_kind(limit, value):
    with dictcomm.connect(**{limit: 1000}) as comm, all_fail(comm, dictcomm.LimitExceededError, [0], limit):
        comm.all_gather(value)


def test_sharing_costs_no_more_than_the_objects_do():
    value = nested(lambda inner: [inner, inner], 100)
    frame = dictcomm.encode(value)
    assert len(frame) < 1000
    assert graph(dictcomm.decode(frame)) == graph(value)
