"""Connections to the reference and to the server under test, used in step."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from differential.compare import agree
from harness.resp import Command, Connection, Reply, decode, encode, is_error, items


@dataclass
class Difference(Exception):
    command: Command
    expected: Reply
    actual: Reply
    note: str = ""


class Pair:
    def __init__(self, reference: Connection, tested: Connection, read_only: set[bytes]) -> None:
        self.reference = reference
        self.tested = tested
        self.started = time.monotonic()
        self.compared = 0
        # Differences that left the data alone, so that the episode can go on.
        self.harmless: list[Difference] = []
        self._read_only = read_only

    def run(self, commands: Sequence[Command]) -> None:
        """Runs the commands on both servers. Raises a Difference after which their data may differ."""
        if not commands:
            return
        requests = b"".join(map(encode, commands))
        self.reference.send(requests)
        self.tested.send(requests)
        expected_bytes, actual_bytes = self.reference.receive(), self.tested.receive()
        if expected_bytes == actual_bytes:
            self.compared += len(commands)
            return
        queued: list[Command] = []
        # With strict, a missing or extra reply raises ValueError, as a malformed one does.
        for command, expected, actual in zip(commands, decode(expected_bytes), decode(actual_bytes), strict=True):
            self.compared += 1
            if command[0] == b"EXEC" and len(items(expected)) == len(items(actual)) == len(queued) > 0:
                for inner in zip(queued, items(expected), items(actual), strict=True):
                    self.check(*inner)
            else:
                self.check(command, expected, actual)
            if expected == b"+QUEUED":
                queued.append(command)
            elif command[0] in (b"EXEC", b"DISCARD"):
                queued.clear()

    def check(self, command: Command, expected: Reply, actual: Reply) -> None:
        if not agree(command, expected, actual, int((time.monotonic() - self.started) * 1000) + 2):
            self.differ(Difference(command, expected, actual))

    def differ(self, difference: Difference) -> None:
        both_refused = is_error(difference.expected) and is_error(difference.actual)
        if not (both_refused or difference.command[0].upper() in self._read_only):
            raise difference
        self.harmless.append(difference)
