"""Chooses the Codec for a value or a tag that the native module does not know, and says why there is none."""

import dataclasses
import enum
import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from . import _classes, _numpy, _pickling, _standard, _torch_values
from ._codec import Codec, Unfit, expect, name_of
from ._errors import InvalidArgumentError, describe
from ._tensors import is_plain_tensor, is_tensor, obstacle, plain_view, short_storage
from ._torch_values import has_more_than_elements as has_more_than_elements
from ._types import Reduced

T = TypeVar("T")

SEND, REDUCE, IN_PLACE, MODEL, OUTLINE, JOIN, KEEP = range(7)  # the native module's Purpose

_NATIVE = (type(None), bool, float, str, bytes, list, tuple, dict, np.ndarray)
_REGISTERED_TAG = "class:"
_REGISTERED: dict[type, Codec] = {}
_PLAIN_DICT = Codec("", dict, dict)


def _is_value_type(cls: type) -> bool:
    """Such a class is a value too, as np.float32 is for a dtype, or as a defaultdict's factory."""
    is_known = cls in _NATIVE or cls in _standard.BY_TYPE or cls is defaultdict or issubclass(cls, np.generic)
    is_known = (
        is_known or name_of(cls) == "torch.Tensor" or bool(_torch_values.codec_of_type(cls) or _classes.codec_of(cls))
    )
    return is_known and _classes.find(_classes.path_of(cls)) is cls


def _value_type(path: str, *, may_import: bool = False) -> type:
    cls = _classes.loaded(expect(str, path), may_import=may_import)
    if not _is_value_type(cls):
        raise Unfit(f"is the class {name_of(cls)}, which is no class of plain data here")
    return cls


_TYPE = Codec("type", _classes.path_of, _value_type, is_by_type=False)
_BY_TAG = {
    codec.tag: codec
    for codec in (*_standard.CODECS, *_numpy.CODECS, *_torch_values.CODECS, _TYPE, _pickling.PICKLE, _pickling.ITEM)
}


def _default_codec(tag: str, cls: Any) -> Codec:
    if issubclass(cls, enum.Enum):
        return Codec(tag, lambda member: member.value, cls)
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return Codec(tag, lambda record: record._asdict(), lambda state: cls(**state))
    if not (isinstance(cls, type) and dataclasses.is_dataclass(cls)):
        raise InvalidArgumentError(
            f"register: {name_of(cls)} is no dataclass, named tuple or enum; give both functions"
        )
    if issubclass(cls, dict | list | tuple | set | str | int | float):
        raise InvalidArgumentError(f"register: {name_of(cls)} holds more than its fields; give both functions")
    names = [field.name for field in dataclasses.fields(cls)]

    def fill(record: object, state: dict[str, Any]) -> None:
        if not state.keys() >= set(names):
            raise ValueError(f"the sender's fields are {list(state)}, and the receiver's {names}")
        for name in names:
            object.__setattr__(record, name, state[name])
        if len(state) > len(names):  # attributes that are no fields, such as those of __post_init__
            vars(record).update({name: held for name, held in state.items() if name not in names})

    def to_state(record: object) -> dict[str, Any]:
        return {**{name: getattr(record, name) for name in names}, **getattr(record, "__dict__", {})}

    return Codec(tag, to_state, fill, lambda: object.__new__(cls))


def register(
    cls: type[T],
    to_state: Callable[[T], Any] | None = None,
    from_state: Callable[[Any], T] | None = None,
    *,
    name: str | None = None,
) -> type[T]:
    """Lets instances of exactly this class be sent, as whatever `to_state` returns. Call it on all ranks.

    Dataclasses, named tuples and enums need this only where no module holds them, and then need neither function.
    Ranks know the class by `name`, which is its module's and its own by default. A later class of that name replaces
    this one.
    """
    if not isinstance(cls, type):
        raise InvalidArgumentError(f"register: {cls!r} is no class")
    if cls in (*_standard.FIXED, *_numpy.FIXED, *_NATIVE):
        raise InvalidArgumentError(f"register: {name_of(cls)} is built in")
    tag = _REGISTERED_TAG + (name or name_of(cls))
    if to_state is None and from_state is None:
        codec = _default_codec(tag, cls)
    elif callable(to_state) and callable(from_state):
        codec = Codec(tag, to_state, from_state)
    else:
        raise InvalidArgumentError(f"register: {name_of(cls)} needs both to_state and from_state")
    for other in [other for other, theirs in _REGISTERED.items() if theirs.tag == codec.tag]:
        del _REGISTERED[other]
    _REGISTERED[cls] = _BY_TAG[codec.tag] = codec
    return cls


