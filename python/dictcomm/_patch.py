"""Puts the drop-ins in the place of torch.distributed's object collectives."""

import collections
import functools
import inspect
import os
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from . import _drop_ins
from ._errors import InvalidArgumentError
from ._groups import is_imaginary, is_outside
from ._imports import when_imported
from ._types import AsTorch

_NAMES = (
    *("all_gather_object", "gather_object", "broadcast_object_list"),
    *("scatter_object_list", "send_object_list", "recv_object_list"),
)
_VARIABLE = "DICTCOMM_PATCH_TORCH"
_SETTINGS = {
    **dict.fromkeys(("", "0", "false", "no", "off")),
    **dict.fromkeys(("1", "true", "yes", "on"), AsTorch.WITH_PICKLE),
    "strict": AsTorch.STRICT,
}
_NOTICE_TAG = 0xD1C8
# Until it gained `use_batch`, recv_object_list let `src` be None on a backend for the CPU.
_MAY_LACK_SRC = (
    hasattr(dist, "recv_object_list") and "use_batch" not in inspect.signature(dist.recv_object_list).parameters
)

_mode: AsTorch | None = None
_originals: dict[str, Callable[..., Any]] = {}
_replacements: dict[str, Callable[..., Any]] = {}
_calls: collections.Counter[str] = collections.Counter()


def _takes_any_source(group: Any) -> bool:
    return _MAY_LACK_SRC and group.size() > 2 and dist.get_backend(group) in ("gloo", "mpi")


def _meet_through_torch(name: str, arguments: dict[str, Any], group: Any) -> None:
    """The sender of such a message first gives notice through torch, which tells a receiver who it is."""
    peer = "dst" if name == "send_object_list" else "src"
    rank = arguments.get(peer)
    if (in_group := arguments.pop(f"group_{peer}", None)) is not None:
        rank = dist.get_global_rank(group, in_group)
    post: Any = dist.send if name == "send_object_list" else dist.recv
    sender = post(torch.zeros(1, device="cpu"), rank, group, _NOTICE_TAG)
    arguments[peer] = sender if rank is None else rank


def _replacement(name: str, original: Callable[..., Any]) -> Callable[..., Any]:
    ours = getattr(_drop_ins, name).__wrapped__
    parameters = list(inspect.signature(ours).parameters)
    is_transfer = name in ("send_object_list", "recv_object_list")

    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        arguments = dict(zip(parameters, args, strict=False), **kwargs)
        group = arguments.get("group")
        group = dist.group.WORLD if group is None else group
        # In each of these torch moves nothing between processes, and has an answer of its own.
        is_malformed = len(arguments) != len(args) + len(kwargs)
        if _mode is None or is_malformed or group is None or is_outside(group) or is_imaginary(group):
            return original(*args, **kwargs)
        if is_transfer and _takes_any_source(group):
            _meet_through_torch(name, arguments, group)
        _calls[name] += 1
        return ours(**arguments, allow_pickle=_mode)

    return _drop_ins.outside_graphs(call)


def _broadcast_object(obj: object, src_rank: int, group: Any = None, device: torch.device | None = None) -> object:
    objects = [obj]
    _replacements["broadcast_object_list"](objects, src_rank, group, device)
    return objects[0]


def _patch_zero(module: types.ModuleType) -> None:
    """ZeroRedundancyOptimizer has a pickling broadcast of its own."""
    name = _broadcast_object.__name__
    if _mode is not None and hasattr(module, name):
        _originals.setdefault(name, getattr(module, name))
        setattr(module, name, _replacements.setdefault(name, _broadcast_object))


def _swap(old: dict[str, Callable[..., Any]], new: dict[str, Callable[..., Any]]) -> None:
    """In every loaded module, as many import these functions by name."""
    for module in list(sys.modules.values()):
        names = object.__getattribute__(module, "__dict__") if issubclass(type(module), types.ModuleType) else {}
        for name, function in old.items():
            if names.get(name) is function:
                names[name] = new[name]


def patch(*, allow_pickle: bool = True) -> None:
    """Has dictcomm carry torch.distributed's six object collectives, until unpatch(). Call it on all ranks.

    A leaf that cannot travel as data is pickled, with one warning for each type. With allow_pickle=False, it is an
    error on all ranks.
    """
    global _mode
    if not isinstance(allow_pickle, bool):
        raise InvalidArgumentError(f"allow_pickle is {allow_pickle!r}; it must be True or False")
    for name in _NAMES:
        if name not in _originals and hasattr(dist, name):
            _originals[name] = getattr(dist, name)
            _replacements[name] = _replacement(name, _originals[name])
    _mode = AsTorch(allow_pickle)
    _swap(_originals, _replacements)
    when_imported("torch.distributed.optim.zero_redundancy_optimizer", _patch_zero)


def unpatch() -> None:
    """Gives torch its own functions back. One of ours that the program still holds calls torch's."""
    global _mode
    _mode = None
    _swap(_replacements, _originals)


def patched_calls() -> dict[str, int]:
    """How often the patch has had dictcomm carry each function, in this process."""
    return dict(_calls)


def follow_variable() -> None:
    value = os.getenv(_VARIABLE, "")
    if (setting := value.strip().lower()) not in _SETTINGS:
        raise InvalidArgumentError(f"{_VARIABLE} is {value!r}; it must be 1, strict or 0")
    if mode := _SETTINGS[setting]:
        patch(allow_pickle=mode.value)
