"""Checks for commands whose replies are random or depend on the clock. Each leaves both servers with the same data."""

import time
from collections import Counter
from collections.abc import Callable
from typing import TypeAlias

from differential.compare import GEO_SEARCHES, upper
from differential.pair import Difference, Pair
from harness.resp import Command, Connection, Reply, content, is_error, items

Probe: TypeAlias = Callable[[Pair, Command], None]


def _leaves(reply: Reply) -> list[Reply]:
    return [leaf for item in items(reply) for leaf in _leaves(item)] if isinstance(reply, tuple) else [reply]


def _rows(reply: Reply, width: int) -> list[tuple[Reply, ...]]:
    leaves = _leaves(reply)
    return [tuple(leaves[at : at + width]) for at in range(0, len(leaves), width)]


def _outline(reply: Reply) -> Reply:
    """The reply without the content of its strings and doubles."""
    if isinstance(reply, tuple):
        return tuple(map(_outline, reply))
    return reply[:1] if reply[:1] in (b"$", b",") else reply


def _check_sample(pair: Pair, command: Command, expected: Reply, population: Reply, width: int) -> Reply:
    """The tested server's reply must have the reference's outline, and be drawn from the population."""
    actual = pair.tested.call(*command)
    is_sound = _outline(expected) == _outline(actual)
    if is_sound and _leaves(expected)[:1] and _leaves(expected)[0][:1] == b"$":
        drawn = Counter(_rows(actual, width))
        may_repeat = len(command) > 2 and command[2].startswith(b"-") and command[0].upper() not in GEO_SEARCHES
        is_sound = drawn.keys() <= set(_rows(population, width)) and (may_repeat or max(drawn.values()) == 1)
    if not is_sound:
        pair.differ(Difference(command, expected, actual, "not a valid random choice"))
    return actual


def _random_members(pair: Pair, command: Command) -> None:
    key = command[1] if len(command) > 1 else b""
    width = 2 if len(command) > 3 else 1
    everything = {
        b"RANDOMKEY": [b"KEYS", b"*"],
        b"SRANDMEMBER": [b"SMEMBERS", key],
        b"HRANDFIELD": [b"HGETALL" if width == 2 else b"HKEYS", key],
        b"ZRANDMEMBER": [b"ZRANGE", key, b"0", b"-1", *[b"WITHSCORES"] * (width - 1)],
    }[command[0].upper()]
    population, expected = pair.reference.pipeline([everything, command])
    _check_sample(pair, command, expected, population, width)


def _pop(pair: Pair, command: Command) -> None:
    """The reference pops from a copy, and then removes what the tested server chose."""
    key = command[1]
    population, _, expected, _ = pair.reference.pipeline(
        [[b"SMEMBERS", key], [b"COPY", key, b"scratch"], [command[0], b"scratch", *command[2:]], [b"DEL", b"scratch"]]
    )
    popped = [
        content(leaf) for leaf in _leaves(_check_sample(pair, command, expected, population, 1)) if leaf[:1] == b"$"
    ]
    if popped:
        pair.reference.call(b"SREM", key, *popped)


def _any_in_area(pair: Pair, command: Command) -> None:
    expected = pair.reference.call(*command)
    if not items(expected):
        pair.check(command, expected, pair.tested.call(*command))
        return
    unlimited = [
        b"1000000" if before == b"COUNT" else arg for before, arg in zip([b"", *upper(command)], command, strict=False)
    ]
    _check_sample(pair, command, expected, pair.reference.call(*unlimited), len(_leaves(items(expected)[0])))


def _scan_all(connection: Connection, command: Command) -> Reply:
    """Everything that a whole iteration returns, sorted and without repeats; or the first reply that is no page."""
    name = command[0].upper()
    at = 1 if name == b"SCAN" else 2
    width = 2 if name == b"ZSCAN" or (name == b"HSCAN" and b"NOVALUES" not in upper(command[3:])) else 1
    found: set[tuple[Reply, ...]] = set()
    request = command
    for _ in range(100_000):
        page = connection.call(*request)
        if len(items(page)) != 2:
            return page
        cursor, batch = items(page)
        found.update(_rows(batch, width))
        if cursor == b"$0":
            return (b"*", *[leaf for row in sorted(found) for leaf in row])
        request = [*command[:at], content(cursor), *command[at + 1 :]]
    return b"-the iteration does not end"


def _scan(pair: Pair, command: Command) -> None:
    pair.check(command, _scan_all(pair.reference, command), _scan_all(pair.tested, command))


def _dump(pair: Pair, command: Command) -> None:
    expected, actual = pair.reference.call(*command), pair.tested.call(*command)
    pair.check(command, _outline(expected), _outline(actual))


def _restore(pair: Pair, command: Command) -> None:
    """`dump-of KEY` stands for a payload: each server restores the one that the other dumped."""
    at = command.index(b"dump-of")
    # ABSTTL is generated next to its time, but belongs after the payload.
    head, tail = command[:3], command[3:at] + command[at + 2 :]
    from_reference, from_tested = (
        content(side.call(b"DUMP", command[at + 1])) for side in (pair.reference, pair.tested)
    )
    pair.check(command, pair.reference.call(*head, from_tested, *tail), pair.tested.call(*head, from_reference, *tail))


def _add_at_present(pair: Pair, command: Command) -> None:
    """The reference is given the id that the tested server chose, which must be the present time."""
    earliest_ms = int(time.time() * 1000) - 1
    actual = pair.tested.call(*command)
    ms = content(actual).split(b"-")[0]
    if is_error(actual) or not ms.isdigit() or not earliest_ms <= int(ms) <= time.time() * 1000 + 1:
        raise Difference(command, b"$%d-0" % earliest_ms, actual, "the id is not the present time")
    pair.check(command, pair.reference.call(*[content(actual) if arg == b"*" else arg for arg in command]), actual)


def _expire_soon(pair: Pair, command: Command) -> None:
    """Waits out a 1 ms deadline, then reads, because counts include what has expired but was not yet noticed."""
    pair.run([command])
    time.sleep(0.003)
    pair.run([[b"EXISTS", command[1]] if command[0] == b"PEXPIRE" else [b"HGET", command[1], command[-1]]])


def probe_for(command: Command) -> Probe | None:
    """The probe that must run this command, if plain comparison will not do."""
    name = command[0].upper()
    match name:
        case b"RANDOMKEY" | b"SRANDMEMBER" | b"HRANDFIELD" | b"ZRANDMEMBER":
            return _random_members
        case b"SCAN" | b"SSCAN" | b"HSCAN" | b"ZSCAN":
            return _scan
        case b"DUMP":
            return _dump
        case b"SPOP" if len(command) > 1:
            return _pop
        case b"RESTORE" if b"dump-of" in command:
            return _restore
        case b"XADD" if b"*" in command:
            return _add_at_present
        case b"PEXPIRE" | b"HPEXPIRE" if command[2:3] == [b"1"]:
            return _expire_soon
    return _any_in_area if name in GEO_SEARCHES and b"ANY" in upper(command) else None
