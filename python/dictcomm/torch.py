"""Drop-ins for torch.distributed's object collectives, and for the all_gather and reduce_dict of DETR's helpers.

They need no set-up beyond torch's own. Each process group gets a communicator at its first call, which all its ranks
must make. Where there is no group, the world is this one process.

Ranks must give equal values as `label`, such as the step, so that one which has skipped a call is an error on all.
"""

import warnings
from typing import Any, TypeAlias, TypeVar

import torch
import torch.distributed as dist

from ._groups import Group as Group
from ._groups import global_ranks, is_outside, link_to
from ._native import Communicator
from ._types import Missing, Op

__all__ = ["all_gather", "all_gather_object", "broadcast_object_list", "communicator", "gather_object", "reduce_dict"]

T = TypeVar("T")
Label: TypeAlias = str | int | None


def communicator(group: Group = None) -> Communicator:
    """The communicator that this module uses for a process group, for the calls that have no drop-in."""
    return link_to(group).comm


def _text(label: Label) -> str | None:
    return None if label is None else f"{label}"


def _skips(call: str, group: Group) -> bool:
    if skips := is_outside(group):
        warnings.warn(f"{call} does nothing on rank {dist.get_rank()}, which is not in the group", stacklevel=3)
    return skips


def _root(name: str, global_rank: int | None, group_rank: int | None, group: Group) -> tuple[int, str | None]:
    """The root's rank in the group, and what is wrong with it."""
    if group_rank is not None:
        return group_rank, None if global_rank is None else f"{name} and group_{name} are both given; pass only one"
    root = 0 if global_rank is None else global_rank
    if group is None:
        return root, None
    members = global_ranks(group)
    return (
        (members.index(root), None)
        if root in members
        else (0, f"{name} is {root}, but the group's global ranks are {members}")
    )


def _lacks_room(name: str, given: object, size: int) -> str | None:
    if isinstance(given, list) and len(given) >= size:
        return None
    return f"{name} must be a list with a place for each rank, such as [None] * {size}"


def all_gather_object(
    object_list: list[Any], obj: object, group: Group = None, *, allow_pickle: bool = False, label: Label = None
) -> None:
    """Fills `object_list` with every rank's `obj`, in rank order."""
    if _skips("all_gather_object", group):
        return
    comm, timeout = link_to(group).now()
    refusal = _lacks_room("object_list", object_list, comm.size)
    object_list[: comm.size] = comm.all_gather(
        obj, allow_pickle=allow_pickle, label=_text(label), timeout=timeout, refusal=refusal
    )


def gather_object(
    obj: object,
    object_gather_list: list[Any] | None = None,
    dst: int | None = None,
    group: Group = None,
    group_dst: int | None = None,
    *,
    allow_pickle: bool = False,
    label: Label = None,
) -> None:
    """Fills `object_gather_list` on the destination, which is global rank `dst` (0) or the group's `group_dst`."""
    if _skips("gather_object", group):
        return
    comm, timeout = link_to(group).now()
    root, refusal = _root("dst", dst, group_dst, group)
    if comm.rank == root:
        refusal = refusal or _lacks_room("object_gather_list", object_gather_list, comm.size)
    elif object_gather_list:
        refusal = refusal or "object_gather_list must be None on all ranks but the destination"
    objects = comm.gather(obj, root, allow_pickle=allow_pickle, label=_text(label), timeout=timeout, refusal=refusal)
    if objects and object_gather_list:
        object_gather_list[: comm.size] = objects


def broadcast_object_list(
    object_list: list[Any],
    src: int | None = None,
    group: Group = None,
    device: torch.device | None = None,
    group_src: int | None = None,
    *,
    allow_pickle: bool = False,
    label: Label = None,
) -> None:
    """Gives every rank the items of the source, which is global rank `src` (0) or the group's `group_src`.

    The lists must be equally long. `device`, where torch would put its pickles, has no effect.
    """
    if _skips("broadcast_object_list", group):
        return
    comm, timeout = link_to(group).now()
    root, refusal = _root("src", src, group_src, group)
    items = list(object_list) if isinstance(object_list, list) else None
    if items is None:
        refusal = f"object_list must be a list, and not a {type(object_list).__name__}"
    text = ("" if label is None else f"{label}, ") + f"a list of {len(items or [])}"
    objects = comm.broadcast(items, root, allow_pickle=allow_pickle, label=text, timeout=timeout, refusal=refusal)
    if comm.rank != root:
        object_list[:] = objects


def all_gather(data: T, group: Group = None, *, allow_pickle: bool = False, label: Label = None) -> list[T]:
    """Every rank's `data`, in rank order."""
    comm, timeout = link_to(group).now()
    return comm.all_gather(data, allow_pickle=allow_pickle, label=_text(label), timeout=timeout)


def _first_device(values: Any) -> torch.device | None:
    if isinstance(values, torch.Tensor):
        return values.device
    if isinstance(values, dict | list | tuple):
        for value in values.values() if isinstance(values, dict) else values:
            if (device := _first_device(value)) is not None:
                return device
    return None


def _sorted_keys(values: dict[Any, Any]) -> list[Any]:
    try:
        return sorted(values)
    except TypeError:  # integers come before strings
        return sorted(values, key=lambda key: (isinstance(key, str), key))


def _as_tensors(result: Any, given: Any, device: torch.device) -> Any:
    """`result` with sorted keys, and tensors on the device of their counterparts in `given`, or else on `device`."""
    if isinstance(result, dict):
        mine, tensor = given if isinstance(given, dict) else {}, torch.Tensor
        # A result lies where this rank's value does, so most need no closer look.
        return {
            key: value
            if type(value := result[key]) is type(mine.get(key)) is tensor
            else _as_tensors(value, mine.get(key), device)
            for key in _sorted_keys(result)
        }
    if isinstance(result, torch.Tensor):
        wanted = given.device if isinstance(given, torch.Tensor) else device
        return result if result.device == wanted else result.to(wanted)
    if type(result) in (list, tuple):
        return type(result)(_as_tensors(item, None, device) for item in result)
    if type(result) is float:
        return torch.tensor(result, dtype=torch.float64, device=device)
    return torch.as_tensor(result, device=device) if isinstance(result, int) or hasattr(result, "dtype") else result


def reduce_dict(
    d: dict[Any, Any],
    average: bool = True,
    *,
    avg: bool | None = None,
    missing: Missing = "zero",
    group: Group = None,
    label: Label = None,
) -> dict[Any, Any]:
    """The mean, or else the sum, of each key over the ranks: sorted keys, and detached tensors on the input's device.

    A key that a rank lacks counts as zero there, so the values still add up to the mean total loss. For a metric, pass
    missing="skip" to average over the ranks that have it; missing="error" raises. `avg` is another name for `average`.
    """
    refusal = None if isinstance(d, dict) else f"reduce_dict takes a dict, and not a {type(d).__name__}"
    op: Op = "mean" if (average if avg is None else avg) else "sum"
    comm, timeout = link_to(group).now()
    reduced = comm.all_reduce(d, op=op, missing=missing, label=_text(label), timeout=timeout, refusal=refusal)
    result: dict[Any, Any] = _as_tensors(reduced, d, _first_device(d) or torch.device("cpu"))
    return result
