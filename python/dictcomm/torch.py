"""Drop-ins for torch.distributed's object collectives, and for the all_gather and reduce_dict of DETR's helpers.

They need no set-up beyond torch's own. Each process group gets a communicator at its first call, which all its ranks
must make. Where there is no group, the world is this one process.

Ranks must give equal values as `label`, such as the step, so that one which has skipped a call is an error on all.

patch() and DICTCOMM_PATCH_TORCH put the six object collectives in the place of torch's own.
"""

from typing import Any, TypeVar

import torch

from ._drop_ins import Label as Label
from ._drop_ins import (
    all_gather_object,
    broadcast_object_list,
    gather_object,
    label_text,
    outside_graphs,
    recv_object_list,
    scatter_object_list,
    send_object_list,
)
from ._groups import Group as Group
from ._groups import link_to
from ._native import Communicator
from ._patch import follow_variable, patch, patched_calls, unpatch
from ._types import Missing, Op

__all__ = [
    "all_gather",
    "all_gather_object",
    "broadcast_object_list",
    "communicator",
    "gather_object",
    "patch",
    "patched_calls",
    "recv_object_list",
    "reduce_dict",
    "scatter_object_list",
    "send_object_list",
    "unpatch",
]

T = TypeVar("T")


@outside_graphs
def communicator(group: Group = None) -> Communicator:
    """The communicator that this module uses for a process group, for the calls that have no drop-in."""
    return link_to(group).comm


@outside_graphs
def all_gather(data: T, group: Group = None, *, allow_pickle: bool = False, label: Label = None) -> list[T]:
    """Every rank's `data`, in rank order."""
    comm, timeout = link_to(group).now()
    return comm.all_gather(data, allow_pickle=allow_pickle, label=label_text(label), timeout=timeout)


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


@outside_graphs
def reduce_dict(
    d: dict[Any, Any] | None = None,
    average: bool = True,
    *,
    input_dict: dict[Any, Any] | None = None,
    avg: bool | None = None,
    missing: Missing = "zero",
    group: Group = None,
    label: Label = None,
) -> dict[Any, Any]:
    """The mean, or else the sum, of each key over the ranks: sorted keys, and detached tensors on the input's device.

    A key that a rank lacks counts as zero there, so the values still add up to the mean total loss. For a metric, pass
    missing="skip" to average over the ranks that have it; missing="error" raises.
    `input_dict` is another name for `d`, and `avg` for `average`.
    """
    is_given_twice = d is not None and input_dict is not None
    d = input_dict if d is None else d
    refusal = None if isinstance(d, dict) else f"reduce_dict takes a dict, and not a {type(d).__name__}"
    refusal = "d and input_dict are both given; pass only one" if is_given_twice else refusal
    op: Op = "mean" if (average if avg is None else avg) else "sum"
    comm, timeout = link_to(group).now()
    reduced = comm.all_reduce(d, op=op, missing=missing, label=label_text(label), timeout=timeout, refusal=refusal)
    result: dict[Any, Any] = _as_tensors(reduced, d, _first_device(d) or torch.device("cpu"))
    return result


follow_variable()
