"""A communicator for each of torch's process groups, whatever its backend, with the group's timeout."""

import functools
import os
import time
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple, TypeAlias

import torch
import torch.distributed as dist

from ._connect import connect
from ._errors import BootstrapError, InvalidArgumentError, warn
from ._native import Communicator

Group: TypeAlias = "dist.ProcessGroup | None"

_MARK = 0xD1C7 << 40
_TAG = 0xD1C7  # of the messages through which two ranks meet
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
_pair_links: "weakref.WeakKeyDictionary[dist.ProcessGroup, dict[int, Link]]" = weakref.WeakKeyDictionary()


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


def _swap_tensors(mine: torch.Tensor, group: Any, timeout: timedelta, peer: int) -> list[torch.Tensor]:
    mine = mine.to(_carrier(group)[0])
    theirs = torch.zeros_like(mine)
    order = 1 if group.rank() < peer else -1
    for post, tensor in [(group.send, mine), (group.recv, theirs)][::order]:
        post([tensor], peer, _TAG).wait(timeout)
    return [mine.cpu(), theirs.cpu()][::order]


def _gather_bytes(mine: bytes, gather_tensors: Callable[[torch.Tensor], list[torch.Tensor]]) -> list[bytes]:
    heads = gather_tensors(torch.tensor([_MARK + len(mine)], device="cpu"))
    sizes = [int(head) - _MARK for head in heads]
    if strays := [rank for rank, size in enumerate(sizes) if not 0 <= size < 1 << 32]:
        raise RuntimeError(f"ranks {strays} are in another collective of this process group")
    padded = torch.frombuffer(bytearray(mine.ljust(max(1, *sizes))), dtype=torch.uint8)
    parts = gather_tensors(padded)
    return [bytes(part[:size].tolist()) for part, size in zip(parts, sizes, strict=True)]


def _is_group(group: Any) -> bool:
    return all(hasattr(group, name) for name in ("allgather", "name", "rank", "size"))


def is_imaginary(group: Any) -> bool:
    """Whether the group's other ranks do not exist."""
    return _is_group(group) and _carrier(group)[1].name() == "fake" and group.size() > 1


def _connect(group: Any, peer: int | None = None) -> Link:
    """To all ranks of the group, or to one."""
    if not _is_group(group):
        raise InvalidArgumentError(f"group must be a process group, and not a {type(group).__name__}")
    backend = _carrier(group)[1]
    if is_imaginary(group):
        raise InvalidArgumentError(
            f"the group's backend is 'fake', so the other ranks of its {group.size()} do not exist; "
            "skip this call, or pass a group with a real backend"
        )
    options = getattr(backend, "options", None)
    patience = _timeout_of(options) or dist.constants.default_pg_timeout
    if os.getenv("DICTCOMM_TIMEOUT", "").strip():
        options = None
    timeout = _timeout_of(options)
    rank, size, who = group.rank(), group.size(), "all ranks of the group must make this call"
    tensors = functools.partial(_gather_tensors, group=group, timeout=patience)
    if peer is not None:
        rank, size = int(rank > peer), 2
        who = (
            f"rank {peer} of the group must make the matching call (ranks 0 and 1 are the lower and higher of the two)"
        )
        tensors = functools.partial(_swap_tensors, group=group, timeout=patience, peer=peer)
    try:
        comm = connect(
            rank=rank, size=size, all_gather_bytes=lambda mine: _gather_bytes(mine, tensors), timeout=timeout
        )
    except BootstrapError as error:
        raise BootstrapError(f"{error}; {who}", error.ranks) from None
    return Link(comm, options, timeout)


@functools.cache
def _world_of_one(_process: int) -> Link:
    for name, least in _SIGNS_OF_SEVERAL_RANKS.items():
        if (value := os.getenv(name, "").strip()).isdecimal() and int(value) >= least:
            warn(
                f"this process is one of several ranks ({name}={value}), but torch.distributed is not initialised, so "
                "dictcomm.torch acts on this rank's data alone; call init_process_group() first, or use "
                "dictcomm.connect()",
                RuntimeWarning,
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
    """Connects if need be, which takes all the group's ranks."""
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


def link_to_peer(group: Group, peer: int) -> tuple[Link, int]:
    """A link that reaches one rank of the group, and that rank's number in it. No other rank has to take part.

    The two agree on which link it is, as the group's own is made by a collective, which both have made or neither.
    """
    whole: Any = dist.group.WORLD if group is None and dist.is_available() else group
    if not _is_group(whole) or whole.size() <= 2 or (whole in _links and not _links[whole].comm.closed):
        return link_to(group), peer
    if peer == whole.rank() or peer not in range(whole.size()):
        raise InvalidArgumentError(
            f"the peer {peer} is not another rank; this is rank {whole.rank()} of {whole.size()}"
        )
    pairs = _pair_links.setdefault(whole, {})
    if peer not in pairs or pairs[peer].comm.closed:
        pairs[peer] = _connect(whole, peer)
    return pairs[peer], int(peer > whole.rank())
