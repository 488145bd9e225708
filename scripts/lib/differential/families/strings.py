from differential.grammar import Draw, Family
from differential.tokens import BAD_INTEGERS, COMMON, I64_MAX, TTL_OPTIONS, between, mostly, one_of


def _letters(draw: Draw) -> bytes:
    return bytes(draw.choices(b"abc", k=draw.below(25)))


TOKENS = COMMON | {
    # The XXH3 digests of "a" and "hello", in both cases.
    "digest": mostly(
        one_of("e6c632b61e964e1f", "9555e8555c62dcfd", "9555E8555C62DCFD", "0" * 16),
        one_of("", "abc", "z" * 16, "0e6c632b61e964e1f"),
    ),
    "offset": mostly(between(0, 70), one_of(-1, 1000, 2**29, 2**32, I64_MAX, *BAD_INTEGERS)),
    "letters": _letters,
    "text": mostly(one_of("text0", "text1"), one_of("none", "list0", "set0")),
}
CONDITIONS = "IFEQ $value|IFNE $value|IFDEQ $digest|IFDNE $digest"

FAMILY = Family(
    TOKENS,
    {
        4: f"""
            SET $str $value [NX|XX|{CONDITIONS}] [GET] [{TTL_OPTIONS}|KEEPTTL]
            INCREX $str [BYINT $int] [SATURATE] [LBOUND $int] [UBOUND $int] [{TTL_OPTIONS}|PERSIST] [ENX]
        """,
        2: f"""
            SET $str <$int|$float|$value>
            GET $str
            GETEX $str [{TTL_OPTIONS}|PERSIST]
            DELEX $str [{CONDITIONS}]
            <INCRBY|DECRBY> $str $int
            INCRBYFLOAT $str $float
            INCREX $str BYFLOAT $float [BYINT $int|SATURATE|SATURATE] [LBOUND $float] [UBOUND $float] [{TTL_OPTIONS}]
            <GETRANGE|SUBSTR> $str $index $index
            MSETEX #{{$str $value}} [NX|XX] [{TTL_OPTIONS}|KEEPTTL]
            <TTL|PTTL|PEXPIRETIME> $str
            LCS $text $text [LEN] [IDX] [MINMATCHLEN $int] [WITHMATCHLEN]
        """,
        1: """
            APPEND $str $value
            <INCR|DECR> $str
            <DIGEST|STRLEN|GETDEL> $str
            <GETSET|SETNX> $str $value
            SETEX $str $seconds $value
            PSETEX $str $millis $value
            SETRANGE $str $offset $value
            MGET {$str}
            <MSET|MSETNX> {$str $value}
            MSET text0 $letters text1 $letters
            DEL $str
        """,
    },
)
