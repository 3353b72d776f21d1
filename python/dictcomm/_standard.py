"""The value types of the standard library. Their modules are imported here, so that no arrival has to."""

import array
import datetime
import decimal
import fractions
import functools
import operator
import os
import pathlib
import sys
import uuid
import zoneinfo
from collections import Counter, OrderedDict, defaultdict, deque
from typing import Any

from ._codec import Codec, Unfit, expect

_FACTORIES = (None, int, float, list, set, dict)
_PATHS = (pathlib.PurePosixPath, pathlib.PureWindowsPath, pathlib.PosixPath)
_SAFETIES = {safety.value: safety for safety in uuid.SafeUUID}
_CONSTANTS = (Ellipsis, NotImplemented)


def _fill_ordered(ordered: OrderedDict[Any, Any], state: list[dict[Any, Any]]) -> None:
    ordered.update(expect(dict, state[0]))
    vars(ordered).update(expect(dict, state[1]))  # a state_dict has _metadata


def _default_state(table: defaultdict[Any, Any]) -> list[Any]:
    factory = table.default_factory
    return [_FACTORIES.index(factory) if factory in _FACTORIES else factory, dict(table)]


def _fill_default(table: defaultdict[Any, Any], state: list[Any]) -> None:
    table.default_factory = _FACTORIES[state[0]] if isinstance(state[0], int) else expect(type, state[0])
    table.update(expect(dict, state[1]))


def _fields_codec(cls: Any, *fields: str) -> Codec:
    return Codec(cls.__name__, operator.attrgetter(*fields), lambda state: cls(*state), state_type=tuple)


def _clock_codec(cls: Any, *date_fields: str) -> Codec:
    fields = (*date_fields, "hour", "minute", "second", "microsecond", "tzinfo")
    fold = len(fields)

    def build(state: tuple[Any, ...]) -> Any:
        return cls(*state[:fold], fold=state[fold]) if state[fold] else cls(*state[:fold])  # a keyword is slow

    return Codec(cls.__name__, operator.attrgetter(*fields, "fold"), build, state_type=tuple)


def _uuid(state: tuple[bytes, int | None]) -> uuid.UUID:
    """As its __setstate__, in a fraction of the time."""
    data, safety = state
    if type(data) is not bytes or len(data) != 16:
        raise ValueError("it does not have 16 bytes")
    name = object.__new__(uuid.UUID)
    object.__setattr__(name, "int", int.from_bytes(data, "big"))
    object.__setattr__(name, "is_safe", _SAFETIES[safety])
    return name


def _zone_key(zone: zoneinfo.ZoneInfo) -> str:
    if not zone.key:
        raise ValueError("it was read from a file, and has no key")
    return zone.key


def _zone(key: str) -> zoneinfo.ZoneInfo:
    """Where the system has no such zone, ZoneInfo would import a part of the package tzdata."""
    package = ".".join(["tzdata", "zoneinfo", *key.split("/")[:-1]])
    if package in sys.modules or any(os.path.isfile(os.path.join(folder, key)) for folder in zoneinfo.TZPATH):
        return zoneinfo.ZoneInfo(key)
    raise Unfit(f"is the time zone {key!r}, which this system lacks; make ZoneInfo({key!r}) here before the call")


_PATH = Codec(
    "path", lambda path: [_PATHS.index(type(path)), str(path)], lambda state: _PATHS[state[0]](expect(str, state[1]))
)
_CONSTANT = Codec("constant", lambda constant: int(constant is NotImplemented), _CONSTANTS.__getitem__)

FIXED: dict[type, Codec] = {
    int: Codec(
        "int",
        lambda number: number.to_bytes(number.bit_length() // 8 + 1, "little", signed=True),
        functools.partial(int.from_bytes, byteorder="little", signed=True),
        state_type=bytes,
    ),
    complex: Codec(
        "complex", lambda number: [number.real, number.imag], lambda parts: complex(*parts), state_type=list
    ),
    bytearray: Codec("bytearray", bytes, bytearray, state_type=bytes),
    set: Codec("set", list, set.update, set, state_type=list),
    frozenset: Codec("frozenset", list, frozenset, state_type=list),
    OrderedDict: Codec("OrderedDict", lambda ordered: [dict(ordered), vars(ordered)], _fill_ordered, OrderedDict),
    Counter: Codec("Counter", dict, dict.update, Counter, state_type=dict),
}
"""Those for which a program cannot register functions of its own."""

DEFAULTDICT = Codec("defaultdict", _default_state, _fill_default, defaultdict, is_by_type=False)

BY_TYPE: dict[type, Codec] = {
    **FIXED,
    **dict.fromkeys(_PATHS, _PATH),
    **dict.fromkeys(map(type, _CONSTANTS), _CONSTANT),
    deque: Codec(
        "deque",
        lambda queue: [list(queue), queue.maxlen],
        lambda empty, state: empty.__init__(expect(list, state[0]), state[1]),
        deque,
    ),
    array.array: Codec(
        "array",
        lambda items: [items.typecode, items.tobytes()],
        lambda state: array.array(state[0], expect(bytes, state[1])),
    ),
    range: _fields_codec(range, "start", "stop", "step"),
    slice: _fields_codec(slice, "start", "stop", "step"),
    datetime.date: Codec("date", datetime.date.toordinal, datetime.date.fromordinal),
    datetime.time: _clock_codec(datetime.time),
    datetime.datetime: _clock_codec(datetime.datetime, "year", "month", "day"),
    datetime.timedelta: _fields_codec(datetime.timedelta, "days", "seconds", "microseconds"),
    datetime.timezone: Codec(
        "timezone", lambda zone: zone.__getinitargs__(), lambda state: datetime.timezone(*state), state_type=tuple
    ),
    zoneinfo.ZoneInfo: Codec("ZoneInfo", _zone_key, _zone),
    decimal.Decimal: Codec("Decimal", str, decimal.Decimal, state_type=str),
    fractions.Fraction: Codec(
        "Fraction",
        fractions.Fraction.as_integer_ratio,
        lambda state: fractions.Fraction(expect(int, state[0]), expect(int, state[1])),
    ),
    uuid.UUID: Codec("UUID", operator.attrgetter("bytes", "is_safe._value_"), _uuid),
}

CODECS = (*BY_TYPE.values(), DEFAULTDICT)
