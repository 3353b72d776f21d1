"""dictcomm.torch on each kind of process group, on 2 ranks under `dictcomm run`."""

import gc
import time
import warnings
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

import dictcomm
import dictcomm.torch as drop_in

MINUTE = timedelta(minutes=1)


@pytest.fixture
def store(comm, tmp_path, monkeypatch):
    monkeypatch.delenv("DICTCOMM_TIMEOUT", raising=False)
    yield dist.FileStore(comm.broadcast(str(tmp_path / "store")), -1)
    comm.barrier()
    if dist.is_initialized():
        dist.destroy_process_group()


def check_every_drop_in(rank, group=None):
    everyone, gathered, shared = [None] * 2, [None] * 2 if rank == 1 else None, [rank]
    drop_in.all_gather_object(everyone, rank, group=group)
    drop_in.gather_object(rank, gathered, dst=1, group=group)
    drop_in.broadcast_object_list(shared, src=1, group=group)
    assert (everyone, gathered, shared) == ([0, 1], [0, 1] if rank == 1 else None, [1])
    assert drop_in.all_gather(rank, group) == [0, 1]
    assert drop_in.reduce_dict({"rank": rank}, group=group) == {"rank": 0.5}


@pytest.mark.parametrize(
    ("variables", "is_one_of_several"),
    [
        ({"DICTCOMM_SIZE": "2"}, True),
        ({"WORLD_SIZE": "8", "OMPI_COMM_WORLD_SIZE": "1"}, True),
        ({"OMPI_COMM_WORLD_SIZE": "2"}, True),
        ({"PMI_SIZE": "2"}, True),
        ({"PMI_ID": "0", "MPI_LOCALNRANKS": "2"}, True),
        ({"SLURM_STEP_NUM_TASKS": "2"}, True),
        ({"PMIX_RANK": "1"}, True),
        ({"RANK": "0", "WORLD_SIZE": "1"}, False),
        ({"SLURM_NTASKS": "4", "SLURM_PROCID": "0"}, False),  # a batch script, which runs once
        ({}, False),
    ],
)
def test_one_of_several_ranks_is_warned_once_that_it_has_no_group(monkeypatch, variables, is_one_of_several):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        drop_in.communicator().close()
    for name in ("DICTCOMM_RANK", "DICTCOMM_SIZE", "RANK", "WORLD_SIZE"):
        monkeypatch.delenv(name)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert drop_in.all_gather(1) == drop_in.all_gather(1) == [1]
    found = [(each.filename, "init_process_group" in str(each.message)) for each in caught]
    assert found == [(__file__, True)] * is_one_of_several


@pytest.mark.parametrize("backend", [None, "cuda:gloo,cpu:gloo"])
def test_a_backend_that_is_undefined_or_composite(comm, store, backend):
    dist.init_process_group(backend, store=store, rank=comm.rank, world_size=2, timeout=MINUTE)
    check_every_drop_in(comm.rank)


