from differential.grammar import Draw, Family
from differential.tokens import COMMON, SCAN_OPTIONS, mostly, one_of

_score = mostly(COMMON["float"], one_of("-inf", "+inf"), 0.3)


def _score_bound(draw: Draw) -> bytes:
    return draw.choice([b"", b"", b"("]) + _score(draw)


def _lex_bound(draw: Draw) -> bytes:
    return draw.choice([b"[", b"("]) + COMMON["member"](draw)


TOKENS = COMMON | {
    "bound": _score_bound,
    "lex": mostly(mostly(_lex_bound, one_of("-", "+"), 0.35), one_of("", "m1", "-x", "+x", "[", "("), 0.05),
    # Ranges by name are defined only where all scores are equal, which holds for these keys.
    "flat": mostly(one_of("flat0", "flat1"), one_of("none0", "text"), 0.05),
    "source": mostly(COMMON["zset"], COMMON["set"], 0.2),
}
LIMIT = "[LIMIT $index $index]"
COMBINE = (
    "<#{$source}|2 $source $source WEIGHTS $float $float|1 $source WEIGHTS {$float}> [AGGREGATE <SUM|MIN|MAX|COUNT>]"
)

FAMILY = Family(
    TOKENS,
    {
        6: """
            ZADD $zset {$float $member}
            ZADD $zset [NX|XX] [GT|LT] [CH] [INCR] <$float $member|{$float $member}>
        """,
        2: f"""
            !ZADD <flat0|flat1> {{0 $member}}
            ZINCRBY $zset $float $member
            ZREM $zset {{$member}}
            <ZRANK|ZREVRANK> $zset $member [WITHSCORE]
            ZRANGE $zset $index $index [REV] [WITHSCORES]
            ZRANGE $zset $bound $bound BYSCORE [REV] {LIMIT} [WITHSCORES]
            <ZRANGEBYSCORE|ZREVRANGEBYSCORE> $zset $bound $bound [WITHSCORES] {LIMIT}
            <ZRANGEBYLEX|ZREVRANGEBYLEX> $flat $lex $lex {LIMIT}
            <ZUNION|ZINTER> {COMBINE} [WITHSCORES]
            <ZUNIONSTORE|ZINTERSTORE> $zset {COMBINE}
            <ZPOPMIN|ZPOPMAX> $zset [$count]
        """,
        1: f"""
            ZADD $zset <{{{{$natural $plain}}}}|{{{{$int $member}}}}|{{{{1 $plain}}}}>
            !ZADD flat0 {{{{0 $plain}}}}
            SADD $set {{$member}}
            <ZCARD $zset|ZSCORE $zset $member|ZMSCORE $zset {{$member}}>
            ZCOUNT $zset $bound $bound
            ZLEXCOUNT $flat $lex $lex
            ZRANGE $flat $lex $lex BYLEX [REV] {LIMIT} [WITHSCORES]
            <ZRANGE|ZREVRANGE> $zset $index $index [WITHSCORES] [LIMIT 0 $int|BYSCORE|REV]
            ZRANGESTORE $zset <$zset $index $index|$zset $bound $bound BYSCORE {LIMIT}> [REV]
            ZRANGESTORE $zset $flat $lex $lex BYLEX [REV] {LIMIT}
            <ZREMRANGEBYRANK $zset $index $index|ZREMRANGEBYSCORE $zset $bound $bound>
            ZREMRANGEBYLEX $flat $lex $lex
            <ZDIFF #{{$source}} [WITHSCORES]|ZDIFFSTORE $zset #{{$source}}>
            ZINTERCARD #{{$source}} [LIMIT $count]
            ZMPOP #{{$zset}} <MIN|MAX> [COUNT $count]
            ZRANDMEMBER $zset [$sample [WITHSCORES]]
            ZSCAN $zset {SCAN_OPTIONS}
            <DEL $zset|PEXPIREAT $zset $at_millis>
            MULTI ; <<BZPOPMIN|BZPOPMAX> {{$zset}} $timeout|BZMPOP $timeout #{{$zset}} <MIN|MAX> [COUNT $count]> ; EXEC
            !ZADD zset1 1 $member ; <<BZPOPMIN|BZPOPMAX> $zset zset1 $timeout|BZMPOP $timeout 1 zset1 MAX COUNT $count>
        """,
    },
    setup="!SET text a",
)
