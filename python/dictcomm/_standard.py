"""The value types of the standard library. Their modules are imported here, so that no arrival has to."""

import array
import datetime
import decimal
import fractions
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


def _clock_state(time: datetime.time | datetime.datetime) -> list[Any]:
    return [time.hour, time.minute, time.second, time.microsecond, time.tzinfo, time.fold]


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
        lambda data: int.from_bytes(expect(bytes, data), "little", signed=True),
    ),
    complex: Codec("complex", lambda number: [number.real, number.imag], lambda parts: complex(*expect(list, parts))),
    bytearray: Codec("bytearray", bytes, lambda data: bytearray(expect(bytes, data))),
    set: Codec("set", list, lambda empty, items: empty.update(expect(list, items)), set),
    frozenset: Codec("frozenset", list, lambda items: frozenset(expect(list, items))),
    OrderedDict: Codec("OrderedDict", lambda ordered: [dict(ordered), vars(ordered)], _fill_ordered, OrderedDict),
    Counter: Codec("Counter", dict, lambda empty, counts: dict.update(empty, expect(dict, counts)), Counter),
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
    range: Codec("range", lambda span: [span.start, span.stop, span.step], lambda state: range(*expect(list, state))),
    slice: Codec("slice", lambda span: [span.start, span.stop, span.step], lambda state: slice(*expect(list, state))),
    datetime.date: Codec("date", datetime.date.toordinal, datetime.date.fromordinal),
    datetime.time: Codec("time", _clock_state, lambda state: datetime.time(*expect(list, state)[:5], fold=state[5])),
    datetime.datetime: Codec(
        "datetime",
        lambda time: [time.year, time.month, time.day, *_clock_state(time)],
        lambda state: datetime.datetime(*expect(list, state)[:8], fold=state[8]),
    ),
    datetime.timedelta: Codec(
        "timedelta",
        lambda span: [span.days, span.seconds, span.microseconds],
        lambda state: datetime.timedelta(*expect(list, state)),
    ),
    datetime.timezone: Codec(
        "timezone", lambda zone: zone.__getinitargs__(), lambda state: datetime.timezone(*expect(tuple, state))
    ),
    zoneinfo.ZoneInfo: Codec("ZoneInfo", _zone_key, _zone),
    decimal.Decimal: Codec("Decimal", str, lambda text: decimal.Decimal(expect(str, text))),
    fractions.Fraction: Codec(
        "Fraction",
        lambda number: [number.numerator, number.denominator],
        lambda state: fractions.Fraction(expect(int, state[0]), expect(int, state[1])),
    ),
    uuid.UUID: Codec(
        "UUID",
        lambda name: [name.bytes, name.is_safe.value],
        lambda state: uuid.UUID(bytes=state[0], is_safe=uuid.SafeUUID(state[1])),
    ),
}

CODECS = (*BY_TYPE.values(), DEFAULTDICT)