def _built_in(value: Any) -> Codec | None:
    """For anything but a tensor."""
    cls = type(value)
    if cls is defaultdict:
        factory = value.default_factory
        return (
            _standard.DEFAULTDICT
            if factory is None or (isinstance(factory, type) and _is_value_type(factory))
            else None
        )
    if issubclass(cls, type):
        return _TYPE if _is_value_type(value) else None
    if codec := _standard.BY_TYPE.get(cls) or _numpy.codec_of(value) or _torch_values.codec_of_type(cls):
        return codec
    return _classes.codec_of(cls) if _classes.find(_classes.path_of(cls)) is cls else None


def _what(value: Any) -> str:
    name = name_of(type(value))
    if name in ("torch.Tensor", "torch.nn.parameter.Parameter"):
        return f"a {name} ({value.layout}, {value.dtype}, on {value.device})"
    if type(value) is int:
        return "an int beyond 64 bits"
    return f"a numpy.ndarray of dtype {value.dtype}" if type(value) is np.ndarray else f"of type {name}"


def _join_state(value: Any, aside: list[Any]) -> tuple[str, Any]:
    if type(value) is np.ndarray and value.ndim == 1 and value.dtype.kind in "UO":
        codec = _numpy.TEXT_ROWS if value.dtype.kind == "U" else _numpy.OBJECT_ROWS
        return codec.tag, codec.to_state(value)
    if isinstance(value, np.ndarray):
        raise Unfit(f"is {_what(value)}, whose rows cannot be joined; convert it to a plain dense one")
    return _kept_state(value, aside)


def _kept_state(value: Any, aside: list[Any]) -> tuple[str, Any]:
    if type(value) is np.str_:  # it may be an id
        return "numpy.str", str(value)
    aside.append(value)
    return "aside", b"%d" % (len(aside) - 1)


def _check_storage(value: Any) -> None:
    if why := short_storage(value):
        raise Unfit(f"is {_what(value)}, {why}")


def _refusal(value: Any, other_remedy: str = "") -> Unfit:
    if is_tensor(value):
        return Unfit(f"is {_what(value)}, {obstacle(value)}")
    if _classes.codec_of(type(value)) and _classes.find(_classes.path_of(type(value))) is not type(value):
        return Unfit(
            f"is {_what(value)}, which no module holds under that name; define it at the top of a module, or call "
            "dictcomm.register for it on all ranks"
        )
    remedy = "convert it, or call dictcomm.register(cls, to_state, from_state) on all ranks"
    return Unfit(f"is {_what(value)}, which dictcomm cannot send; {remedy}{other_remedy}")


def codec_to_send(value: Any, allow_pickle: bool, as_torch: bool, is_readable: bool) -> Codec:
    """`is_readable` is for a tensor whose elements the native module could have sent."""
    cls = type(value)
    _check_storage(value)
    if codec := _REGISTERED.get(cls):
        return codec._replace(is_by_type=False) if isinstance(value, np.generic) or is_tensor(value) else codec
    if cls is Reduced:
        return _PLAIN_DICT
    if is_tensor(value):
        codec = _torch_values.codec_of_tensor(value, as_torch=as_torch, is_readable=is_readable)
    else:
        codec = _built_in(value)
    if codec:
        return codec
    if allow_pickle:
        depends_on_value = isinstance(value, np.ndarray | np.generic | np.dtype | defaultdict | type) or is_tensor(
            value
        )
        return _pickling.PICKLE._replace(is_by_type=not depends_on_value)
    raise _refusal(
        value,
        ", or allow pickle with DICTCOMM_PATCH_TORCH=1" if as_torch else ", or pass allow_pickle=True on all ranks",
    )


