"""Instances of classes that both ranks have loaded: dataclasses, named tuples, enums, exceptions and subclasses of the
built-in containers.

One is rebuilt by its built-in base alone, and its attributes go straight into its slots and its __dict__. So none of
its class's own code runs.
"""

import argparse
import builtins
import collections
import copyreg
import dataclasses
import enum
import functools
import importlib
import sys
import traceback
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from typing import Any, Generic, NamedTuple

import numpy as np

from ._codec import Codec, Unfit, expect, module_of

TAG = "object:"

# Classes that are nothing but their attributes, as a dataclass is.
_RECORDS = (
    *(argparse.Namespace, collections.ChainMap, collections.UserDict, collections.UserList, collections.UserString),
    *(traceback.FrameSummary, traceback.TracebackException, np.lib.NumpyVersion),
)
# Slots that refer to the running program, and arrive as None.
_LEFT_BEHIND = {(traceback.FrameSummary, "_code"), (AttributeError, "obj"), (BaseException, "__suppress_context__")}
_PICKLING = ("__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__getnewargs_ex__")
_FAITHFUL_PICKLERS = ("dataclasses", "collections", "enum", "torch.distributed.checkpoint.metadata")
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8


class _Base(NamedTuple):
    """What a built-in type holds beside attributes. It is read and written past any method of a subclass."""

    read: Callable[[Any], Any]
    fill: Callable[[Any, Any], object] | None = None
    """None for an immutable type, whose __new__ takes what was read."""


def _entries(table: Any) -> dict[Any, Any]:
    return dict(dict.items(table))


def _fill_dict(table: Any, entries: Any) -> None:
    dict.update(table, expect(dict, entries))


def _fill_ordered(table: Any, entries: Any) -> None:
    for key, value in expect(dict, entries).items():
        OrderedDict.__setitem__(table, key, value)


def _fill_default(table: Any, content: list[Any]) -> None:
    vars(defaultdict)["default_factory"].__set__(table, content[0])
    _fill_dict(table, content[1])


def _items(base: Any) -> Callable[[Any], list[Any]]:
    return lambda container: list(base.__iter__(container))


_ARGS = vars(BaseException)["args"]
_EXCEPTION = _Base(_ARGS.__get__, lambda error, args: _ARGS.__set__(error, expect(tuple, args)))
_BASES: dict[type, _Base] = {
    object: _Base(lambda _: None, lambda *_: None),
    types.SimpleNamespace: _Base(lambda _: None, lambda *_: None),
    dict: _Base(_entries, _fill_dict),
    OrderedDict: _Base(lambda table: dict(OrderedDict.items(table)), _fill_ordered),
    defaultdict: _Base(lambda table: [table.default_factory, _entries(table)], _fill_default),
    list: _Base(_items(list), lambda empty, items: list.extend(empty, expect(list, items))),
    set: _Base(_items(set), lambda empty, items: set.update(empty, expect(list, items))),
    deque: _Base(
        lambda queue: [_items(deque)(queue), queue.maxlen],
        lambda empty, content: deque.__init__(empty, expect(list, content[0]), content[1]),
    ),
    bytearray: _Base(lambda data: b"".join([data]), lambda empty, data: bytearray.extend(empty, expect(bytes, data))),
    tuple: _Base(lambda items: tuple(tuple.__iter__(items))),
    frozenset: _Base(lambda items: frozenset(frozenset.__iter__(items))),
    bytes: _Base(lambda data: b"".join([data])),
    str: _Base(str.__str__),
    int: _Base(int.__int__),
    float: _Base(float.__float__),
}


def _is_written_in_python(cls: type) -> bool:
    """Otherwise its instances may hold what no attribute shows."""
    is_heap_type = cls.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE
    return is_heap_type and not isinstance(vars(cls).get("__new__"), types.BuiltinFunctionType)


def _base_of(cls: Any) -> Any:
    while _is_written_in_python(cls) and cls not in _BASES:
        cls = cls.__base__
    return cls


