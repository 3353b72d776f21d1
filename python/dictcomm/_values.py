"""The types that the native module does not know: each travels as a tag and a state made of simpler values.

Stored frames hold these tags and states, so they never change.
"""

import dataclasses
import enum
import math
import pickle
import sys
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr
from numpy.typing import NDArray

from ._errors import InvalidArgumentError, describe
from ._tensors import is_plain_tensor, is_tensor, obstacle, pickled, short_storage
from ._types import Reduced

T = TypeVar("T")

SEND, REDUCE, IN_PLACE, MODEL, OUTLINE, JOIN, KEEP = range(7)  # the native module's Purpose


class Unfit(Exception):
    """Why a value cannot be converted, as a predicate. The native module puts the path in front."""


class _Codec(NamedTuple):
    tag: str
    to_state: Callable[[Any], Any]
    from_state: Callable[[Any], Any]


def _name(cls: type) -> str:
    module = "__main__" if cls.__module__ == "__mp_main__" else cls.__module__  # as a spawned process calls it
    return cls.__qualname__ if module == "builtins" else f"{module}.{cls.__qualname__}"


def _ordered_dict(state: list[dict[Any, Any]]) -> OrderedDict[Any, Any]:
    result = OrderedDict(state[0])
    vars(result).update(state[1])  # a state_dict has _metadata
    return result


def _object_array(state: list[Any]) -> NDArray[Any]:
    shape, items = state
    array = np.empty(len(items), dtype=object)
    for index, item in enumerate(items):
        array[index] = item
    return array.reshape(shape)


def _raw_state(array: NDArray[Any]) -> list[Any]:
    return [dtype_to_descr(array.dtype), array.shape, array.tobytes()]


def _raw_array(state: list[Any]) -> NDArray[Any]:
    description, shape, data = state
    dtype = descr_to_dtype(description)
    if dtype.hasobject or len(data) != math.prod(shape) * dtype.itemsize:
        raise ValueError("its bytes do not fit its dtype and shape")
    return np.ndarray(shape, dtype, bytearray(data))


def _torch_size(extents: list[int]) -> object:
    if "torch" not in sys.modules:
        raise Unfit("is a torch.Size; import torch before the call")
    return sys.modules["torch"].Size(extents)