def why_not_sent(value: Any, error: BaseException) -> str:
    return f"is {_what(value)}, whose to_state raised {describe(error)}"


def pickle_leaves(leaves: Sequence[object], warns: bool) -> bytes:
    try:
        pickled = _pickling.dumps(leaves)
    except Exception as error:
        what = f"is {_what(leaves[0])}," if len(leaves) == 1 else "holds objects"
        raise Unfit(f"{what} whose pickling raised {describe(error)}") from error
    if warns:
        _pickling.warn_once_for_each_type(leaves)
    return pickled


def _is_reducible(value: Any) -> bool:
    """Whether its state is fields that can be summed one by one."""
    if type(value) in _REGISTERED:
        return not isinstance(value, enum.Enum)
    is_record = dataclasses.is_dataclass(type(value)) or (isinstance(value, tuple) and hasattr(value, "_fields"))
    return is_record and not isinstance(value, enum.Enum)


def to_state(value: Any, purpose: int, aside: list[Any]) -> tuple[str, Any]:
    """For a call that matches by key: a tag, which may be empty, and the simpler value that stands for this one."""
    if purpose == KEEP:
        return _kept_state(value, aside)
    codec = _REGISTERED.get(type(value))
    is_in_place = purpose in (IN_PLACE, MODEL)
    if type(value) is Reduced or (isinstance(value, dict) and (is_in_place or not codec)):
        return "", dict(value)
    if is_tensor(value):
        _check_storage(value)
        if purpose != JOIN and (is_in_place or not codec) and (plain := plain_view(value)) is not None:
            return "", plain
        # In concat, a subclass becomes an item of a list.
        if is_plain_tensor(value) if purpose == JOIN else is_in_place or not codec:
            raise _refusal(value)
    if purpose == JOIN:
        return _join_state(value, aside)
    if is_in_place:
        raise Unfit(f"is {_what(value)}, which cannot be written in place; use all_reduce or broadcast")
    if not (codec := codec or _built_in(value)):
        raise _refusal(value)
    if purpose == REDUCE and not _is_reducible(value):
        raise Unfit(f"is {_what(value)}, which cannot be reduced; gather it instead")
    try:
        return codec.tag, codec.to_state(value)
    except Exception as error:
        raise Unfit(why_not_sent(value, error)) from error


def codec_to_receive(tag: str, allow_pickle: bool) -> Codec:
    """Only with `allow_pickle` is a module imported, as pickle would."""
    if tag.startswith(_classes.TAG):
        return _classes.codec_of_tag(tag, may_import=allow_pickle)
    if tag in (_pickling.PICKLE.tag, _pickling.ITEM.tag) and not allow_pickle:
        raise Unfit("is a pickle, and loading one can run any code; pass allow_pickle=True here too if you trust it")
    if tag == _TYPE.tag:
        return _TYPE._replace(from_state=functools.partial(_value_type, may_import=allow_pickle))
    if tag in _BY_TAG:
        return _BY_TAG[tag]
    name = tag.removeprefix(_REGISTERED_TAG)
    remedy = "call dictcomm.register for it on all ranks" if name != tag else "only C++ can read it"
    raise Unfit(f"is of type {name}, which is unknown here; {remedy}")


def why_not_rebuilt(tag: str, error: BaseException) -> str:
    if isinstance(error, Unfit):
        return str(error)
    name = tag.removeprefix(_REGISTERED_TAG).removeprefix(_classes.TAG)
    return f"is of type {name}, and rebuilding it raised {describe(error)}"


def from_state(tag: str, state: Any, allow_pickle: bool, aside: list[Any] | None) -> Any:
    """The reverse of to_state."""
    if tag == "aside" and aside is not None:
        return aside[int(state)]
    codec = codec_to_receive(tag, allow_pickle)
    try:
        return codec.build(state)
    except Exception as error:
        raise Unfit(why_not_rebuilt(tag, error)) from error