class OnlyOnGpus(torch.overrides.TorchFunctionMode):
    """Plays a GPU for a group with no backend for the CPU, as init_process_group() makes one on a GPU host."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.moved = []
        gloo = dist.group.WORLD._get_backend(torch.device("cuda"))

        def allgather(group, outputs, inputs, *options):
            if not any(inputs[0] is tensor for tensor in self.moved):
                raise RuntimeError("No backend type associated with device type cpu")
            return gloo.allgather(outputs, inputs, *options)

        monkeypatch.setattr(dist.ProcessGroup, "allgather", allgather)
        monkeypatch.setattr(dist, "get_backend", lambda group=None: "undefined")

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        if function is torch.Tensor.cuda or (function is torch.Tensor.to and arguments[1] == torch.device("cuda")):
            self.moved.append(arguments[0].clone())
            return self.moved[-1]
        return function(*arguments, **(keywords or {}))


def test_a_group_with_no_backend_for_the_cpu(comm, store, monkeypatch):
    dist.init_process_group("cuda:gloo", store=store, rank=comm.rank, world_size=2, timeout=MINUTE)
    with OnlyOnGpus(monkeypatch) as gpu:
        check_every_drop_in(comm.rank)
    assert gpu.moved


@pytest.mark.parametrize("size", [1, 2])
def test_the_fake_backend_answers_at_once(store, size):
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=size)
    if size == 1:
        assert drop_in.all_gather(7) == [7]
        return
    with pytest.raises(dictcomm.InvalidArgumentError, match="'fake'"):
        drop_in.all_gather(7)


def bare_backend(store, rank):
    return dist.ProcessGroupGloo(store, rank, 2, MINUTE)


def assembled_group(store, rank):
    group = dist.ProcessGroup(store, rank, 2)
    group._set_default_backend(dist.ProcessGroup.BackendType.GLOO)
    group._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, bare_backend(store, rank))
    return group


class GroupInPython(dist.ProcessGroup):
    """Its work never says that it has completed."""

    class Work(dist.Work):
        def __init__(self, real):
            super().__init__()
            self.real = real

        def wait(self, timeout=None):
            return self.real.wait()

    def __init__(self, store, rank):
        super().__init__(rank, 2)
        self.gloo = bare_backend(store, rank)

    def getBackendName(self):
        return "python"

    def allgather(self, outputs, inputs, options):
        return self.Work(self.gloo.allgather(outputs, inputs, options))


@pytest.mark.parametrize("has_default", [False, True])
@pytest.mark.parametrize("build", [bare_backend, assembled_group, GroupInPython])
def test_a_group_that_was_built_apart_from_the_default_one(comm, store, build, has_default):
    if has_default:
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    group = build(store, comm.rank)
    check_every_drop_in(comm.rank, group)
    alive = weakref.ref(group)
    del group
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize("group", ["gloo", 0, [0, 1]])
def test_what_is_no_group_is_refused(group):
    with pytest.raises(dictcomm.InvalidArgumentError, match="group must be a process group"):
        drop_in.all_gather(1, group)


def absent_rank_1(comm, error_class, call):
    """Rank 0 makes the call alone, under a timeout of one second."""
    if comm.rank == 0:
        start = time.monotonic()
        with pytest.raises(error_class):
            call()
        assert 1 <= time.monotonic() - start < 10
    comm.barrier(timeout=20)


def set_timeout(seconds):
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=seconds))


@pytest.mark.parametrize(
    ("is_connected", "is_set_late", "call"),
    [
        (False, False, lambda: drop_in.all_gather(1)),
        (True, False, lambda: drop_in.communicator().barrier()),
        (True, True, lambda: drop_in.all_gather(1)),
        (True, True, lambda: drop_in.all_gather_object([None] * 2, 1)),
        (True, True, lambda: drop_in.gather_object(1, dst=1)),
        (True, True, lambda: drop_in.broadcast_object_list([1])),
        (True, True, lambda: drop_in.reduce_dict({})),
    ],
)
def test_a_call_has_the_groups_timeout(comm, store, is_connected, is_set_late, call):
    dist.init_process_group("gloo", store=store, rank=comm.rank, world_size=2, timeout=MINUTE)
    comm.barrier()
    if not is_set_late:
        set_timeout(1)
    if is_connected:
        drop_in.communicator()
    set_timeout(1)
    absent_rank_1(comm, dictcomm.TimeoutError if is_connected else dictcomm.BootstrapError, call)


def test_the_variable_overrides_the_groups_timeout(comm, store, monkeypatch):
    monkeypatch.setenv("DICTCOMM_TIMEOUT", "1s")
    monkeypatch.setenv("DICTCOMM_CONNECT_TIMEOUT", "1m")
    dist.init_process_group("gloo", store=store, rank=comm.rank, world_size=2, timeout=MINUTE)
    drop_in.communicator()
    absent_rank_1(comm, dictcomm.TimeoutError, lambda: drop_in.all_gather(1))
