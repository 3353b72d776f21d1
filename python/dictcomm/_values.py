"""Chooses the Codec for a value or a tag that the native module does not know, and says why there is none."""

import enum
import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from . import _classes, _numpy, _pickling, _registry, _standard, _torch_values
from ._codec import NATIVE, Codec, Unfit, expect, name_of
from ._errors import describe
from ._tensors import is_plain_tensor, is_tensor, obstacle, plain_view, short_storage
from ._torch_values import has_more_than_elements as has_more_than_elements
from ._types import AsTorch as AsTorch
from ._types import Reduced

SEND, REDUCE, IN_PLACE, MODEL, OUTLINE, JOIN, KEEP = range(7)  # the native module's Purpose

_PLAIN_DICT = Codec("", dict, dict)


def _is_value_type(cls: type) -> bool:
    """Such a class is a value too, as np.float32 is for a dtype, or as a defaultdict's factory."""
    is_known = cls in NATIVE or cls in _standard.BY_TYPE or cls is defaultdict or issubclass(cls, np.generic)
    is_known = (
        is_known or name_of(cls) == "torch.Tensor" or bool(_torch_values.codec_of_type(cls) or _classes.codec_of(cls))
    )
    return is_known and _classes.can_be_found(cls)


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


def _built_in(value: Any) -> Codec | None:
    """For anything but a tensor."""
    cls: Any = type(value)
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
    return _classes.codec_of(cls) if _classes.can_be_found(cls) else None


def _what(value: Any) -> str:
    name = name_of(type(value))
    if name in ("torch.Tensor", "torch.nn.parameter.Parameter"):
        return f"a {name} ({value.layout}, {value.dtype}, on {value.device})"
    if type(value) is defaultdict:
        return f"a {name} with the factory {getattr(value.default_factory, '__name__', 'of its own')}"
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
    cls: type = type(value)
    if _classes.codec_of(cls) and not _classes.can_be_found(cls):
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
    if codec := _registry.BY_CLASS.get(cls):
        return codec._replace(is_by_type=False) if isinstance(value, np.generic) or is_tensor(value) else codec
    if cls is Reduced:
        return _PLAIN_DICT
    if is_tensor(value):
        codec = _torch_values.codec_of_tensor(value, as_torch=as_torch, is_readable=is_readable)
    else:
        codec = _built_in(value)
    if codec and not (allow_pickle and codec.tag.startswith(_classes.TAG) and _classes.has_own_pickling(cls)):
        return codec
    if allow_pickle:
        depends_on_value = isinstance(value, np.ndarray | np.generic | np.dtype | defaultdict | type)
        return _pickling.PICKLE._replace(is_by_type=not (depends_on_value or is_tensor(value)))
    way = "use DICTCOMM_PATCH_TORCH=1 and no weights_only" if as_torch else "pass allow_pickle=True"
    raise _refusal(value, f", or {way} on all ranks")


def why_not_sent(value: Any, error: BaseException) -> str:
    step = "whose to_state" if type(value) in _registry.BY_CLASS else "and reading it"
    return f"is {_what(value)}, {step} raised {describe(error)}"


def pickle_leaves(leaves: Sequence[object], outsiders: Sequence[object] = ()) -> bytes | None:
    try:
        return _pickling.dumps(leaves, outsiders)
    except Exception as error:
        what = f"is {_what(leaves[0])}," if len(leaves) == 1 else "holds objects"
        raise Unfit(f"{what} whose pickling raised {describe(error)}") from error


def pickle_leaves_as_torch(leaves: Sequence[object], outsiders: Sequence[object]) -> bytes | None:
    pickled = pickle_leaves(leaves, outsiders)
    _pickling.warn_once_for_each_type(leaves)
    return pickled


def _is_reducible(cls: type) -> bool:
    """Whether its state is fields that can be summed one by one."""
    return (cls in _registry.BY_CLASS or _classes.is_record(cls)) and not issubclass(cls, enum.Enum)


def to_state(value: Any, purpose: int, aside: list[Any]) -> tuple[str, Any]:
    """For a call that matches by key: a tag, which may be empty, and the simpler value that stands for this one."""
    if purpose == KEEP:
        return _kept_state(value, aside)
    codec = _registry.BY_CLASS.get(type(value))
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
    if purpose == REDUCE and not _is_reducible(type(value)):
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
    if codec := _BY_TAG.get(tag) or _registry.BY_TAG.get(tag):
        return codec
    name = tag.removeprefix(_registry.TAG)
    remedy = "call dictcomm.register for it on all ranks" if name != tag else "only C++ can read it"
    raise Unfit(f"is of type {name}, which is unknown here; {remedy}")


def why_not_rebuilt(tag: str, error: BaseException) -> str:
    if isinstance(error, Unfit):
        return str(error)
    name = _classes.name_in(tag) if tag.startswith(_classes.TAG) else tag.removeprefix(_registry.TAG)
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
