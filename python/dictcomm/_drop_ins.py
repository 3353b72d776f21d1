"""torch.distributed's six object collectives, with the signatures of its versions from 2.4 on.

`device`, where torch would put its pickles, and `use_batch` have no effect.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ParamSpec, TypeAlias, TypeVar

import torch
import torch.distributed as dist

from ._errors import InvalidArgumentError, warn
from ._groups import Group, global_ranks, is_outside, link_to, link_to_peer
from ._types import AsTorch

P = ParamSpec("P")
T = TypeVar("T")
Label: TypeAlias = str | int | None
Pickling: TypeAlias = bool | AsTorch

_is_compiling: Callable[[], bool] = getattr(torch.compiler, "is_compiling", bool)


def outside_graphs(function: Callable[P, T]) -> Callable[P, T]:
    """Keeps torch.compile from tracing the function. Unlike torch.compiler.disable, it imports no compiler itself."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        plain: Callable[P, T] = torch.compiler.disable(function) if _is_compiling() else function
        return plain(*args, **kwargs)

    return call


def _is_writable(given: object) -> bool:
    return hasattr(given, "__setitem__") and hasattr(given, "__len__")


def _fill(places: Any, objects: list[Any]) -> None:
    for index, item in enumerate(objects):
        places[index] = item


def _pickling(allow_pickle: Pickling, weights_only: bool) -> Pickling:
    return allow_pickle if not weights_only else AsTorch.STRICT if isinstance(allow_pickle, AsTorch) else False


def _items(object_list: Any, label: Label, *, is_source: bool) -> tuple[list[Any], str, str | None]:
    """The items of a list that must be as long as the other ranks', the label that says so, and what is wrong."""
    fits = isinstance(object_list, Iterable) if is_source else _is_writable(object_list)
    items = list(object_list) if fits else []
    refusal = None if fits else f"object_list must be a list, and not a {type(object_list).__name__}"
    return items, ("" if label is None else f"{label}, ") + f"a list of {len(items)}", refusal


def label_text(label: Label) -> str | None:
    return None if label is None else f"{label}"


def _skips(call: str, group: Group) -> bool:
    if skips := is_outside(group):
        warn(f"{call} does nothing on rank {dist.get_rank()}, which is not in the group", UserWarning)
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


def _lacks_room(name: str, given: Any, size: int) -> str | None:
    if _is_writable(given) and len(given) >= size:
        return None
    return f"{name} must be a list with a place for each rank, such as [None] * {size}"


def _peer(name: str, global_rank: int | None, group_rank: int | None, group: Group) -> int:
    """As _root, but with no peer there is nobody to share an error with."""
    if global_rank is None and group_rank is None:
        if not dist.is_initialized() or dist.get_world_size(group) != 2:
            raise InvalidArgumentError(
                f"{name} or group_{name} must be given, as the group has not just one other rank"
            )
        return 1 - dist.get_rank(group)
    peer, refusal = _root(name, global_rank, group_rank, group)
    if refusal:
        raise InvalidArgumentError(refusal)
    return peer


@outside_graphs
def all_gather_object(
    object_list: list[Any],
    obj: object,
    group: Group = None,
    weights_only: bool = False,
    *,
    allow_pickle: Pickling = False,
    label: Label = None,
) -> None:
    """Fills `object_list` with every rank's `obj`, in rank order."""
    if _skips("all_gather_object", group):
        return
    comm, timeout = link_to(group).now()
    refusal = _lacks_room("object_list", object_list, comm.size)
    pickling = _pickling(allow_pickle, weights_only)
    _fill(
        object_list,
        comm.all_gather(obj, allow_pickle=pickling, label=label_text(label), timeout=timeout, refusal=refusal),
    )


