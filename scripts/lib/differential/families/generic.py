from differential.grammar import Family
from differential.tokens import COMMON, SCAN_OPTIONS, between, mostly, one_of

TOKENS = COMMON | {
    "db": mostly(one_of(0, 1, 1), one_of(-1, 16, "x", 2**31, 2**63)),
    "type": one_of("string", "list", "set", "hash", "zset", "stream", "LIST", "other"),
    "sortable": mostly(one_of("list1", "set1", "zset1"), COMMON["key"], 0.3),
    "digit": between(0, 5),
    "weight": one_of(*[f"w{n}" for n in range(6)]),
    "record": one_of(*[f"r{n}" for n in range(6)]),
    "lookup": one_of("#", "w*", "r*->f", "r*->none", "r*->", "r*", "list*", "fixed"),
    "by": one_of("w*", "r*->f", "none*"),
    "payload": one_of("", "short", b"\x00\x01a\x0b\x00" + b"\x01" * 8, b"\x00\x01a\xff\x7f" + b"\x00" * 8),
}
SORT_OPTIONS = "[LIMIT $index $index] [{GET $lookup}] [ASC|DESC]"
RESTORE_OPTIONS = "[REPLACE] [IDLETIME $int|FREQ $int]"

# Redis leaves the order open for a set that is not sorted, and for ties under BY with ALPHA: no template has either.
# SORT works on a copy, because it changes the encoding of a sorted set in Redis, which later replies would show.
FAMILY = Family(
    TOKENS,
    {
        3: f"""
            EXPIRE $key $seconds [NX|XX|GT|LT]
            PEXPIRE $key $millis [NX|XX|GT|LT]
            EXPIREAT $key $at_seconds [NX|XX|GT|LT] [XX|GT|LT]
            PEXPIREAT $key $at_millis [NX|XX|GT|LT]
            <TTL|PTTL|EXPIRETIME|PEXPIRETIME> $key
            <RENAME|RENAMENX> $key $key
            COPY $key $key [DB $db] [REPLACE]
            COPY $sortable copy REPLACE ; SORT copy {SORT_OPTIONS} [ALPHA] [STORE $list] ; DEL copy
            !COPY $sortable copy REPLACE ; SORT copy BY $by {SORT_OPTIONS} [STORE $list] ; DEL copy
            !RESTORE $key <0|$millis|$at_millis ABSTTL> dump-of $key {RESTORE_OPTIONS}
        """,
        2: f"""
            SET $str $value
            RPUSH list1 {{$digit}}
            SADD set1 {{$digit}}
            ZADD zset1 {{$float $digit}}
            HSET $hash {{$member $value}}
            MSET {{$weight $int}}
            SCAN {SCAN_OPTIONS} [TYPE $type]
        """,
        1: f"""
            <DEL|UNLINK> {{$key}}
            <EXISTS|TOUCH> {{$key}}
            <TYPE|PERSIST> $key
            KEYS $pattern
            MOVE $key $db
            RANDOMKEY
            DBSIZE
            DUMP $key
            RESTORE $key $int $payload {RESTORE_OPTIONS} [ABSTTL]
            OBJECT <FREQ|IDLETIME|REFCOUNT|ENCODING> absent
            OBJECT FREQ $key
            !PEXPIRE $key 1
            HSET $record f $float
            <RPUSH $list|SADD $set> <{{$member}}|{{$member}}|{{{{$natural}}}}>
            <ZADD $zset|HSET $hash> <{{$natural $member}}|{{{{$natural $plain}}}}>
            HPEXPIREAT $hash $at_millis FIELDS #{{$member}}
            XADD $stream 5-* {{$member $value}}
            COPY $sortable copy REPLACE ; SORT_RO copy {SORT_OPTIONS} [ALPHA] [STORE list2] ; DEL copy
            !DEL seq ; <RPUSH seq 3 1 4 2|ZADD seq 1 3 2 1 3 4 4 2> ; SORT seq BY nosort {SORT_OPTIONS} [STORE $list]
            !DEL seq ; SADD seq 1 2 3 ; MSET a1 pear a2 fig a3 lime ; SORT seq BY a* ALPHA {SORT_OPTIONS} [STORE $list]
            !SELECT 1 ; <MOVE $key 0|COPY $key $key DB 0|DBSIZE|FLUSHDB [SYNC|ASYNC]> ; SELECT 0
        """,
    },
)
