"""A client that keeps every detail of a reply, so that two servers can be compared exactly."""

import socket
from collections.abc import Sequence
from typing import TypeAlias

Command: TypeAlias = list[bytes]
# A scalar is its type byte and content, such as b":1" or b"$text". An aggregate is (type byte, *items).
Reply: TypeAlias = bytes | tuple["Reply", ...]

_END = b"end-of-pipeline-5f0c9a"
_END_REPLY = b"$%d\r\n%s\r\n" % (len(_END), _END)


def encode(command: Sequence[bytes]) -> bytes:
    return b"*%d\r\n" % len(command) + b"".join([b"$%d\r\n%s\r\n" % (len(arg), arg) for arg in command])


def _decode_at(data: bytes, start: int) -> tuple[Reply, int]:
    end = data.index(b"\r\n", start)
    kind = data[start : start + 1]
    if kind not in b"$=!*%~>":
        return data[start:end], end + 2
    length = int(data[start + 1 : end])
    position = end + 2
    if length < 0:
        return b"_" + kind, position
    if kind in b"$=!":
        return kind + data[position : position + length], position + length + 2
    parts: list[Reply] = [kind]
    for _ in range(length * 2 if kind == b"%" else length):
        item, position = _decode_at(data, position)
        parts.append(item)
    return tuple(parts), position


def decode(data: bytes) -> list[Reply]:
    """All the replies in `data`. Raises ValueError if it is malformed."""
    replies = []
    position = 0
    while position < len(data):
        reply, position = _decode_at(data, position)
        replies.append(reply)
    return replies


def items(reply: Reply) -> tuple[Reply, ...]:
    """The items of an aggregate; none for a scalar."""
    return reply[1:] if isinstance(reply, tuple) else ()


def content(reply: Reply) -> bytes:
    """A scalar without its type byte; empty for an aggregate."""
    return reply[1:] if isinstance(reply, bytes) else b""


def pairs(reply: Reply) -> list[tuple[Reply, Reply]]:
    """The entries of a map, or of an array that stands for one."""
    return list(zip(items(reply)[::2], items(reply)[1::2], strict=False))


def is_error(reply: Reply) -> bool:
    return reply[:1] == b"-"


class Connection:
    """One connection. A broken or silent one raises OSError."""

    def __init__(self, port: int, timeout: float = 20) -> None:
        self._socket = socket.create_connection(("127.0.0.1", port), timeout)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def close(self) -> None:
        self._socket.close()

    def send(self, requests: bytes) -> None:
        """Sends encoded requests, which must not leave a MULTI open."""
        self._socket.sendall(requests + encode([b"ECHO", _END]))

    def receive(self) -> bytes:
        """The undecoded replies to one `send`. An echo marks their end, so even malformed ones are read whole."""
        data = bytearray()
        while not data.endswith(_END_REPLY):
            chunk = self._socket.recv(1 << 16)
            if not chunk:
                raise ConnectionError("the server closed the connection")
            data += chunk
        return bytes(data[: -len(_END_REPLY)])

    def pipeline(self, commands: Sequence[Command]) -> list[Reply]:
        self.send(b"".join(map(encode, commands)))
        return decode(self.receive())

    def call(self, *args: bytes | str) -> Reply:
        (reply,) = self.pipeline([[arg.encode() if isinstance(arg, str) else arg for arg in args]])
        return reply
