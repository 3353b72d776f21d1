"""torch's CUDA tensors, on 2 ranks, which share a GPU if there is only one."""

import pytest
import torch

import dictcomm
import dictcomm.torch
from checks import assert_identical

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture
def device(comm):
    torch.cuda.set_device(comm.local_rank % torch.cuda.device_count())
    return torch.device("cuda", torch.cuda.current_device())


def test_tensors_arrive_on_the_receivers_device(comm, device):
    def values(rank, where):
        grid = torch.arange(6 * (rank + 1), device=where).reshape(-1, 3)
        return [grid, grid.T, grid.bfloat16().requires_grad_(), grid[:0], grid[0, 1], torch.ones(70_000, device=where)]

    mine = values(comm.rank, device)
    assert_identical(comm.all_gather(mine), [values(rank, device) for rank in range(comm.size)])
    assert_identical(comm.all_gather(mine, place="host"), [values(rank, "cpu") for rank in range(comm.size)])
    assert_identical(
        dictcomm.concat(comm.all_gather(mine[0])), torch.cat([values(r, device)[0] for r in range(comm.size)])
    )


@pytest.mark.parametrize("length", [1, 1 << 20])
def test_calls_come_after_the_work_in_the_current_stream(comm, device, length):
    calls = [
        comm.all_reduce,
        lambda tensor: comm.all_reduce_async(tensor).get(),
        lambda tensor: comm.all_reduce_in_place(tensor) and tensor,
        lambda tensor: sum(comm.all_gather(tensor)),
        lambda tensor: dictcomm.decode(dictcomm.encode(tensor)) * comm.size,
    ]
    with torch.cuda.stream(torch.cuda.Stream()):
        for call in calls:
            tensor = torch.zeros(length, device=device)
            torch.cuda._sleep(100_000_000)
            tensor += 1
            assert bool((call(tensor) == comm.size).all())


def test_reduce_dict_puts_numbers_on_the_inputs_device(device):
    result = dictcomm.torch.reduce_dict({"lr": 0.5, "box": torch.tensor(2.0, device=device)})
    assert_identical(result, {"box": torch.tensor(2.0, device=device), "lr": torch.tensor(0.5, device=device).double()})
