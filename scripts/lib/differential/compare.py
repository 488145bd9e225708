"""Decides whether two replies to one command agree. They must be identical, except as listed here."""

from collections.abc import Callable, Iterable
from typing import TypeAlias

from differential.tokens import FAR_SECONDS
from harness.resp import Command, Reply, content, items, pairs

# Rewrites the expected reply into a pattern, given how many milliseconds the two servers' clocks may be apart.
_Loosen: TypeAlias = Callable[[Reply, int], object]

GEO_SEARCHES = {b"GEOSEARCH", b"GEORADIUS", b"GEORADIUS_RO", b"GEORADIUSBYMEMBER", b"GEORADIUSBYMEMBER_RO"}
_UNORDERED = {b"KEYS", b"SMEMBERS", b"SINTER", b"SUNION", b"SDIFF", b"HKEYS", b"HVALS"}
_STREAM_TIMES = {b"$idle", b"$inactive", b"$seen-time", b"$active-time"}
_STREAM_INTERNALS = {b"$radix-tree-keys", b"$radix-tree-nodes"}


class _Near:
    """Equals any integer reply within `slack` of `value` that is not negative."""

    def __init__(self, value: int, slack: float) -> None:
        self._value = value
        self._slack = slack

    def __eq__(self, other: object) -> bool:
        if not (isinstance(other, bytes) and other[:1] == b":" and other[1:].isdigit()):
            return False
        return abs(int(other[1:]) - self._value) <= self._slack


def _near(reply: Reply, slack: float) -> object:
    if isinstance(reply, tuple):
        return (reply[0], *[_near(item, slack) for item in items(reply)])
    return _Near(int(reply[1:]), slack) if reply[:1] == b":" and reply[1:].isdigit() else reply


def _deadline(reply: Reply, slack: int, per_second: int) -> object:
    """Deadlines that far ahead were given as absolute times, so they are exact."""
    if isinstance(reply, tuple):
        return (reply[0], *[_deadline(item, slack, per_second) for item in items(reply)])
    return reply if reply[1:].isdigit() and int(reply[1:]) >= FAR_SECONDS * per_second else _near(reply, slack)


def _near_at(row: Reply, index: int, slack: int) -> object:
    if isinstance(row, bytes) or len(items(row)) <= index:
        return row
    return (*row[: index + 1], _near(row[index + 1], slack), *row[index + 2 :])


def _each(reply: Reply, change: Callable[[Reply], object]) -> object:
    return (reply[0], *map(change, items(reply))) if isinstance(reply, tuple) else reply


def _pending(reply: Reply, slack: int) -> object:
    """XPENDING's long form has rows of id, consumer, idle time and count."""
    return _each(reply, lambda row: _near_at(row, 2, slack) if isinstance(row[-1], bytes) else row)


def _claimed(reply: Reply, slack: int) -> object:
    """With CLAIM, XREADGROUP's entries are id, fields, idle time and count."""
    if len(reply) == 5 and isinstance(reply, tuple) and reply[3][:1] == b":":
        return _near_at(reply, 2, slack)
    return _each(reply, lambda item: _claimed(item, slack))


def _stream_info(reply: Reply, slack: int) -> object:
    if not items(reply) or isinstance(items(reply)[0], tuple):
        return _each(reply, lambda item: _stream_info(item, slack))
    pattern: list[object] = [reply[0]]
    for name, value in pairs(reply):
        pattern.append(name)
        if name in _STREAM_TIMES:
            pattern.append(_near(value, slack))
        elif name in _STREAM_INTERNALS:
            pattern.append(_near(value, float("inf")))
        elif name == b"$pending":
            pattern.append(_each(value, lambda row: _near_at(row, len(items(row)) - 2, slack)))
        else:
            pattern.append(_stream_info(value, slack) if name in (b"$groups", b"$consumers") else value)
    return tuple(pattern)


_TIME_DEPENDENT: dict[bytes, _Loosen] = {
    **dict.fromkeys([b"TTL", b"HTTL"], lambda reply, slack: _near(reply, slack // 1000 + 1)),
    **dict.fromkeys([b"PTTL", b"HPTTL"], _near),
    **dict.fromkeys([b"EXPIRETIME", b"HEXPIRETIME"], lambda reply, slack: _deadline(reply, slack // 1000 + 1, 1)),
    **dict.fromkeys([b"PEXPIRETIME", b"HPEXPIRETIME"], lambda reply, slack: _deadline(reply, slack, 1000)),
    b"XPENDING": _pending,
    b"XREADGROUP": _claimed,
    b"XINFO": _stream_info,
}


def upper(command: Command) -> Command:
    return [arg.upper() for arg in command]


def _same_items(expected: Iterable[object], actual: Iterable[object]) -> bool:
    return sorted(map(repr, expected)) == sorted(map(repr, actual))


def agree(command: Command, expected: Reply, actual: Reply, slack_ms: int) -> bool:
    if expected == actual:
        return True
    name = command[0].upper()
    if loosen := _TIME_DEPENDENT.get(name):
        return loosen(expected, slack_ms) == actual
    if isinstance(expected, bytes) or expected[:1] != actual[:1] or len(expected) != len(actual):
        return False
    if name == b"HGETALL":
        return _same_items(pairs(expected), pairs(actual))
    is_unsorted_search = name in GEO_SEARCHES and not {b"ASC", b"DESC", b"COUNT"} & set(upper(command))
    return (name in _UNORDERED or is_unsorted_search) and _same_items(expected, actual)


def shape(reply: Reply) -> bytes:
    """What tells one kind of difference from another: an error's first words, or else the reply's type."""
    if isinstance(reply, tuple):
        return shape(reply[0])
    return content(reply).split(b"'")[0][:40] if reply[:1] == b"-" else reply[:1]
