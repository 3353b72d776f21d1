"""CUDA tensors on the stand-in driver, at 2 ranks. No real torch runs on that, so a few lines play its part."""

import ctypes
import sys
import types

import numpy as np
import pytest

import dictcomm
from checks import all_fail

runtime = ctypes.CDLL("libcudart.so")
capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Tensor:
    requires_grad = is_meta = False
    layout = None

    def __init__(self, capsule):
        self.capsule = capsule
        self.address = ctypes.c_void_p.from_address(capsule_pointer(capsule, b"dltensor")).value

    def is_neg(self):
        return False

    is_conj = is_neg

    def untyped_storage(self):
        return types.SimpleNamespace(data_ptr=lambda: self.address, nbytes=lambda: 4 * 50_000)


class Cuda:
    def __init__(self):
        self.blocks = {}
        self.stream = ctypes.c_void_p()
        self.is_full = False

    def init(self):
        pass

    def is_available(self):
        return True

    def current_stream(self, device):
        return types.SimpleNamespace(cuda_stream=self.stream.value)

    def caching_allocator_alloc(self, size, device, stream):
        if self.is_full:
            raise RuntimeError("CUDA out of memory")
        address = ctypes.c_void_p()
        assert runtime.cudaMalloc(ctypes.byref(address), ctypes.c_size_t(size)) == 0
        self.blocks[address.value] = (device, stream)
        return address.value

    def caching_allocator_delete(self, address):
        del self.blocks[address]


cuda = Cuda()
sys.modules["torch"] = types.SimpleNamespace(
    Tensor=Tensor,
    nn=types.SimpleNamespace(Parameter=None),
    to_dlpack=lambda tensor: tensor.capsule,
    from_dlpack=Tensor,
    uint8=None,
    int8=None,
    strided=None,
    cuda=cuda,
)


def elements(tensor):
    values = np.empty(50_000, np.float32)
    source = ctypes.c_void_p(tensor.address)
    assert runtime.cudaMemcpy(ctypes.c_void_p(values.ctypes.data), source, ctypes.c_size_t(values.nbytes), 4) == 0
    return set(values.tolist())


@pytest.fixture
def threes(comm):
    assert runtime.cudaSetDevice(comm.rank) == 0
    assert runtime.cudaStreamCreateWithFlags(ctypes.byref(cuda.stream), 1) == 0
    return comm.broadcast(np.full(50_000, 3, np.float32), 0, place="device")


def test_results_come_from_torchs_cache_and_go_back(comm, threes):
    results = [comm.all_reduce(threes), comm.all_gather(threes)[0], dictcomm.concat([threes])]
    assert [elements(result) for result in results] == [{6}, {3}, {3}]
    addresses = [result.address for result in results]
    assert [cuda.blocks[address] for address in addresses] == [(comm.rank, cuda.stream.value)] * 3
    del results
    for _ in range(3):
        comm.all_reduce(threes)
    assert not cuda.blocks.keys() & addresses


def test_a_stream_ordered_result_is_right_after_its_stream(comm, threes):
    result = comm.all_reduce(threes, stream_ordered=True)
    assert runtime.cudaStreamSynchronize(cuda.stream) == 0
    assert elements(result) == {6}
    with pytest.raises(dictcomm.Error, match="stream_ordered"):
        comm.all_reduce(threes, stream_ordered="yes")


def test_parts_and_transfers_arrive_on_the_receivers_device(comm, threes):
    results = [comm.scatter([threes, threes]), *comm.all_to_all([threes, threes])]
    comm.gather_each(threes, 1, take=lambda _, tensor: results.append(tensor))
    comm.send(types.SimpleNamespace(w=threes), 1) if comm.rank == 0 else results.append(comm.recv(0).w)
    assert [(elements(each), cuda.blocks[each.address][0]) for each in results] == [({3}, comm.rank)] * (
        3 + 3 * comm.rank
    )


def test_an_async_call_uses_dictcomms_own_pool(comm, threes):
    result = comm.all_reduce_async(threes).get()
    assert elements(result) == {6}
    assert result.address not in cuda.blocks


def test_torch_running_out_on_one_rank_is_recoverable(comm, threes):
    cuda.is_full = comm.rank == 1
    with all_fail(comm, dictcomm.LimitExceededError, [1], "CUDA out of memory"):
        comm.all_reduce(threes)
    cuda.is_full = False
    assert elements(comm.all_reduce(threes)) == {6}
