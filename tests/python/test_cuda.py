"""torch's CUDA tensors, on 2 ranks, which share a GPU if there is only one."""

import datetime
import os
import time

import pytest
import torch
import torch.distributed as dist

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
        lambda tensor: sum(comm.all_to_all([tensor] * comm.size)),
        lambda tensor: comm.scatter([tensor] * comm.size) * comm.size,
        lambda tensor: comm.broadcast_in_place({"w": tensor}) or tensor * comm.size,
        lambda tensor: (comm.send(tensor, 1) or tensor if comm.rank == 0 else comm.recv(0)) * comm.size,
        lambda tensor: dictcomm.decode(dictcomm.encode(tensor)) * comm.size,
    ]
    with torch.cuda.stream(torch.cuda.Stream()):
        for call in calls:
            tensor = torch.zeros(length, device=device)
            torch.cuda._sleep(100_000_000)
            tensor += 1
            assert bool((call(tensor) == comm.size).all())


@pytest.mark.parametrize("length", [5, 3 << 20])
def test_bfloat16_has_the_hosts_bits(comm, device, length):
    host = torch.randn(length, generator=torch.Generator().manual_seed(comm.rank)).bfloat16()
    expected = comm.all_reduce(host, op="mean")
    assert torch.equal(comm.all_reduce(host.to(device), op="mean").cpu(), expected)
    in_place = host.to(device)
    comm.all_reduce_in_place(in_place, op="mean")
    assert torch.equal(in_place.cpu(), expected)


def test_results_lie_in_torchs_memory(comm, device):
    """With PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, that and the input are memory that no peer can map."""
    result = comm.all_gather(torch.full((3 << 20,), float(comm.rank), device=device))[-1]
    assert bool((result == comm.size - 1).all())
    (segment,) = (s for s in torch.cuda.memory_snapshot() if 0 <= result.data_ptr() - s["address"] < s["total_size"])
    assert segment["is_expandable"] == ("expandable_segments:True" in os.getenv("PYTORCH_CUDA_ALLOC_CONF", ""))


def test_calls_return_while_nccl_waits_for_a_rank_that_is_in_them(comm, device, tmp_path, monkeypatch):
    # NCCL refuses two ranks on one GPU, unless it takes them for two hosts.
    if torch.cuda.device_count() < comm.size:
        monkeypatch.setenv("NCCL_HOSTID", f"rank{comm.rank}")
    store = comm.broadcast(f"file://{tmp_path}/store", 0)
    dist.init_process_group("nccl", store, datetime.timedelta(seconds=40), comm.size, comm.rank)
    theirs = torch.ones(1 << 20, device=device)
    ours = {"loss": torch.ones((), device=device), "grad": torch.ones(1 << 20, device=device)}
    dist.all_reduce(theirs)  # NCCL and dictcomm both load their kernels now
    comm.all_reduce(ours)
    torch.cuda.synchronize()

    work = dist.all_reduce(theirs, async_op=True) if comm.rank == 0 else None
    time.sleep(0.2)
    results = [comm.all_reduce(ours, timeout=20)["grad"], comm.all_gather(ours, timeout=20)[0]["grad"]]
    assert work is None or not work.is_completed()
    comm.barrier()
    (work or dist.all_reduce(theirs, async_op=True)).wait()
    assert [float(tensor.mean()) for tensor in (*results, theirs)] == [comm.size, 1, comm.size**2]
    dist.destroy_process_group()


def test_reduce_dict_puts_numbers_on_the_inputs_device(device):
    result = dictcomm.torch.reduce_dict({"lr": 0.5, "box": torch.tensor(2.0, device=device)})
    assert_identical(result, {"box": torch.tensor(2.0, device=device), "lr": torch.tensor(0.5, device=device).double()})
