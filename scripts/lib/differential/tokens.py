"""The values that more than one family draws."""

from differential.grammar import Draw, Token

I64_MAX = 2**63 - 1
# Absolute deadlines lie just after this (the year 2100), so they can be compared exactly.
FAR_SECONDS = 4_102_444_800

BAD_INTEGERS = ["", "x", "1.0", " 1", "1 ", "+1", "01", "-0", "0x10", "1e2", I64_MAX + 1, -I64_MAX - 2]
BIG_INTEGERS = [I64_MAX, I64_MAX - 1, -I64_MAX, -I64_MAX - 1, 2**31 - 1, 2**31, -(2**31) - 1, 2**32, 2**62]
EDGE_FLOATS = [
    *["inf", "+inf", "-inf", "Infinity", "nan", "-nan", "-0", "0.0", ".5", "5.", "+3", "1e3", "1E-3", "0x10", "0x1p-2"],
    *[
        "",
        " 1",
        "1 ",
        "x",
        "1e",
        "1,5",
        "1e308",
        "-1e308",
        "1e309",
        "1e-320",
        "1e-400",
        "1e5000",
        "1e17",
        "1e21",
        "1e-7",
    ],
    *["9007199254740993", "4503599627370497.5", "123456789012345678901234567890", I64_MAX, -I64_MAX - 1],
]


def one_of(*values: object) -> Token:
    choices = [value if isinstance(value, bytes) else str(value).encode() for value in values]
    return lambda draw: choices[draw.below(len(choices))]


def between(low: int, high: int) -> Token:
    return lambda draw: b"%d" % (low + draw.below(high - low + 1))


def mostly(usual: Token, rare: Token, rate: float = 0.1) -> Token:
    return lambda draw: rare(draw) if draw.random() < rate else usual(draw)


def keys(prefix: str, others: Token | None = None) -> Token:
    """Keys that usually hold the type that the prefix names."""
    return mostly(one_of(*[f"{prefix}{n}" for n in (0, 0, 0, 1, 1, 2)]), others or any_key, 0.05)


def _duration_seconds(draw: Draw) -> int:
    """Far from every other duration in the episode, so that GT and LT do not depend on when commands ran."""
    while (seconds := 1000 * (1 + draw.below(100_000))) in draw.used_durations:
        pass
    draw.used_durations.add(seconds)
    return seconds


def _member(draw: Draw) -> bytes:
    return b"m%d" % draw.below(draw.member_range)


def _index(draw: Draw) -> bytes:
    reach = draw.choice([3, 8, draw.member_range])
    return b"%d" % (draw.below(2 * reach + 1) - reach)


def _decimal(draw: Draw) -> bytes:
    return b"%.*f" % (draw.choice([0, 1, 1, 2, 5, 17]), draw.uniform(-10, 10))


any_key = one_of(
    *[f"{kind}{n}" for kind in ("str", "list", "set", "hash", "zset", "stream") for n in (0, 0, 1)], "none"
)
edge_integer = one_of(*BAD_INTEGERS, *BIG_INTEGERS)
odd_text = one_of(
    *["", " ", "a b", "A", "\r\n", "é", b"\x00", b"a\x00b", b"\xff\xfe", "007", "-0", "1.5", "+1", "1e2"],
    *[127, 128, 4095, -4097, 32767, 32768, 2**23, 2**31, I64_MAX, I64_MAX + 1, -I64_MAX - 1],
    *["x" * length for length in (44, 45, 63, 64, 65, 127, 128, 255, 256, 300)],
)
member = mostly(mostly(_member, between(-3, 9), 0.2), mostly(odd_text, one_of("y" * 4100, "z" * 9000), 0.02), 0.06)
# Each of these is refused or means "already over", so none makes a key expire while an episode runs.
_edge_duration = one_of(0, -1, -5000, I64_MAX, I64_MAX - 1000, -I64_MAX - 1, *BAD_INTEGERS)
_edge_deadline = one_of(0, -1, 1, 1_000_000, 2**46, 2**48 - 1, 2**48, I64_MAX // 1000, *BIG_INTEGERS[:4], *BAD_INTEGERS)

COMMON: dict[str, Token] = {
    "key": any_key,
    "str": keys("str"),
    "list": keys("list"),
    "set": keys("set"),
    "hash": keys("hash"),
    "zset": keys("zset"),
    "stream": keys("stream"),
    "member": member,
    "plain": _member,
    "natural": lambda draw: b"%d" % draw.below(draw.member_range),
    "value": mostly(mostly(one_of("a", "b", "hello"), between(-5, 20), 0.5), mostly(odd_text, _decimal, 0.3), 0.25),
    "int": mostly(between(-10, 10), edge_integer, 0.2),
    "index": mostly(_index, edge_integer, 0.06),
    "count": mostly(one_of(0, 1, 1, 2, 2, 3, 5, 10, 100, 1000), mostly(edge_integer, between(-2, -1), 0.3)),
    # A negative count asks for that many items, so the only huge one is the one that is refused.
    "sample": mostly(one_of(0, 1, 2, 3, 10, 200, -1, -2, -5, -40), one_of(I64_MAX, 2**62, -I64_MAX - 1, *BAD_INTEGERS)),
    "float": mostly(mostly(between(-5, 5), _decimal, 0.5), one_of(*EDGE_FLOATS), 0.12),
    "seconds": mostly(lambda draw: b"%d" % _duration_seconds(draw), _edge_duration),
    "millis": mostly(lambda draw: b"%d000" % _duration_seconds(draw), _edge_duration),
    "at_seconds": mostly(between(FAR_SECONDS, FAR_SECONDS + 3), _edge_deadline),
    "at_millis": mostly(one_of(*[FAR_SECONDS * 1000 + ms for ms in (0, 1, 499, 500, 999, 1000, 2000)]), _edge_deadline),
    "timeout": mostly(one_of(0, 1, "0.5"), one_of(-1, "-0.1", "x", "", "nan", "inf", "1e30", I64_MAX, "0x1")),
    "cursor": mostly(one_of(0), one_of("x", "1.5", " 0", 2**64), 0.04),
    "pattern": one_of(
        *["**", "m*", "m?", "*1", "*1*", "m[0-3]", "m[^1]*", "m[3-0]", "s*", "[hl]*0", "?", "", "none", "m1", "str0"],
        *["\\m1", "m[", "m[1", "m[]", "m[\\1]", "m\\", "[a-", "*?*?*?", "M*", "[^]"],
    ),
}

TTL_OPTIONS = "EX $seconds|PX $millis|EXAT $at_seconds|PXAT $at_millis"
SCAN_OPTIONS = "$cursor [MATCH $pattern] [COUNT $count]"
