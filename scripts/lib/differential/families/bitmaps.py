from differential.grammar import Draw, Family
from differential.tokens import BAD_INTEGERS, COMMON, I64_MAX, between, edge_integer, mostly, one_of


def _bits(draw: Draw) -> bytes:
    length = draw.choice([0, 1, 2, 7, 8, 9, 31, 32, 33, 64, 130, 600])
    return draw.choice([draw.randbytes(length), draw.randbytes(length), b"\xff" * length, b"\x00" * length])


_bad_offset = one_of(-1, 2**32 + 64, I64_MAX, "#", "#-1", "#x", f"#{I64_MAX}", *BAD_INTEGERS)
_offset = mostly(mostly(between(0, 80), between(0, 6000)), _bad_offset, 0.03)

TOKENS = COMMON | {
    "bits": _bits,
    "bit": mostly(one_of(0, 1), one_of(2, -1, "x", ""), 0.05),
    "offset": _offset,
    "place": mostly(_offset, one_of("#0", "#1", "#2", "#9"), 0.3),
    "width": mostly(
        one_of(*["u1", "i1", "u4", "i5", "u8", "i8", "u13", "i16", "u31", "u32", "i32", "i33", "u63", "i63", "i64"]),
        one_of("u64", "i65", "i0", "u", "8", "I8", "U8", "x8", "i-1", "i08"),
        0.03,
    ),
    "amount": mostly(mostly(between(-300, 300), between(-(2**33), 2**33), 0.2), edge_integer),
}

FAMILY = Family(
    TOKENS,
    {
        3: """
            BITFIELD $str {GET $width $place|[OVERFLOW <WRAP|SAT|FAIL>] <SET|INCRBY> $width $place $amount}
            BITCOUNT $str [$index $index [BYTE|BIT]]
            BITPOS $str $bit [$index [$index [BYTE|BIT]]]
            BITOP <AND|OR|XOR|NOT|DIFF|DIFF1|ANDOR|ONE> $str {$str}
            SETBIT $str $offset $bit
            SET $str $bits
        """,
        1: """
            BITFIELD_RO $str [{GET $width $place}] [SET u8 0 1|OVERFLOW SAT|GET i4 3]
            GETBIT $str $offset
            SET $str $int [EXAT $at_seconds]
            <GET|DEL|PEXPIRETIME> $str
        """,
    },
)