class _Attributes:
    """Those of one class's instances."""

    def __init__(self, cls: type) -> None:
        self.slots: dict[str, Any] = {}
        self.left_behind: list[Any] = []
        self.dict: Any = None
        for owner in reversed(cls.__mro__):
            for name, member in vars(owner).items():
                is_slot = isinstance(member, types.MemberDescriptorType) and member.__objclass__ is owner
                if name == "__dict__" and (is_slot or isinstance(member, types.GetSetDescriptorType)):
                    self.dict = member
                elif (owner, name) in _LEFT_BEHIND:
                    self.left_behind += [member] if _is_written_in_python(owner) else []
                elif (is_slot and owner not in _BASES and name != "__weakref__") or (
                    owner is OSError and name == "characters_written"
                ):
                    self.slots[name] = member

    def read(self, value: Any) -> dict[str, Any] | None:
        """None for a dict that is its own __dict__."""
        own: dict[str, Any] = self.dict.__get__(value) if self.dict else {}
        if own is value:
            return None
        if not self.slots and "__orig_class__" not in own:
            return own
        attributes = {}
        for name, slot in self.slots.items():
            try:
                held = slot.__get__(value)
            except AttributeError:
                continue
            # A built-in exception shows None for a field that is not set, and prints otherwise once it is.
            if held is not None or slot.__objclass__.__module__ != "builtins":
                attributes[name] = held
        attributes.update(own)
        attributes.pop("__orig_class__", None)  # a note of typing's on how a generic class was subscripted
        return attributes

    def write(self, value: Any, attributes: dict[str, Any] | None) -> None:
        if attributes is None:
            self.dict.__set__(value, value)
            return
        for slot in self.left_behind:
            slot.__set__(value, None)
        if type(attributes) is not dict:
            raise TypeError("its attributes are no dict")
        for name, held in attributes.items():
            if name in self.slots:
                self.slots[name].__set__(value, held)
            elif self.dict:
                self.dict.__get__(value)[name] = held
            else:
                raise AttributeError(f"it has no slot {name!r} here")


def _record_codec(tag: str, cls: type, base: Any) -> Codec:
    attributes, shell = _Attributes(cls), functools.partial(base.__new__, cls)
    if base is object and attributes.dict and not attributes.slots and Generic not in cls.__mro__:
        return Codec(tag, attributes.dict.__get__, attributes.dict.__set__, shell)  # as fast as they come
    return Codec(tag, attributes.read, attributes.write, shell)


def _subclass_codec(tag: str, cls: type, base: Any, content: _Base) -> Codec:
    attributes = _Attributes(cls)
    if base is tuple and not attributes.dict:
        return _tuple_codec(tag, cls)

    def to_state(value: Any) -> list[Any]:
        return [content.read(value), attributes.read(value)]

    def fill(value: Any, state: list[Any]) -> Any:
        if content.fill:
            content.fill(value, state[0])
        attributes.write(value, state[1])
        return value

    if content.fill:
        return Codec(tag, to_state, fill, functools.partial(base.__new__, cls))
    return Codec(tag, to_state, lambda state: fill(base.__new__(cls, expect(base, state[0])), state))


def _tuple_codec(tag: str, cls: Any) -> Codec:
    length = len(cls._fields) if hasattr(cls, "_fields") else None

    def build(items: tuple[Any, ...]) -> Any:
        if type(items) is not tuple or length not in (None, len(items)):
            raise TypeError("its state is no tuple of its fields")
        return tuple.__new__(cls, items)

    return Codec(tag, tuple if cls.__iter__ is tuple.__iter__ else _BASES[tuple].read, build)


def _group_codec(tag: str, cls: type, base: Any) -> Codec:
    """An exception group's message and members can be set only by its __new__."""
    attributes = _Attributes(cls)
    fixed = [attributes.slots.pop(name) for name in ("message", "exceptions")]

    def build(state: list[Any]) -> Any:
        group = base.__new__(cls, state[0], expect(tuple, state[1]))
        _ARGS.__set__(group, expect(tuple, state[2]))
        attributes.write(group, state[3])
        return group

    return Codec(
        tag, lambda group: [*(slot.__get__(group) for slot in fixed), group.args, attributes.read(group)], build
    )


def _enum_codec(tag: str, cls: Any) -> Codec:
    """A member goes by its name, and a combination of flags by its value."""

    def to_state(member: Any) -> Any:
        if cls._member_map_.get(member._name_) is member:
            return member._name_
        if not issubclass(cls, enum.Flag):
            raise ValueError("it is no member of its class")
        return member._value_

    def build(state: Any) -> Any:
        if isinstance(state, str) or not issubclass(cls, enum.Flag):
            return cls._member_map_[state]
        if expect(int, state) in cls._value2member_map_:
            return cls._value2member_map_[state]
        combine = next(
            vars(each)["_missing_"] for each in cls.__mro__ if each.__module__ == "enum" and "_missing_" in vars(each)
        )
        return combine.__func__(cls, state)

    return Codec(tag, to_state, build)


