"""Tensors whose memory does not simply hold their elements, on 2 ranks. Rank 1 has the odd one."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.tensor import DTensor, Replicate, init_device_mesh
from torch.testing._internal.two_tensor import TwoTensor

import dictcomm
from checks import all_fail, assert_identical
from dictcomm import InvalidArgumentError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # torch's, of its prototypes


class Subclass(torch.Tensor):
    pass


def resized(tensor, size):
    tensor.untyped_storage().resize_(size)
    return tensor


def fake():
    with FakeTensorMode():
        return torch.ones(9)[2:]


def distributed():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        return DTensor.from_local(torch.ones(2), init_device_mesh("cpu", (1,)), [Replicate()])
    finally:
        dist.destroy_process_group()


SHORT = {
    "freed": lambda: resized(torch.ones(9), 0),
    "view of freed": lambda: resized(torch.ones(9)[3:], 0),
    "number of freed": lambda: resized(torch.ones(9)[3], 0),
    "parameter of freed": lambda: resized(torch.nn.Parameter(torch.ones(9)[3:]), 0),
    "conjugate of freed": lambda: resized(torch.ones(9, dtype=torch.cfloat)[3:].conj(), 0),
    "subclass of freed": lambda: resized(torch.ones(9)[3:].as_subclass(Subclass), 0),
    "far too short": lambda: resized(torch.ones(1 << 22), 4),
    "one byte short": lambda: resized(torch.ones(4, 6)[1:, ::2].T, 23 * 4 - 1),
}
ODD = {
    **{name: (make, "storage") for name, make in SHORT.items()},
    "distributed": (distributed, "full_tensor()"),
    "fake": (fake, "no data"),
    "uninitialised": (torch.nn.UninitializedParameter, "forward"),
    "functional": (lambda: torch._to_functional_tensor(torch.ones(9)[2:]), "outside"),
    "zero": (lambda: torch._efficientzerotensor(9), "clone()"),
    "view of zero": (lambda: torch._efficientzerotensor(9)[3:], "clone()"),
    "unaligned": (lambda: torch.frombuffer(bytearray(9), dtype=torch.float32, offset=1), "clone()"),
    "nested": (lambda: torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]), "unbind()"),
    "jagged": (lambda: torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=torch.jagged), "unbind()"),
    "quantized": (lambda: torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8), "dequantize()"),
    "four bits": (lambda: torch.ones(2, dtype=torch.uint8).view(torch.uint4), "view(torch.uint8)"),
    "wrapper": (lambda: TwoTensor(torch.ones(2), torch.ones(2)), "dictcomm.register"),
}


NOT_DENSE = {
    "meta": (lambda: torch.ones(9, device="meta")[2:], "no data"),
    "coo": (lambda: torch.eye(2).to_sparse(), "to_dense()"),
    "csr": (lambda: torch.eye(2).to_sparse_csr(), "to_dense()"),
}


def sending_calls(comm):
    return [comm.all_gather, comm.gather, lambda value: comm.broadcast(value, 1)]


def matching_calls(comm):
    return [
        comm.all_reduce,
        comm.all_reduce_in_place,
        comm.broadcast_in_place,
        lambda value: comm.broadcast_in_place(value, 1),
        lambda value: comm.all_reduce_async(value).get(),
    ]


def check_calls_refuse(comm, calls, odd, remedy):
    mine = {"w": [odd if comm.rank == 1 else torch.ones(2)]}
    for call in calls:
        with all_fail(comm, InvalidArgumentError, [1], "value['w'][0] is", remedy):
            call(mine)


@pytest.mark.parametrize("name", ODD)
def test_a_tensor_that_cannot_be_read_is_an_error_on_all(comm, name):
    make, remedy = ODD[name]
    check_calls_refuse(comm, sending_calls(comm) + matching_calls(comm), make(), remedy)


@pytest.mark.parametrize("name", NOT_DENSE)
def test_only_dense_elements_are_reduced_or_written(comm, name):
    make, remedy = NOT_DENSE[name]
    check_calls_refuse(comm, matching_calls(comm), make(), remedy)


def test_a_subclass_that_holds_its_elements_is_reduced_but_not_sent(comm):
    mine = {"w": torch.ones(2).as_subclass(Subclass)}
    assert_identical(comm.all_reduce(mine)["w"], torch.full((2,), 2.0))
    comm.all_reduce_in_place(mine)
    assert (type(mine["w"]), mine["w"].tolist()) == (Subclass, [2, 2])
    check_calls_refuse(comm, sending_calls(comm), mine["w"], "as_subclass(torch.Tensor)")


def test_tied_weights_stay_tied_and_an_array_is_sent_once(comm):
    model = torch.nn.ModuleDict({"embed": torch.nn.Embedding(9, 4), "head": torch.nn.Linear(4, 9, bias=False)})
    model.head.weight = model.embed.weight
    state = comm.broadcast(model.state_dict())
    assert state["embed.weight"].data_ptr() == state["head.weight"].data_ptr()
    before = comm.stats().bytes_received
    arrays = comm.broadcast([torch.ones(2048).numpy()] * 4096)
    assert comm.stats().bytes_received - before < 40_000
    assert (len(arrays), len(set(map(id, arrays))), arrays[0].sum()) == (4096, 1, 2048)


@pytest.mark.parametrize("transform", [torch.vmap, torch.func.grad, torch.func.functionalize])
def test_a_call_inside_a_transform_is_an_error_on_all(comm, transform):
    def function(tensor):
        mine = {"w": tensor[1:] if comm.rank == 1 else None}
        with all_fail(comm, InvalidArgumentError, [1], "value['w'] is", "outside"):
            comm.all_gather(mine)
        return tensor.sum()

    transform(function)(torch.ones(2, 4))


@pytest.mark.parametrize("name", SHORT)
def test_a_short_storage_is_neither_pickled_nor_joined_nor_stored(comm, name):
    odd = SHORT[name]()
    with all_fail(comm, InvalidArgumentError, [1], "value['w'] is", "storage"):
        comm.all_gather({"w": odd if comm.rank == 1 else None}, allow_pickle=True)
    if type(odd) is not Subclass:
        with all_fail(comm, InvalidArgumentError, [1], "value['w'] is", "storage"):
            comm.all_gather({"w": functools.partial(len, odd) if comm.rank == 1 else None}, allow_pickle=True)
    for call in (dictcomm.encode, lambda value: dictcomm.concat([value])):
        with pytest.raises(InvalidArgumentError, match=r"\['w'\] is .* storage"):
            call({"w": odd})


@pytest.mark.parametrize("option", ["weight", "timeout", "label", "op"])
def test_a_short_storage_is_not_read_as_an_option(comm, option):
    options = {option: SHORT["number of freed"]()} if comm.rank == 1 else {}
    with all_fail(comm, InvalidArgumentError, [1], option):
        comm.all_reduce(1, **options)


def test_a_storage_that_is_just_long_enough_is_read(comm):
    grid = torch.arange(24.0).reshape(4, 6)
    mine = [
        resized(grid.clone()[1:, ::2].T, 23 * 4),
        resized(torch.ones(9)[3:3], 0),
        resized(torch.ones(1).expand(5), 4),
    ]
    assert_identical(comm.all_gather(mine), [[grid[1:, ::2].T, torch.ones(0), torch.ones(5)]] * 2)


def test_pickle_still_carries_what_torch_can_pickle(comm):
    mine = [ODD["quantized"][0](), torch.ones(2).as_subclass(Subclass)]
    quantized, subclass = comm.broadcast(mine, 1, allow_pickle=True)
    assert (quantized.dequantize().tolist(), type(subclass), subclass.tolist()) == ([1, 1], Subclass, [1, 1])


def test_a_conjugate_or_negative_view_is_read_right_and_never_written(comm):
    conjugate = torch.tensor([1 + 2j]).conj()
    assert comm.all_reduce([conjugate, conjugate.imag]) == [2 - 4j, -4]
    for view in (conjugate, conjugate.imag):
        with all_fail(comm, InvalidArgumentError, [0, 1], "conjugated or negated"):
            comm.all_reduce_in_place(view)


DTYPES = sorted({each for each in vars(torch).values() if isinstance(each, torch.dtype)}, key=str)


def test_every_dtype_comes_back_as_itself_or_is_refused(comm):
    carried = []
    for dtype in DTYPES:
        mine = torch.empty(2, dtype=dtype) if "torch.q" in str(dtype) else torch.ones(16, dtype=torch.uint8).view(dtype)
        try:
            received = comm.broadcast(mine, 1)
        except InvalidArgumentError as error:
            assert str(dtype) in str(error)
            continue
        assert received.dtype == dtype
        assert received.view(torch.uint8).tolist() == [1] * 16
        carried.append(dtype)
    assert len(carried) == 17
