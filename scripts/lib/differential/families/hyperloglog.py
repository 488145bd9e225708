from differential.grammar import Family
from differential.tokens import COMMON, between, keys, one_of

TOKENS = COMMON | {
    "hll": keys("hll"),
    "element": between(0, 10**6),
    "place": one_of(0, 4, 8, 15, 16, 17, 20),
    "damage": one_of(b"\x00", b"\x01", b"\x02", b"\x7f", b"\x80", b"\xff"),
}

FAMILY = Family(
    TOKENS,
    {
        8: """
            PFADD $hll [{$member}|{$element}]
            PFCOUNT <$hll|{$hll}>
        """,
        3: """
            PFMERGE $hll [{$hll}]
            PFADD $hll {{$element}}
            <GET|STRLEN> $hll
        """,
        1: """
            <DEL $hll|PEXPIREAT $hll $at_millis>
            !COPY $hll broken REPLACE ; <SETRANGE broken $place $damage|APPEND broken $damage> ; \
                <PFCOUNT broken|PFCOUNT broken $hll|PFMERGE merged broken> ; DEL broken merged
        """,
    },
)