def _fields_of(cls: Any) -> list[str]:
    """Both ranks must have the same. Only in a tuple does their order matter."""
    if dataclasses.is_dataclass(cls):
        return sorted(field.name for field in dataclasses.fields(cls))
    return list(getattr(cls, "_fields", getattr(cls, "__match_args__", ()))) if issubclass(cls, tuple) else []


def has_own_pickling(cls: type) -> bool:
    """Whether pickle might give other attributes than the sender's, such as none for a cache."""
    return cls in copyreg.dispatch_table or any(
        getattr(method, "__module__", "dataclasses") not in _FAITHFUL_PICKLERS
        for owner in cls.__mro__
        if _is_written_in_python(owner)
        for method in map(vars(owner).get, _PICKLING)
    )


def _codec(tag: str, cls: Any) -> Codec | None:
    base = _base_of(cls)
    if issubclass(cls, enum.Enum):
        return _enum_codec(tag, cls)
    if base is cls and cls.__base__ is tuple and "n_sequence_fields" in vars(cls):  # a named tuple that is written in C
        return Codec(tag, lambda items: items.__reduce__()[1], lambda state: cls(expect(tuple, state[0]), state[1]))
    if issubclass(base, getattr(builtins, "BaseExceptionGroup", ())):
        return _group_codec(tag, cls, base)
    if issubclass(base, BaseException) and vars(builtins).get(base.__name__) is base:
        return _subclass_codec(tag, cls, base, _EXCEPTION)
    if base is types.SimpleNamespace or (
        base is object and (dataclasses.is_dataclass(cls) or issubclass(cls, _RECORDS))
    ):
        return _record_codec(tag, cls, base)
    is_subclass = base in _BASES and base is not object and base is not cls
    return _subclass_codec(tag, cls, base, _BASES[base]) if is_subclass else None


@functools.lru_cache(maxsize=1024)
def codec_of(cls: Any) -> Codec | None:
    """None for a class of any other kind."""
    fields = ",".join(_fields_of(cls))
    return _codec(TAG + path_of(cls) + (f"({fields})" if fields else ""), cls)


def is_record(cls: type) -> bool:
    """A dataclass or a named tuple that is nothing else."""
    base = _base_of(cls)
    return dataclasses.is_dataclass(cls) if base is object else base is tuple and hasattr(cls, "_fields")


def path_of(cls: type) -> str:
    return f"{module_of(cls)}:{cls.__qualname__}"


def find(path: str, *, may_import: bool = False) -> type | None:
    """Looks into dicts alone, as a module's __getattr__ may import."""
    module, _, names = path.partition(":")
    found: Any = importlib.import_module(module) if may_import else sys.modules.get(module)
    for name in names.split("."):
        if not issubclass(type(found), types.ModuleType | type):
            return None
        found = object.__getattribute__(found, "__dict__").get(name)
    return found if issubclass(type(found), type) else None


def can_be_found(cls: type) -> bool:
    return find(path_of(cls)) is cls


def loaded(path: str, *, may_import: bool) -> type:
    try:
        cls = find(path) or find(path, may_import=may_import)
    except ImportError:
        cls = None
    if cls is None:
        name, module = path.replace(":", "."), path.partition(":")[0]
        raise Unfit(f"is of type {name}, which is not loaded here; import {module} before the call, on all ranks")
    return cls


def name_in(tag: str) -> str:
    return tag.removeprefix(TAG).partition("(")[0].replace(":", ".")


def codec_of_tag(tag: str, *, may_import: bool) -> Codec:
    path, _, fields = tag.removeprefix(TAG).partition("(")
    name = name_in(tag)
    codec = codec_of(loaded(path, may_import=may_import))
    if codec is None:
        raise Unfit(f"is of type {name}, which is no class of plain data here; run the same code on all ranks")
    if (own := codec.tag.partition("(")[2]) != fields:
        raise Unfit(f"is of type {name}, whose fields are ({fields[:-1]}) on the sender but ({own[:-1]}) here")
    return codec
