"""A communicator for each of torch's process groups, whatever its backend, with the group's timeout."""

import functools
import os
import time
import warnings
import weakref
from datetime import timedelta
from typing import Any, NamedTuple, TypeAlias

import torch
import torch.distributed as dist

from ._connect import connect
from ._errors import BootstrapError, InvalidArgumentError
from ._native import Communicator

Group: TypeAlias = "dist.ProcessGroup | None"

_MARK = 0xD1C7 << 40
# These report the end of their work. Others, such as those written in Python, may have nothing but wait().
_POLLED_BACKENDS = ("gloo", "mpi", "nccl", "ucc", "xccl")
# For each variable of a launcher, the least value that means several ranks. Some launchers tell only the rank.
_SIGNS_OF_SEVERAL_RANKS = {
    **dict.fromkeys(
        ("DICTCOMM_SIZE", "WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MPI_LOCALNRANKS", "SLURM_STEP_NUM_TASKS"),
        2,
    ),
    **dict.fromkeys(("RANK", "PMI_ID", "PMIX_RANK"), 1),
}


class Link(NamedTuple):
    comm: Communicator
    options: Any = None
    """Those of the group's backend, if its timeout holds."""
    timeout: timedelta | None = None
    """The one that `comm` was given."""

    def now(self) -> tuple[Communicator, timedelta | None]:
        """With the group's timeout if that has changed, as trainers shorten it once their first step is over."""
        timeout = _timeout_of(self.options)
        return self.comm, None if timeout == self.timeout else timeout


_links: "weakref.WeakKeyDictionary[dist.ProcessGroup, Link]" = weakref.WeakKeyDictionary()


def _timeout_of(options: Any) -> timedelta | None:
    return getattr(options, "_timeout", None) or None


def _carrier(group: Any) -> tuple[torch.device, Any]:
    """The device on which the group can gather, which is the CPU if it has the choice, and its backend for that."""
    devices = getattr(group, "_device_types", None)
    if not devices:  # the group is a backend itself
        return torch.device("cuda" if group.name() == "nccl" else "cpu"), group
    device = next((device for device in devices if device.type == "cpu"), devices[0])
    return device, group._get_backend(device)


def _gather_tensors(mine: torch.Tensor, group: Any, timeout: timedelta) -> list[torch.Tensor]:
    device, backend = _carrier(group)
    mine = mine.to(device)
    parts = [torch.zeros_like(mine) for _ in range(group.size())]
    deadline = time.monotonic() + timeout.total_seconds()
    work = group.allgather([parts], [mine], torch._C._distributed_c10d.AllgatherOptions())
    while backend.name() in _POLLED_BACKENDS and not work.is_completed():  # wait() would ignore Ctrl-C
        if time.monotonic() > deadline:
            raise TimeoutError(f"not all ranks have arrived after {timeout.total_seconds():g} s")
        time.sleep(0.001)
    if work is not None:
        work.wait()
    return [part.cpu() for part in parts]


def _gather_bytes(mine: bytes, group: Any, timeout: timedelta) -> list[bytes]:
    heads = _gather_tensors(torch.tensor([_MARK + len(mine)], device="cpu"), group, timeout)
    sizes = [int(head) - _MARK for head in heads]
    if strays := [rank for rank, size in enumerate(sizes) if not 0 <= size < 1 << 32]:
        raise RuntimeError(f"ranks {strays} are in another collective of this process group")
    padded = torch.frombuffer(bytearray(mine.ljust(max(1, *sizes))), dtype=torch.uint8)
    parts = _gather_tensors(padded, group, timeout)
    return [bytes(part[:size].tolist()) for part, size in zip(parts, sizes, strict=True)]


def _connect(group: Any) -> Link:
    if not all(hasattr(group, name) for name in ("allgather", "name", "rank", "size")):
        raise InvalidArgumentError(f"group must be a process group, and not a {type(group).__name__}")
    backend = _carrier(group)[1]
    if backend.name() == "fake" and group.size() > 1:
        raise InvalidArgumentError(
            f"the group's backend is 'fake', so the other ranks of its {group.size()} do not exist; "
            "skip this call, or pass a group with a real backend"
        )
    options = getattr(backend, "options", None)
    patience = _timeout_of(options) or dist.constants.default_pg_timeout
    if os.getenv("DICTCOMM_TIMEOUT", "").strip():
        options = None
    timeout = _timeout_of(options)
    gather = functools.partial(_gather_bytes, group=group, timeout=patience)
    try:
        comm = connect(rank=group.rank(), size=group.size(), all_gather_bytes=gather, timeout=timeout)
    except BootstrapError as error:
        raise BootstrapError(f"{error}; all ranks of the group must make this call", error.ranks) from None
    return Link(comm, options, timeout)


@functools.cache
def _world_of_one(_process: int) -> Link:
    for name, least in _SIGNS_OF_SEVERAL_RANKS.items():
        if (value := os.getenv(name, "").strip()).isdecimal() and int(value) >= least:
            warnings.warn(
                f"this process is one of several ranks ({name}={value}), but torch.distributed is not initialised, so "
                "dictcomm.torch acts on this rank's data alone; call init_process_group() first, or use "
                "dictcomm.connect()",
                RuntimeWarning,
                stacklevel=4,
            )
            break
    return Link(connect(rank=0, size=1, all_gather_bytes=lambda mine: [mine]))


def is_outside(group: Group) -> bool:
    """Whether this is what new_group() gives to the ranks that it leaves out."""
    return isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER


def global_ranks(group: dist.ProcessGroup) -> list[int]:
    """A group that was built apart from the default one has no ranks but its own."""
    try:
        return dist.get_process_group_ranks(group)
    except KeyError:
        return list(range(group.size()))


def link_to(group: Group) -> Link:
    """Connects if need be. A warning points to the line that has called the caller."""
    if group is None and dist.is_available():
        group = dist.group.WORLD
    if group is None:
        if _world_of_one(os.getpid()).comm.closed:
            _world_of_one.cache_clear()
        return _world_of_one(os.getpid())
    if is_outside(group):
        raise InvalidArgumentError(f"rank {dist.get_rank()} is not in this process group")
    try:
        link = _links.get(group)
    except TypeError:  # it is no group, as _connect says
        link = None
    if link is None or link.comm.closed:
        link = _links[group] = _connect(group)
    return link
