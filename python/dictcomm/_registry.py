"""The classes for which the program has said how they travel."""

import dataclasses
import enum
import functools
from collections.abc import Callable
from typing import Any, TypeVar

from . import _numpy, _standard
from ._codec import NATIVE, Codec, name_of
from ._errors import InvalidArgumentError

T = TypeVar("T")

TAG = "class:"
BY_CLASS: dict[type, Codec] = {}
BY_TAG: dict[str, Codec] = {}


def _named_tuple(cls: Any, state: dict[str, Any]) -> Any:
    fields = {**getattr(cls, "_field_defaults", {}), **state}
    if fields.keys() != set(cls._fields):
        raise ValueError(f"the sender's fields are {list(state)}, and the receiver's {list(cls._fields)}")
    return tuple.__new__(cls, map(fields.get, cls._fields))


def _default_codec(tag: str, cls: Any) -> Codec:
    if issubclass(cls, enum.Enum):
        return Codec(tag, lambda member: member.value, cls)
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return Codec(tag, lambda record: record._asdict(), functools.partial(_named_tuple, cls))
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
    if cls in (*_standard.FIXED, *_numpy.FIXED, *NATIVE):
        raise InvalidArgumentError(f"register: {name_of(cls)} is built in")
    tag = TAG + (name or name_of(cls))
    if to_state is None and from_state is None:
        codec = _default_codec(tag, cls)
    elif callable(to_state) and callable(from_state):
        codec = Codec(tag, to_state, from_state)
    else:
        raise InvalidArgumentError(f"register: {name_of(cls)} needs both to_state and from_state")
    for other in [other for other, theirs in BY_CLASS.items() if theirs.tag == codec.tag]:
        del BY_CLASS[other]
    BY_CLASS[cls] = BY_TAG[codec.tag] = codec
    return cls