@outside_graphs
def gather_object(
    obj: object,
    object_gather_list: list[Any] | None = None,
    dst: int | None = None,
    group: Group = None,
    group_dst: int | None = None,
    weights_only: bool = False,
    *,
    allow_pickle: Pickling = False,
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
    pickling = _pickling(allow_pickle, weights_only)
    objects = comm.gather(obj, root, allow_pickle=pickling, label=label_text(label), timeout=timeout, refusal=refusal)
    _fill(object_gather_list, objects)


@outside_graphs
def broadcast_object_list(
    object_list: Sequence[Any],
    src: int | None = None,
    group: Group = None,
    device: torch.device | None = None,
    group_src: int | None = None,
    weights_only: bool = False,
    *,
    allow_pickle: Pickling = False,
    label: Label = None,
) -> None:
    """Gives every rank the items of the source, which is global rank `src` (0) or the group's `group_src`.

    The lists must be equally long.
    """
    if _skips("broadcast_object_list", group):
        return
    comm, timeout = link_to(group).now()
    root, refusal = _root("src", src, group_src, group)
    items, text, unfit = _items(object_list, label, is_source=comm.rank == root)
    pickling = _pickling(allow_pickle, weights_only)
    objects = comm.broadcast(items, root, allow_pickle=pickling, label=text, timeout=timeout, refusal=unfit or refusal)
    if comm.rank != root:
        _fill(object_list, objects)


@outside_graphs
def scatter_object_list(
    scatter_object_output_list: list[Any],
    scatter_object_input_list: Sequence[object] | None = None,
    src: int | None = None,
    group: Group = None,
    group_src: int | None = None,
    weights_only: bool = False,
    *,
    allow_pickle: Pickling = False,
    label: Label = None,
) -> None:
    """Puts the source's item for this rank in the first place of `scatter_object_output_list`."""
    if _skips("scatter_object_list", group):
        return
    comm, timeout = link_to(group).now()
    root, refusal = _root("src", src, group_src, group)
    if not isinstance(scatter_object_output_list, list) or not scatter_object_output_list:
        refusal = "scatter_object_output_list must be a list with a place, such as [None]"
    given = scatter_object_input_list
    parts = list(given) if comm.rank == root and isinstance(given, Iterable) else None
    if comm.rank == root and len(parts or ()) != comm.size:
        refusal = refusal or f"scatter_object_input_list must be a list of {comm.size} on the source, one for each rank"
    pickling = _pickling(allow_pickle, weights_only)
    mine = comm.scatter(parts, root, allow_pickle=pickling, label=label_text(label), timeout=timeout, refusal=refusal)
    scatter_object_output_list[0] = mine


@outside_graphs
def send_object_list(
    object_list: Sequence[object],
    dst: int | None = None,
    group: Group = None,
    device: torch.device | None = None,
    group_dst: int | None = None,
    use_batch: bool = False,
    weights_only: bool = False,
    *,
    allow_pickle: Pickling = False,
    label: Label = None,
) -> None:
    """Gives the items to global rank `dst` or the group's `group_dst`, whose list must be as long, and waits for it."""
    if _skips("send_object_list", group):
        return
    link, peer = link_to_peer(group, _peer("dst", dst, group_dst, group))
    comm, timeout = link.now()
    items, text, refusal = _items(object_list, label, is_source=True)
    comm.send(
        items, peer, allow_pickle=_pickling(allow_pickle, weights_only), label=text, timeout=timeout, refusal=refusal
    )


@outside_graphs
def recv_object_list(
    object_list: list[Any],
    src: int | None = None,
    group: Group = None,
    device: torch.device | None = None,
    group_src: int | None = None,
    use_batch: bool = False,
    weights_only: bool = False,
    *,
    allow_pickle: Pickling = False,
    label: Label = None,
) -> int:
    """Fills `object_list` from global rank `src` or the group's `group_src`. Returns the sender's global rank."""
    if _skips("recv_object_list", group):
        return -1
    source = _peer("src", src, group_src, group)
    link, peer = link_to_peer(group, source)
    comm, timeout = link.now()
    _, text, refusal = _items(object_list, label, is_source=False)
    pickling = _pickling(allow_pickle, weights_only)
    _fill(object_list, comm.recv(peer, allow_pickle=pickling, label=text, timeout=timeout, refusal=refusal))
    return source if group is None else global_ranks(group)[source]
