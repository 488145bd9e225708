"""Prints each distinct difference once, with the fewest commands that still show it."""

import time
from collections import Counter

from differential.compare import shape
from differential.grammar import Step
from differential.pair import Difference
from differential.rig import BROKEN, DATA, REPLICA, Rig
from harness.resp import Command, Reply, items

_SHRINK_SECONDS = 3
_LINE_LENGTH = 300


def _quote(arg: bytes) -> str:
    if len(arg) > 40 and arg == arg[:1] * len(arg):
        return f"<{_quote(arg[:1])}*{len(arg)}>"
    text = arg.decode("latin-1").encode("unicode_escape").decode()
    return text if text and " " not in text and "\\" not in text else f'"{text}"'


def _show_command(command: Command) -> str:
    line = " ".join(map(_quote, command))
    return line if len(line) <= _LINE_LENGTH else f"{line[:_LINE_LENGTH]}... ({len(command)} words)"


def _show_reply(reply: Reply) -> str:
    if isinstance(reply, tuple):
        return f"{_show_reply(reply[0])}[{' '.join(map(_show_reply, items(reply)))}]"
    return "$" + _quote(reply[1:]) if reply[:1] == b"$" else repr(reply)[2:-1]


def _show_replies(expected: Reply, actual: Reply) -> list[str]:
    """Long replies are cut to the part where they start to differ."""
    texts = _show_reply(expected), _show_reply(actual)
    common = next((at for at, (a, b) in enumerate(zip(*texts, strict=False)) if a != b), min(map(len, texts)))
    start = max(0, common - _LINE_LENGTH // 2) if max(map(len, texts)) > _LINE_LENGTH else 0
    return [("..." if start else "") + text[start : start + _LINE_LENGTH] for text in texts]


def _kind(difference: Difference) -> tuple[object, ...]:
    name = difference.command[0].upper() if difference.command else b""
    return (name, shape(difference.expected), shape(difference.actual), difference.note)


class Report:
    def __init__(self, rig: Rig) -> None:
        self._rig = rig
        self._seen: Counter[tuple[object, ...]] = Counter()
        self._printed: set[tuple[object, ...]] = set()

    @property
    def distinct(self) -> int:
        return len(self._printed)

    @property
    def total(self) -> int:
        return self._seen.total()

    def add(self, difference: Difference, steps: list[Step], protocol: int, origin: str) -> None:
        kind = _kind(difference)
        self._seen[kind] += 1
        # These do not name the command at fault, so a few more of them are worth shrinking.
        is_indirect = difference.note in (DATA, REPLICA, BROKEN)
        if self._seen[kind] > (5 if is_indirect else 1):
            return
        steps, shrunk = self._shrink(steps, protocol, kind)
        identity = (*kind, steps[-1][-1][0].upper()) if is_indirect and steps else kind
        if identity in self._printed:
            return
        self._printed.add(identity)
        notes = [f"RESP{protocol}", origin, difference.note, "" if shrunk else "did not happen again"]
        print(f"\n#{self.distinct} ({', '.join(filter(None, notes))})")
        difference = shrunk or difference
        commands = [command for step in steps for command in step] if shrunk else []
        if len(commands) > 25:
            print(f"    ... {len(commands) - 25} commands")
        for command in commands[-25:]:
            if command is not difference.command or command is not commands[-1]:
                print("   ", _show_command(command))
        if difference.note == BROKEN and isinstance(difference.actual, bytes):
            print("  !", difference.actual.decode(), flush=True)
            return
        expected, actual = _show_replies(difference.expected, difference.actual)
        print(f"  > {_show_command(difference.command)}\n    redis:  {expected}\n    tested: {actual}", flush=True)

    def _shrink(
        self, steps: list[Step], protocol: int, kind: tuple[object, ...]
    ) -> tuple[list[Step], Difference | None]:
        """Drops ever smaller runs of steps for as long as a difference of this kind remains."""

        def replay(candidate: list[Step]) -> Difference | None:
            return next((found for found in self._rig.play(candidate, protocol) if _kind(found) == kind), None)

        compared = self._rig.compared
        deadline = time.monotonic() + _SHRINK_SECONDS
        best = replay(steps)
        size = len(steps) // 2
        while best and size:
            end = len(steps)
            while end > 0 and time.monotonic() < deadline:
                candidate = steps[: max(0, end - size)] + steps[end:]
                if found := replay(candidate):
                    steps, best = candidate, found
                end -= size
            size //= 2
        self._rig.compared = compared
        return steps, best
