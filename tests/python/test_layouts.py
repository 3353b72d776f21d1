"""A reduction packs its input over the dict of an earlier one. None of that may show in a result."""

import dataclasses
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import dictcomm
from checks import assert_identical
from dictcomm._native import keys_made


def keys_made_by(comm, value):
    before = keys_made()
    assert_identical(dict(comm.all_reduce(value)), value)  # in a world of one
    return keys_made() - before


def train(step):
    return {"loss": torch.tensor(1.0 * step), "heads": {3: (step, 0.5), "box": np.full(step + 1, 2.0)}}


def validation(step):
    return {"loss": 0.25 * step, "top1": step}


def test_layouts_that_take_turns_are_built_once(comm):
    dictcomm.release_memory()
    made = [keys_made_by(comm, layout(step)) for step in range(3) for layout in (train, validation)]
    assert made == [4, 2, 0, 0, 0, 0]
    dictcomm.release_memory()
    assert keys_made_by(comm, train(0)) == 4


def test_neither_many_layouts_nor_large_ones_are_kept(comm):
    assert [keys_made_by(comm, {f"key {index}": 1}) for index in [*range(9), 8, 1, 0]] == [1] * 9 + [0, 0, 1]
    large = dict.fromkeys(range(30_000), 1.0)
    assert [keys_made_by(comm, large) for _ in range(2)] == [30_000] * 2


LEAVES = st.integers(0, 9).flatmap(lambda n: st.sampled_from([n, n / 2, np.full(n, 1.0), torch.full((2,), n / 2)]))
VALUES = st.recursive(
    LEAVES,
    lambda inner: (
        st.dictionaries(st.sampled_from(["a", "b", "1", 1]), inner, min_size=1)
        | st.lists(inner, min_size=1, max_size=3)
        | st.tuples(inner, inner)
    ),
    max_leaves=6,
)


@settings(deadline=None, derandomize=True, max_examples=60)
@given(st.lists(VALUES, min_size=2, max_size=5))
def test_nothing_is_left_of_what_was_beneath_the_same_key(comm, values):
    for value in values:
        keys_made_by(comm, {"same": value})


def test_a_call_that_is_refused_or_pending_shares_nothing_with_the_next(comm):
    keys_made_by(comm, {"a": 1.0, "b": 2.0})
    with pytest.raises(dictcomm.InvalidArgumentError):
        comm.all_reduce({"a": 3.0, "b": object()})
    futures = [comm.all_reduce_async({"a": step, "b": 4.0}) for step in range(3)]
    assert [future.get() for future in futures] == [{"a": step, "b": 4.0} for step in range(3)]


def test_a_to_state_may_reduce_the_same_layout(comm):
    @dataclasses.dataclass
    class Total:
        value: float

    dictcomm.register(Total, lambda total: comm.all_reduce({"a": 7.0, "b": total.value})["b"], Total)
    for _ in range(2):
        assert comm.all_reduce({"a": 1.0, "b": Total(2.0)}) == {"a": 1.0, "b": Total(2.0)}


@pytest.mark.parametrize("has_table", [True, False])
def test_tensors_cross_in_capsules_only_where_torch_has_no_table_of_functions(has_table):
    program = f"""
import torch, dictcomm
if not {has_table}:
    del torch.Tensor.__dlpack_c_exchange_api__
calls = []
for name in ("to_dlpack", "from_dlpack"):
    setattr(torch, name, lambda value, real=getattr(torch, name): calls.append(value) or real(value))
assert dictcomm.connect().all_reduce(torch.arange(6.0).view(2, 3).T).tolist() == [[0, 3], [1, 4], [2, 5]]
assert len(calls) == {0 if has_table else 2}
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)
