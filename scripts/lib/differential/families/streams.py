from differential.grammar import Draw, Family
from differential.tokens import BAD_INTEGERS, COMMON, between, mostly, one_of

U64_MAX = 2**64 - 1


def _next_id(draw: Draw) -> bytes:
    draw.stream_clock += draw.below(2)
    return b"%d-*" % draw.stream_clock


def _new_id(draw: Draw) -> bytes:
    draw.stream_clock += 1
    return b"%d%s" % (draw.stream_clock, draw.choice([b"", b"-0", b"-0", b"-1", b"-*"]))


def _known_id(draw: Draw) -> bytes:
    return b"%d%s" % (draw.below(draw.stream_clock + 2), draw.choice([b"", b"-0", b"-0", b"-0", b"-1"]))


def _idle_millis(draw: Draw) -> bytes:
    """Distinct, and far from the thresholds of $min_idle, so that nothing depends on when commands ran."""
    return b"%d" % (10**9 + 10**5 * draw.below(10**6))


_odd_id = one_of(
    "0", "0-0", "0-1", "-", "+", "$", ">", "", "x", "1-", "-1", "1-x", "1-2-3", f"1-{U64_MAX}", U64_MAX + 1
)
_id = mostly(_known_id, mostly(_odd_id, one_of(U64_MAX, f"{U64_MAX}-{U64_MAX}")), 0.05)
_bound = mostly(_id, lambda draw: b"(" + _id(draw), 0.25)

TOKENS = COMMON | {
    "new_id": mostly(mostly(_new_id, _next_id, 0.3), _id, 0.06),
    "next_id": _next_id,
    "id": _id,
    "start": mostly(_bound, one_of("-"), 0.5),
    "end": mostly(_bound, one_of("+"), 0.5),
    "from": mostly(_id, one_of("0", "$", "+"), 0.4),
    "unread": mostly(one_of(">"), mostly(one_of("0"), _id, 0.5), 0.3),
    "group": mostly(one_of("g0", "g0", "g0", "g1"), one_of("none", ""), 0.03),
    "consumer": one_of("alice", "bob", "bob", "carol", ""),
    "min_idle": mostly(one_of(0, 0, 0, 10**8, 10**15), one_of(-1, *BAD_INTEGERS[:3]), 0.05),
    "idle": _idle_millis,
    "past": between(10**9, 10**12),
    "length": mostly(one_of(0, 1, 3, 10, 30, 100, 1000), COMMON["count"]),
    "added": mostly(between(-1, 100), one_of(2**62, *BAD_INTEGERS)),
    "exactness": one_of("=", "~"),
}
REFS = "[KEEPREF|DELREF|ACKED]"
TRIM = "<MAXLEN [$exactness] $length|MINID [$exactness] $id|MAXLEN ~ $length LIMIT $count|MINID ~ $id [LIMIT $count]>"
IDS = "IDS #{$id}"
UNREAD = "STREAMS <$stream $unread|$stream $unread|$stream $stream $unread $unread>"
FROM = "STREAMS <$stream $from|$stream $stream $from $from>"

FAMILY = Family(
    TOKENS,
    {
        8: f"""
            XADD $stream $new_id {{$member $value}}
            XREADGROUP GROUP $group $consumer [COUNT $count] [NOACK|COUNT 2|COUNT 3] {UNREAD}
        """,
        3: f"""
            XADD $stream [NOMKSTREAM] {REFS} [{TRIM}] $new_id f $value
            XPENDING $stream $group [[IDLE $min_idle] $start $end $count [$consumer]]
            XCLAIM $stream $group $consumer $min_idle {{$id}} [IDLE $idle|TIME $past] [RETRYCOUNT $int] [FORCE] \
                [JUSTID] [LASTID $id]
            XNACK $stream $group <SILENT|FAIL|FATAL> {IDS} [RETRYCOUNT $count] [FORCE]
        """,
        2: f"""
            XRANGE $stream $start $end [COUNT $count]
            XREVRANGE $stream $end $start [COUNT $count]
            XREAD [COUNT $count] {FROM}
            XREADGROUP GROUP $group $consumer [COUNT $count] CLAIM $min_idle [NOACK] {UNREAD}
            XACK $stream $group {{$id}}
            XACKDEL $stream $group {REFS} {IDS}
            XDELEX $stream {REFS} {IDS}
            XDEL $stream {{$id}}
            XAUTOCLAIM $stream $group $consumer $min_idle $start [COUNT $count] [JUSTID]
            XGROUP CREATE $stream $group $from [MKSTREAM] [ENTRIESREAD $int]
            XINFO <GROUPS $stream|CONSUMERS $stream $group>
            XINFO STREAM $stream [FULL [COUNT $count]]
        """,
        1: f"""
            !{" ; ".join(["XADD stream0 $next_id f $natural"] * 12)}
            !XADD clock [MAXLEN 3] * f $value
            XLEN $stream
            XTRIM $stream {TRIM} {REFS}
            XSETID $stream <$id|$new_id> [ENTRIESADDED $added] [MAXDELETEDID $id]
            XGROUP SETID $stream $group $from [ENTRIESREAD $int]
            XGROUP <CREATECONSUMER $stream $group $consumer|DELCONSUMER $stream $group $consumer|DESTROY $stream g1>
            MULTI ; <XREAD BLOCK $int {FROM}|XREADGROUP GROUP $group $consumer BLOCK $int {UNREAD}> ; EXEC
            <COPY $stream $stream REPLACE|DEL stream1|PEXPIREAT $stream $at_millis>
        """,
    },
    setup="""
        !XGROUP CREATE stream0 g0 0 MKSTREAM
        !XGROUP CREATE <stream0 g1|stream1 g0> <0|$> MKSTREAM
    """,
)
