from differential.grammar import Draw, Family
from differential.tokens import COMMON

SIDES = "<LEFT|RIGHT> <LEFT|RIGHT>"


def _lset_index(draw: Draw) -> bytes:
    """Redis keeps only the low 32 bits of this index, so a longer one is cut to nine characters."""
    return COMMON["index"](draw)[:9]


# A blocking command runs inside MULTI, or right after a push, so that it never waits.
FAMILY = Family(
    COMMON | {"lset_index": _lset_index},
    {
        6: "<LPUSH|RPUSH> $list {$member}",
        3: """
            <LPOP|RPOP> $list [$count]
            LRANGE $list $index $index
            LPOS $list $member [RANK $int] [COUNT $count] [MAXLEN $count]
            LINSERT $list <BEFORE|AFTER> $member $member
            LREM $list $int $member
            LSET $list $lset_index $member
            LINDEX $list $index
        """,
        1: f"""
            <LPUSH|RPUSH> $list {{{{$member}}}}
            <LPUSHX|RPUSHX> $list {{$member}}
            LLEN $list
            LTRIM $list $index $index
            LMOVE $list $list {SIDES}
            RPOPLPUSH $list $list
            LMPOP #{{$list}} <LEFT|RIGHT> [COUNT $count]
            PEXPIREAT $list $at_millis
            MULTI ; <BLPOP|BRPOP> {{$list}} $timeout ; EXEC
            MULTI ; <BLMOVE $list $list {SIDES}|BRPOPLPUSH $list $list> $timeout ; EXEC
            MULTI ; BLMPOP $timeout #{{$list}} <LEFT|RIGHT> [COUNT $count] ; EXEC
            !RPUSH list1 $member ; <<BLPOP|BRPOP> $list list1 $timeout|BLMPOP $timeout 2 $list list1 LEFT COUNT $count>
            !RPUSH list1 $member ; <BLMOVE list1 $list {SIDES}|BRPOPLPUSH list1 $list> $timeout
        """,
    },
)