_BY_TYPE: dict[type, _Codec] = {
    int: _Codec(
        "int",
        lambda number: number.to_bytes(number.bit_length() // 8 + 1, "little", signed=True),
        lambda data: int.from_bytes(data, "little", signed=True),
    ),
    complex: _Codec("complex", lambda number: [number.real, number.imag], lambda parts: complex(*parts)),
    bytearray: _Codec("bytearray", bytes, lambda data: bytearray(memoryview(data))),
    set: _Codec("set", list, set),
    frozenset: _Codec("frozenset", list, frozenset),
    OrderedDict: _Codec("OrderedDict", lambda ordered: [dict(ordered), vars(ordered)], _ordered_dict),
    Counter: _Codec("Counter", dict, Counter),
    np.str_: _Codec("numpy.str", str.__str__, np.str_),
    np.bytes_: _Codec("numpy.bytes", lambda data: b"".join([data]), lambda data: np.bytes_(memoryview(data).tobytes())),
}
_FACTORIES = (None, int, float, list, set, dict)
_DEFAULTDICT = _Codec(
    "defaultdict",
    lambda table: [_FACTORIES.index(table.default_factory), dict(table)],
    lambda state: defaultdict(_FACTORIES[state[0]], state[1]),
)
_SIZE = _Codec("torch.Size", list, _torch_size)
_OBJECTS = _Codec("numpy.objects", lambda array: [array.shape, list(array.flat)], _object_array)
_STRINGS = _Codec(
    "numpy.strings",
    lambda array: [array.shape, list(array.flat)],
    lambda state: np.array(state[1], dtype="T").reshape(state[0]),
)
_RAW = _Codec("numpy.raw", _raw_state, _raw_array)
_RAW_SCALAR = _Codec("numpy.raw.scalar", lambda item: _raw_state(np.asarray(item)), lambda state: _raw_array(state)[()])
# For concat, which joins lists end to end.
_TEXT_ROWS = _Codec(
    "numpy.text.rows",
    np.ndarray.tolist,
    lambda rows: np.array(rows, dtype=str) if all(isinstance(row, str) for row in rows) else rows,
)
_OBJECT_ROWS = _Codec("numpy.object.rows", list, lambda rows: _object_array([-1, rows]))

_BY_TAG = {
    codec.tag: codec
    for codec in (
        *_BY_TYPE.values(),
        _DEFAULTDICT,
        _SIZE,
        _OBJECTS,
        _STRINGS,
        _RAW,
        _RAW_SCALAR,
        _TEXT_ROWS,
        _OBJECT_ROWS,
    )
}
_REGISTERED: dict[type, _Codec] = {}


def _default_codec(cls: Any) -> tuple[Callable[[Any], Any], Callable[[Any], Any]]:
    if issubclass(cls, enum.Enum):
        return lambda member: member.value, cls
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return lambda record: record._asdict(), lambda state: cls(**state)
    if not (isinstance(cls, type) and dataclasses.is_dataclass(cls)):
        raise InvalidArgumentError(f"register: {_name(cls)} is no dataclass, named tuple or enum; give both functions")
    if issubclass(cls, dict | list | tuple | set | str | int | float):
        raise InvalidArgumentError(f"register: {_name(cls)} holds more than its fields; give both functions")
    names = [field.name for field in dataclasses.fields(cls)]

    def build(state: dict[str, Any]) -> object:
        if not state.keys() >= set(names):
            raise ValueError(f"the sender's fields are {list(state)}, and the receiver's {names}")
        record = object.__new__(cls)
        for name in names:
            object.__setattr__(record, name, state.pop(name))
        if state:  # attributes that are no fields, such as those of __post_init__
            vars(record).update(state)
        return record

    return lambda record: {**{name: getattr(record, name) for name in names}, **getattr(record, "__dict__", {})}, build


def register(
    cls: type[T],
    to_state: Callable[[T], Any] | None = None,
    from_state: Callable[[Any], T] | None = None,
    *,
    name: str | None = None,
) -> type[T]:
    """Lets instances of exactly this class be sent, as whatever `to_state` returns. Call it on all ranks.

    Dataclasses, named tuples and enums need neither function, so it can decorate them. Ranks know the class by `name`,
    which is its module's and its own by default. A later class of the same name replaces an earlier one.
    """
    if not isinstance(cls, type):
        raise InvalidArgumentError(f"register: {cls!r} is no class")
    if cls in _BY_TYPE or cls in (type(None), bool, float, str, bytes, list, tuple, dict, np.ndarray):
        raise InvalidArgumentError(f"register: {_name(cls)} is built in")
    if to_state is None and from_state is None:
        to_state, from_state = _default_codec(cls)
    if not callable(to_state) or not callable(from_state):
        raise InvalidArgumentError(f"register: {_name(cls)} needs both to_state and from_state")
    codec = _Codec("class:" + (name or _name(cls)), to_state, from_state)
    for other in [other for other, theirs in _REGISTERED.items() if theirs.tag == codec.tag]:
        del _REGISTERED[other]
    _REGISTERED[cls] = _BY_TAG[codec.tag] = codec
    return cls


def _built_in(value: Any) -> _Codec | None:
    cls = type(value)
    if cls in _BY_TYPE:
        return _BY_TYPE[cls]
    if cls is defaultdict and value.default_factory in _FACTORIES:
        return _DEFAULTDICT
    if cls is np.ndarray and value.dtype.hasobject:
        if value.dtype.kind == "T":
            return _STRINGS if value.dtype == np.dtype("T") else None
        return _OBJECTS if value.dtype == object else None
    if cls is np.ndarray or (isinstance(value, np.generic) and cls is value.dtype.type and not value.dtype.hasobject):
        if value.dtype.isbuiltin == 2:  # another package's dtype, which would come back as mere bytes
            return None
        return _RAW if cls is np.ndarray else _RAW_SCALAR
    return _SIZE if _name(cls) == "torch.Size" else None


def _what(value: Any) -> str:
    name = _name(type(value))
    if name in ("torch.Tensor", "torch.nn.parameter.Parameter"):
        return f"a {name} ({value.layout}, {value.dtype}, on {value.device})"
    if type(value) is int:
        return "an int beyond 64 bits"
    return f"a numpy.ndarray of dtype {value.dtype}" if type(value) is np.ndarray else f"of type {name}"


def _join_state(value: Any, aside: list[Any]) -> tuple[str, Any]:
    if type(value) is np.ndarray and value.ndim == 1 and value.dtype.kind in "UO":
        codec = _TEXT_ROWS if value.dtype.kind == "U" else _OBJECT_ROWS
        return codec.tag, codec.to_state(value)
    if isinstance(value, np.ndarray):
        raise Unfit(f"is {_what(value)}, whose rows cannot be joined; convert it to a plain dense one")
    return _kept_state(value, aside)


def _kept_state(value: Any, aside: list[Any]) -> tuple[str, Any]:
    if type(value) is np.str_:  # it may be an id
        return "numpy.str", str(value)
    aside.append(value)
    return "aside", b"%d" % (len(aside) - 1)


def _check_tensor(tensor: Any, purpose: int, *, has_codec: bool, allow_pickle: bool) -> None:
    """Raises for a tensor that the native module could not read, unless there is another way for it."""
    if why := short_storage(tensor):
        raise Unfit(f"is {_what(tensor)}, {why}")
    if purpose == JOIN:
        has_way = not is_plain_tensor(tensor)  # it becomes an item of a list
    else:
        has_way = purpose not in (IN_PLACE, MODEL) and (has_codec or allow_pickle)
    if not has_way:
        raise Unfit(f"is {_what(tensor)}, {obstacle(tensor)}")


def to_state(value: Any, purpose: int, allow_pickle: bool, aside: list[Any]) -> tuple[str, Any]:
    """A tag, which is empty for none, and the simpler value that stands for this one."""
    if purpose == KEEP:
        return _kept_state(value, aside)
    codec = _REGISTERED.get(type(value))
    is_in_place = purpose in (IN_PLACE, MODEL)
    if type(value) is Reduced or (isinstance(value, dict) and purpose != SEND and (is_in_place or not codec)):
        return "", dict(value)
    if is_tensor(value):
        _check_tensor(value, purpose, has_codec=codec is not None, allow_pickle=allow_pickle)
    if purpose == JOIN:
        return _join_state(value, aside)
    if is_in_place:
        raise Unfit(f"is {_what(value)}, which cannot be written in place; use all_reduce or broadcast")
    is_reducible = not isinstance(value, enum.Enum) if codec else not (codec := _built_in(value))
    if purpose == REDUCE and not is_reducible:
        raise Unfit(f"is {_what(value)}, which cannot be reduced; gather it instead")
    try:
        if codec:
            return codec.tag, codec.to_state(value)
        if allow_pickle:
            return "pickle", pickled(value)
    except Exception as error:
        raise Unfit(
            f"is {_what(value)}, whose {'to_state' if codec else 'pickling'} raised {describe(error)}"
        ) from error
    remedy = "convert it, or call dictcomm.register(cls, to_state, from_state) on all ranks"
    raise Unfit(
        f"is {_what(value)}, which dictcomm cannot send; {remedy}"
        + (", or pass allow_pickle=True on all ranks" if purpose == SEND else "")
    )


def from_state(tag: str, state: Any, allow_pickle: bool, aside: list[Any] | None) -> Any:
    """The reverse. Nothing here imports a module or finds a function by a name received, unless pickle is allowed."""
    if tag == "aside" and aside is not None:
        return aside[int(state)]
    if tag == "pickle" and not allow_pickle:
        raise Unfit("is a pickle, and loading one can run any code; pass allow_pickle=True here too if you trust it")
    name = tag.removeprefix("class:")
    if tag != "pickle" and tag not in _BY_TAG:
        remedy = "call dictcomm.register for it on all ranks" if name != tag else "only C++ can read it"
        raise Unfit(f"is of type {name}, which is unknown here; {remedy}")
    try:
        return pickle.loads(state) if tag == "pickle" else _BY_TAG[tag].from_state(state)
    except Unfit:
        raise
    except Exception as error:
        raise Unfit(f"is of type {name}, and rebuilding it raised {describe(error)}") from error
