"""Checks the templates against the reference's own list of commands and options."""

from differential.episodes import WORDS
from harness.resp import Reply, content, items, pairs
from harness.servers import Server

_GROUPS = b"string bitmap generic list set hash sorted-set geo stream hyperloglog transactions".split()
# Commands about other servers or Redis's internals, and idempotent stream producers, which keelkv lacks.
_LEFT_OUT = set(b"MIGRATE WAIT WAITAOF PFDEBUG PFSELFTEST HELP XCFGSET XIDMPRECORD IDMP IDMPAUTO".split())


def _words(name: bytes, docs: Reply) -> set[bytes]:
    """A command's name, with those of its subcommands and options."""
    name = name.upper().split(b"|")[-1]
    if name in _LEFT_OUT:
        return set()
    fields = dict(pairs(docs))
    words = {name}
    for argument in items(fields.get(b"$arguments", b"")):
        words |= _words(content(dict(pairs(argument)).get(b"$token", b"")), argument)
    for subcommand, subcommand_docs in pairs(fields.get(b"$subcommands", b"")):
        words |= _words(content(subcommand), subcommand_docs)
    return words


def uncovered_words(reference: Server) -> set[bytes]:
    documented: set[bytes] = set()
    for name, docs in pairs(reference.call("COMMAND", "DOCS")):
        if content(dict(pairs(docs))[b"$group"]) in _GROUPS:
            documented |= _words(content(name), docs)
    return {word for word in documented - WORDS if word[:1].isalpha()}
