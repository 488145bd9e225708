"""Random rules, and what they make of the requests of every other family, by way of ACL DRYRUN."""

from differential.families import bitmaps, generic, geo, hashes, hyperloglog, lists, sets, streams, strings, zsets
from differential.grammar import Draw, Family, Step, Template
from differential.tokens import COMMON, mostly, one_of

_CATEGORIES = "all keyspace read write set sortedset list hash string stream pubsub admin fast slow dangerous READ"
_COMMANDS = "get set SET del lpush sort zadd publish subscribe config config|get object object|encoding xinfo select"
_KEYS = ["*", "str*", "list?", "set[01]", "*0", "*1", "[hz]*", "stream*", "none", ""]
_HASH = "ca978112ca1bbdcafac231b39a23dc4da786eff8147c4e72b9807785afee48bb"

_permission = mostly(
    mostly(
        one_of(*[f"{sign}@{name}" for sign in "++-" for name in _CATEGORIES.split()], *["+@all"] * 8),
        one_of(*[sign + name for sign in "+-" for name in _COMMANDS.split()], "+select|0", "+get|str0", "nocommands"),
        0.4,
    ),
    one_of(
        *[access + pattern for access in ("~", "%R~", "%W~", "%rw~") for pattern in _KEYS[1:]],
        *["~*", "%R~*", "allkeys", "resetkeys", "resetkeys", "&a*", "&b", "&*", "allchannels", "resetchannels"],
    ),
    0.6,
)
_account = one_of(
    "on", "off", "nopass", "resetpass", ">a", ">b", "<a", f"#{_HASH}", f"!{_HASH}", "reset", "clearselectors"
)
_bad = one_of(
    "", "x", "+nope", "-@nope", "%~a", "%X~a", "%R", "#ab", "(", ")", "(on)", "+get|", "-get|a", "+config|get|x"
)
_TOKENS = COMMON | {
    "user": one_of("ann", "ann", "ann", "bob"),
    "rule": mostly(mostly(_permission, _account, 0.12), _bad, 0.02),
    "selector": lambda draw: b"(" + b" ".join(_permission(draw) for _ in range(draw.below(6))) + b")",
    "channel": one_of("a", "ab", "a*", "b", "c", "*"),
}
_REQUESTS = [
    template
    for module in (bitmaps, generic, geo, hashes, hyperloglog, lists, sets, streams, strings, zsets)
    for template in module.FAMILY.templates
]


class _DryRun(Template):
    def generate(self, draw: Draw) -> Step:
        (prefix,) = super().generate(draw)
        template = draw.choice(_REQUESTS)
        # With a wrong count of keys, Redis checks no key at all, and keelkv those that it can find.
        was_fixed, template.is_fixed = template.is_fixed, True
        requests = template.generate(draw)
        template.is_fixed = was_fixed
        return [prefix + request for request in requests]


FAMILY = Family(
    _TOKENS,
    {
        4: "!ACL SETUSER $user {$rule} [$selector] ; ACL GETUSER ann",
        1: """
            !ACL <LIST|USERS|GETUSER $user|GETUSER nobody|WHOAMI>
            !ACL DRYRUN $user <PUBLISH|SPUBLISH> $channel $value
            !ACL DRYRUN $user <SUBSCRIBE|PSUBSCRIBE|SSUBSCRIBE|UNSUBSCRIBE|SUNSUBSCRIBE> {$channel}
            !ACL DRYRUN $user <SELECT <0|1>|CONFIG <GET|SET a> b|PING|AUTH a|WATCH {$key}>
        """,
    },
)
FAMILY.setup.append(Template("!ACL SETUSER ann ; ACL SETUSER bob", _TOKENS))
FAMILY.templates += [_DryRun("!ACL DRYRUN $user", _TOKENS)] * 30
