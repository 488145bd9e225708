"""COMMAND INFO says of each command what Redis says, apart from the prose notes in key specs."""
# needs: nothing

import os
import sys

from harness.resp import Reply, content, items, pairs
from harness.servers import Server, peer_tool

FIELDS = ("arity", "flags", "first key", "last key", "key step", "ACL categories", "tips", "key specs")


def without_notes(key_spec: Reply) -> Reply:
    return (b"*", *[part for pair in pairs(key_spec) if pair[0] != b"$notes" for part in pair])


def describe(entries: Reply) -> dict[str, tuple[Reply, ...]]:
    """The fields of each command and subcommand."""
    commands = {}
    for name, *fields, key_specs, subcommands in map(items, items(entries)):
        commands[content(name).decode()] = (*fields, (b"*", *map(without_notes, items(key_specs))))
        commands |= describe(subcommands)
    return commands


def show(reply: Reply) -> str:
    return f"[{' '.join(map(show, items(reply)))}]" if isinstance(reply, tuple) else content(reply).decode()


def commands_of(binary: str) -> dict[str, tuple[Reply, ...]]:
    with Server(binary, "--save", "", "--appendonly", "no") as server:
        return describe(server.call("COMMAND"))


expected, actual = commands_of(peer_tool("redis", "redis-server")), commands_of(os.environ["KEELKV_BIN"])
shared = sorted(expected.keys() & actual.keys())
differences = [
    f"{name}, {field}:\n  redis:  {show(theirs)}\n  keelkv: {show(ours)}"
    for name in shared
    for field, theirs, ours in zip(FIELDS, expected[name], actual[name], strict=True)
    if theirs != ours
]
print(*differences, f"{len(shared)} commands compared, {len(differences)} differences", sep="\n")
sys.exit(1 if differences or not shared else 0)
